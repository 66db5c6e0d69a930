"""With this folder on PYTHONPATH, every process that a test starts finds the stand-in as its GPUs."""

import stand_in_gpu

stand_in_gpu.install(setattr)
