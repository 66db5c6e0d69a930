"""The loaders that `compare.py` races, one a file, and what measures them.

A loader's module has `batches(job, **setting)`, which yields NumPy images and labels, epoch after epoch.
`nvimagecodec` and `torchvision_jpeg` are peers of `gpu.py` instead.
"""
