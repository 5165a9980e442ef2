version: 1
name: tiny
task: segmentation
modality: MR
series: []
labels:
  1: head
  2: tail
other_labels: error
network:
  name: unet
  width: 1
strategy:
  name: fedavg
sites:
- a
- b
- c
participation: 1.0
rounds: 2
seed: 0
split:
  test: 0.1
  validation: 0.2
preprocessing:
  denoise_sigma: 0.0
  unsharp_sigma: 0.0
training:
  weight_decay: 0.01
  foreground_share: 0.7
  augmentation:
  - rotate
  - zoom
  - intensity
  - noise
  mixed_precision: true
  update_range: 128.0
loss:
  cross_entropy: true
  part_weights: {}
