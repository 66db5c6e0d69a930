from collections import namedtuple

import numpy as np
import pytest
import torch

from feedline import pad_collate


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_every_array_becomes_values_and_lengths_and_the_rest_is_collated_as_usual(convert):
    kind = type(convert(0))
    samples = [
        (convert([1.0, 2.0]), {"mels": convert([[1], [2]]), "labels": [7], "text": "a", "words": ["a"]}, 0),
        (convert([3.0]), {"mels": convert([[3, 4], [5, 6]]), "labels": [], "text": "", "words": []}, 1),
    ]
    waves, fields, labels = pad_collate(samples, value={"labels": -100, 0: 0.5})
    for (values, lengths), expected, expected_lengths in [
        (waves, [[1, 2], [3, 0.5]], [2, 1]),
        (fields["mels"], [[[1, 0], [2, 0]], [[3, 4], [5, 6]]], [1, 2]),
        (fields["labels"], [[7], [-100]], [1, 0]),
    ]:
        assert (values.tolist(), lengths.tolist()) == (expected, expected_lengths)
        assert type(values) is type(lengths) is type(labels) is kind
    assert waves.values.dtype == samples[0][0].dtype
    assert fields["labels"].values.dtype == waves.lengths.dtype == convert(0).dtype
    assert (fields["text"], fields["words"], labels.tolist()) == (["a", ""], [["a"], []], [0, 1])


def test_equal_lengths_give_the_same_form_and_a_named_tuple_keeps_its_names():
    sample = namedtuple("Sample", "tokens")(np.ones(3, np.uint16))
    values, lengths = pad_collate([sample, sample]).tokens
    assert (values.shape, values.dtype, lengths.tolist()) == ((2, 3), np.uint16, [3, 3])


def test_another_axis_is_padded_as_torch_pads_it():
    frames = [torch.rand(length, 4).bfloat16() for length in (2, 5, 0)]
    expected = torch.nn.utils.rnn.pad_sequence(frames, batch_first=True, padding_value=-1)
    torch.testing.assert_close(pad_collate(frames, axis=0, value=-1).values, expected, rtol=0, atol=0)


def test_no_value_is_narrowed_and_the_framework_can_be_chosen():
    assert pad_collate([[1], [0.5, 2]]).values.tolist() == [[1, 0], [0.5, 2]]
    assert pad_collate([torch.tensor([1]), torch.tensor([0.5])]).values.tolist() == [[1], [0.5]]
    assert type(pad_collate([torch.ones(1)], framework="numpy").values) is np.ndarray
    assert type(pad_collate([(np.ones(1), 1)], framework="torch")[1]) is torch.Tensor


@pytest.mark.parametrize(
    ("samples", "options", "fault"),
    [
        ([{"x": np.ones((2, 4))}, {"x": np.ones((3, 4))}], {}, r"sample\['x'\] has the shape .* axis="),
        ([np.ones((1, 4)), np.ones(4)], {}, "has the shape"),
        ([np.ones(4)], {"axis": 1}, "no axis 1"),
        ([np.ones(1, np.uint16)], {"value": -100}, "cannot hold -100"),
        ([np.ones(1, bool)], {"value": -100}, "cannot hold -100"),
        ([torch.ones(1, dtype=torch.bool)], {"value": -100}, "cannot hold -100"),
        ([{"labels": [1]}], {"value": {"label": -100}}, "'label', but the samples have no such field"),
        ([{"x": 1}, {"x": 1, "y": 2}], {}, "other fields in sample 1"),
        ([{"x": [1]}, {"x": None}], {}, "other fields in sample 1"),
        ([[1]], {"framework": "jax"}, "framework must be"),
        ([], {}, "at least one"),
    ],
)
def test_what_cannot_be_padded_is_explained(samples, options, fault):
    with pytest.raises(ValueError, match=fault):
        pad_collate(samples, **options)
