"""The task `outcome`: a binary outcome of each case, from 2D crops of its lesion."""
