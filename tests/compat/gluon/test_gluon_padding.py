"""`pad_collate` as Gluon's `batchify_fn`."""

from functools import partial

import mxnet as mx
import numpy as np
import pytest

from feedline import pad_collate
from feedline.gluon import DataLoader


@pytest.mark.parametrize(
    ("ones", "collate", "workers"),
    [(mx.nd.ones, pad_collate, 0), (np.ones, partial(pad_collate, framework="mxnet"), 1)],
)
def test_padded_batches_are_mxnets_arrays(ones, collate, workers):
    samples = mx.gluon.data.SimpleDataset([(ones(1), 5, "a"), (ones(2), 6, "b")])
    [((values, lengths), labels, texts)] = DataLoader(samples, 2, batchify_fn=collate, num_workers=workers)
    fields = [each.asnumpy().tolist() for each in (values, lengths, labels)]
    assert (*fields, texts) == ([[1, 0], [1, 1]], [1, 2], [5, 6], ["a", "b"])
