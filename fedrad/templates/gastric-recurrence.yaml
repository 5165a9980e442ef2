# Recurrence after gastric cancer surgery from contrast CT, after "Robustly federated learning model
# for identifying high-risk patients with postoperative gastric cancer recurrence"
# (doi:10.1038/s41467-024-44946-4). Each site needs its scans with tumour masks, or 2D crops,
# and a cases.csv with the columns below. Its site.yaml must have `allow_single_models: true` and
# `allow_generated_images: true` under `policy:`.
# These settings are meant for GPUs. On CPUs, delete `network`, `gan_steps`, `rounds` and `training`
# to have them planned.
name: gastric-recurrence
task: outcome
modality: CT
target: recurrence             # 1 or 0
clinical: [t_stage, n_stage, ca19_9]   # for the baseline, a random forest; the network never sees them
# labels: {1: tumour}          # needed only if the masks hold other structures too
split: {test: 0.46, validation: 0.2}   # the paper tested on 295 of 641 patients

network: {name: resnet18, width: 64}   # without CBAM: add `cbam: false`
strategy:                      # baselines: fedavg, fedprox, scaffold, moon, harmofl, pfedme, pfedfsl
  name: rflm                   # ablations: `gan: false`, `graph: none`
  gan_steps: 40000
classifier: elm                # fitted per site, on kernel features; it works with any strategy
rounds: 80
deadline: 12 h                 # for each step; training the generators is the longest

preprocessing:
  window: abdomen              # remove it for crops that are not in HU
training:
  image_size: 224
  samples_per_case: 5
