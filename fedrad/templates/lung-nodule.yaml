# Lung nodules in CT: segmentation, malignancy with its uncertainty, and triage, after "Adaptive
# geometric-attention network for two-stage lung nodule segmentation and malignancy classification in
# federated healthcare IoT edge environments" (doi:10.1371/journal.pone.0341096). Each site needs
# crops around its nodules, or whole scans with masks or positions, and a cases.csv with the target.
# The window, the width and the rounds are planned from the data and the sites' devices.
name: lung-nodule
task: nodule
modality: CT
target: malignant              # 1 or 0; empty where it is not known
# labels: {1: nodule}          # needed only if the masks hold other structures too
split: {test: 0.1, validation: 0.22}   # the paper's 70/20/10

network:                       # baselines for segmentation: unet, attention-unet, dynunet
  name: aga-net                # and for malignancy: resnet50, densenet121, efficientnet-b3
  attention: gcam              # or cbam, or none
  ensemble: 5
  samples: 50                  # dropout samples per ensemble member
strategy: adaptive             # the paper's loss weights; or fedavg, fedprox, scaffold
# participation: 0.5           # the paper's, with eight or more sites

triage:
  missed_cancers: 0.05         # maximum fraction of patients with cancer who are auto-accepted
  confidence: 0.9              # needs 45 such validation patients; with fewer, none is auto-accepted
# privacy:
#   dp: {epsilon: 8}           # for each patient; add `unit: site` for the paper's noise on updates
