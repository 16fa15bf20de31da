import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slmkit.data import DataError, Example, fill_rows, pack


@given(data=st.data(), capacity=st.integers(4, 60), multiple=st.sampled_from([1, 1, 2, 4]))
def test_every_example_is_placed_once_and_no_row_is_empty_or_overflows(data, capacity, multiple):
    longest = capacity - capacity % multiple
    lengths = np.array(data.draw(st.lists(st.integers(1, longest), min_size=1, max_size=200)))
    examples, starts = pack(lengths, capacity, multiple)
    assert sorted(examples.tolist()) == list(range(len(lengths))) and (np.diff(starts) > 0).all()
    rounded = -(-lengths // multiple) * multiple
    assert np.add.reduceat(rounded[examples], starts[:-1]).max() <= capacity


@pytest.mark.parametrize("capacity", [2048, 32_768])
def test_rows_are_nearly_full(capacity):
    lengths = np.random.default_rng(0).lognormal(np.log(capacity / 8), 0.9, 50_000)
    lengths = lengths.clip(1, capacity).astype(int)
    assert lengths.sum() / (len(pack(lengths, capacity)[1]) - 1) / capacity > 0.995


def test_an_example_longer_than_a_row_is_refused():
    with pytest.raises(DataError, match="from 1 to 8 tokens"):
        pack(np.array([3, 9]), 8)


def test_segments_are_rounded_up_and_cu_seqlens_marks_them():
    a, b = (Example(np.arange(1, length), 0) for length in (5, 8))
    batch = fill_rows([[a, b], [a]], 0, length=16, multiple=4)
    assert batch.cu_seqlens.tolist() == [0, 4, 12, 16, 20, 32]
    assert batch.targets[0, :6].tolist() == [2, 3, 4, -100, 2, 3]
