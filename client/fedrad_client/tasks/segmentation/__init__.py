"""The `segmentation` task: one label for each voxel."""
