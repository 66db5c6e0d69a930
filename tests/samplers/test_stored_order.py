"""The stored shuffle is NumPy's, and messages name a shuffled Mix's samples by plain numbers."""

import numpy as np
import pytest

from feedline import DataLoader
from feedline.samplers.permutations import stored_permutation
from feedline.sources import Mix


@pytest.mark.parametrize("length", [0, 1, 2, 3, 256, 257, 258, 1025, 100_003])
def test_the_stored_order_is_that_of_numpy(length):
    for low, high in ((0, 0), (7, 2**32 - 1)):
        expected = np.random.RandomState([low, high]).permutation(length)
        assert np.array_equal(stored_permutation(length, high << 32 | low), expected)


def test_messages_count_a_shuffled_mixs_samples_from_its_start():
    mix = Mix([range(4)], [1])
    loader = DataLoader(mix.transform(lambda n: 1 // (n - 2)), 4, True, seed=0, on_error="skip")
    loader.set_epoch(3)
    list(loader)
    assert [bad["sample"] for bad in loader.stats()["bad_samples"]] == ["sample 14 of the Mix"]
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(mix, 4, True, collate_fn=lambda samples: 1 // 0))
    assert "] of the Mix" in caught.value.__notes__[0] and "000" not in caught.value.__notes__[0]
