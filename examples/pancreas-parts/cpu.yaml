# The pancreas paper's experiment at a size for two CPU cores, on the Decathlon's hippocampus.
name: hippocampus
task: segmentation
modality: MR
labels: {1: anterior, 2: posterior}
preprocessing:
  spacing: [1.25, 1, 1.25]     # so that one of Swin UNETR's patches holds a scan
