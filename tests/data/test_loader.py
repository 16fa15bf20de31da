from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slmkit.data import DataError, Loader, mix_shares
from slmkit.data.loading.loader import shuffled


class Files:
    """Stands in for shards: the file of each source is named after it."""

    masked, id_type = False, "<u2"

    def __init__(self, **ids):
        self.names = list(ids)
        for name, content in ids.items():
            np.array(content, "<u2").tofile(name)

    def tokens(self, split):
        return {name: Path(name).stat().st_size // 2 for name in self.names}

    def path(self, name, split):
        return Path(name)


@given(count=st.integers(1, 300), key=st.integers(0, 2**64 - 1))
def test_shuffled_is_a_permutation(count, key):
    order = shuffled(np.arange(count), count, np.full(count, key, np.uint64))
    assert sorted(order.tolist()) == list(range(count))


def test_each_pass_has_every_token_as_a_target_once_in_a_new_order():
    loader = Loader(Files(a=range(8000)), {"a": 1}, 8, seed=0)
    first, second = loader.batch(0, 1000).targets, loader.batch(1000, 1000).targets
    for rows in (first, second):
        assert sorted(rows.ravel()) == list(range(8000))
        assert (np.diff(rows.astype(int)) % 8000 == 1).all()
        assert abs(np.corrcoef(rows[:, 0], np.arange(1000))[0, 1]) < 0.1
    assert (first != second).mean() > 0.99


def test_rows_depend_only_on_the_seed_and_their_number():
    files, shares = Files(a=range(999), b=range(1000, 1500)), {"a": 0.6, "b": 0.4}
    whole = Loader(files, shares, 8, 0).batch(0, 400).targets
    pieces = [Loader(files, shares, 8, 0).batch(first, 25).targets for first in range(0, 400, 25)]
    assert (np.concatenate(pieces) == whole).all()
    assert (Loader(files, shares, 8, 1).batch(0, 400).targets != whole).mean() > 0.9


def test_every_stretch_has_the_chosen_mix():
    shares = {"a": 0.70, "b": 0.27, "c": 0.03}
    source = (
        Loader(Files(a=[0] * 99, b=[1] * 9999, c=[2] * 999), shares, 8, 0)
        .batch(0, 3000)
        .targets[:, 0]
    )
    for start in range(0, 2900, 37):
        counts = np.bincount(source[start : start + 100], minlength=3)
        assert abs(counts - [70, 27, 3]).max() <= 2


def test_too_few_tokens_stop_at_the_start():
    with pytest.raises(DataError, match="has 8 tokens.*needs at least 9"):
        Loader(Files(a=range(8)), {"a": 1}, 8, 0)


@pytest.mark.parametrize("weights", [{"a": 1, "b": None}, {"a": 0, "b": 0}, {"a": 2, "b": -1}])
def test_impossible_weights_are_refused(weights):
    with pytest.raises(DataError, match="weight"):
        mix_shares({"a": 5, "b": 5}, weights)


def test_a_shard_past_32_bits_is_read_whole_in_flat_memory():
    files, tokens = Files(a=[]), 2**32 + 2**20
    with open("a", "wb") as file:  # sparse: only its last million tokens take up the disk
        file.seek(2 * 2**32)
        file.write(np.ones(tokens - 2**32, "<u2").tobytes())
    loader, process = Loader(files, {"a": 1}, 256, 0), psutil.Process()
    before = process.memory_info().rss
    from_the_end = sum(
        int(loader.batch(2**31 + n * 500, 500).targets[:, 0].sum()) for n in range(60)
    )
    assert 0 < from_the_end < 25
    assert process.memory_info().rss - before < 20e6
