# Head, body and tail of the pancreas in MRI, after "Pancreas Part Segmentation under Federated
# Learning Paradigm" (doi:10.1007/978-3-032-07904-6_11). Run one study for T1 and one for T2.
# These settings are meant for GPUs. On CPUs, delete `rounds`, `training` and `loss` to have them
# planned.
name: pancreas-parts
task: segmentation
modality: MR
labels: {1: head, 2: body, 3: tail}
network: attention-unet        # the paper also has unet and {name: swin-unetr, feature_size: 48}
strategy: fedavg               # the paper also has {name: fedprox, mu: 0.01} and central
rounds: 400                    # one epoch each
split: {test: 0.1, validation: 0.2}

preprocessing:                 # the paper names these steps; the sigmas are fedrad's choice
  denoise_sigma: 0.5           # voxels
  unsharp_sigma: 1.0
  normalisation: nyul          # Nyul-Udupa, with landmarks averaged over all sites

training:                      # from the same laboratory's published pancreas code
  patch_size: [128, 128, 32]
  batch_size: 2
  samples_per_case: 8
  foreground_share: 0.7
  learning_rate: 1.0e-4
  augmentation: [flip, intensity]
  # optimizer: adamw           # with the next line, plain FedAvg in place of the planned recipe
  # server_momentum: 0

loss:
  cross_entropy: false         # Dice alone
  part_weights: {head: 1, body: 1, tail: 1}
