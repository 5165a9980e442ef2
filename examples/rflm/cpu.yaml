# RFLM's experiment at a size for two CPU cores, on LIDC-IDRI.
name: rflm-lidc
task: outcome
modality: CT
target: malignant
strategy: rflm
classifier: elm                # the same for every method
rounds: 6
subgroups: {diameter_mm: 10}   # in place of sex and age, which this table lacks
