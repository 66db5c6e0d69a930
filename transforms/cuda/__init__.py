"""The CUDA back end. Only `cupy_device` and `nvimgcodec` load NVIDIA's libraries, and only when opened."""
