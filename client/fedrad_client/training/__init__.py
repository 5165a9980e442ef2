"""The training loop and its CPU and GPU backends. Depends only on torch, MONAI and NumPy."""
