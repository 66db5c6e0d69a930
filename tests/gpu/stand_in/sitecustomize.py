"""With this folder on PYTHONPATH, the processes that a test starts find the stand-in as their GPUs."""

import sys

# Pools are left out: they must never open a device themselves.
if any(part in " ".join(sys.orig_argv) for part in ("server.worker", "devices.probe", "feedline doctor")):
    import stand_in_gpu

    stand_in_gpu.install(setattr)
