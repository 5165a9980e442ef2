# AGA-Net's experiment at a size for two CPU cores, on LIDC-IDRI.
name: aga-net-lidc
task: nodule
modality: CT
target: malignant
network: aga-net
rounds: 6
split: {test: 0.3, validation: 0.2}
training: {samples_per_case: 1}
triage: {missed_cancers: 0.1}
