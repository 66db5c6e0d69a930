import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.sources.paths import PathTable


@given(st.lists(st.binary() | st.text().map(str.encode) | st.text("ab/.").map(str.encode)))
def test_any_names_are_stored_as_the_file_system_spells_them(encoded):
    names = [os.fsdecode(name) for name in encoded]
    table = PathTable(names)
    assert list(table) == names
    assert table.blob.tobytes() == b"".join(encoded)
    assert table.offsets.tolist() == np.cumsum([0, *map(len, encoded)]).tolist()
    assert (table.blob.dtype, table.offsets.dtype) == (np.uint8, np.int64)


def test_a_generator_may_mix_str_bytes_and_paths():
    table = PathTable(name for name in ["a", b"b\xff", Path("c/猫")])
    assert list(pickle.loads(pickle.dumps(table))) == ["a", os.fsdecode(b"b\xff"), str(Path("c/猫"))]


def test_it_indexes_like_a_list():
    table = PathTable(["a", "bb", "ccc"])
    assert (len(table), table[-1], table[-3], table[np.int32(1)]) == (3, "ccc", "a", "bb")
    for index in (3, -4):
        with pytest.raises(IndexError):
            table[index]
