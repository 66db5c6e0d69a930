"""Compares samples of random parameters. Tests seed both sides, so none of this is flaky."""

import numpy as np


def distance_between(first, second):
    """The Kolmogorov-Smirnov statistic."""
    points = np.union1d(first, second)
    shares = [np.searchsorted(np.sort(values), points, "right") / len(values) for values in (first, second)]
    return np.abs(shares[0] - shares[1]).max()


def assert_same_distribution(ours, theirs):
    """The two-sample Kolmogorov-Smirnov test on each column, at a level of about 1 in 5,000."""
    ours, theirs = (np.asarray(sample, float).reshape(len(sample), -1) for sample in (ours, theirs))
    limit = 2.15 * np.sqrt(1 / len(ours) + 1 / len(theirs))
    for column, pair in enumerate(zip(ours.T, theirs.T, strict=True)):
        assert distance_between(*pair) < limit, f"column {column}"
