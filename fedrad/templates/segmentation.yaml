# A fedrad study. Only `name`, `task` and `labels` are required; the rest is planned from the data.
name: my-study
task: segmentation
modality: MR                   # MR or CT
labels: {1: organ, 2: lesion}  # each value in the masks, with its name

# other_labels: background     # if the masks hold more structures than these
# network: residual-unet       # or dynunet, unet, attention-unet, swin-unetr
# strategy: fedavg             # or {name: fedprox, mu: 0.01}; the baselines are local and central
# rounds: 100                  # planned: 40 to 200, with early stopping
# participation: 1.0           # the fraction of sites that train in each round
# quorum: 3                    # replies needed to continue; default: a majority
# deadline: 1 h                # timeout for the other sites in each step
# seed: 0
# split: {test: 0.1, validation: 0.2}  # by patient; validation is a fraction of the rest
# preprocessing:
#   window: abdomen            # CT only: abdomen, lung, bone, brain or [low, high] in HU
# loss:
#   part_weights: {lesion: 2}
# privacy:                     # updates are masked with three or more sites
#   dp: {epsilon: 8, delta: 1.0e-5}    # patient-level differential privacy; reduces accuracy
