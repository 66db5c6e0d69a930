"""Feedline for MXNet's Gluon: `from feedline.gluon import DataLoader`.

Import this before `mxnet`, which by itself fails to import on NumPy 1.24 and later.
"""

from ..job.frameworks.mxnet_compat import make_importable

make_importable()
