"""Reading several steps at once, or on more threads, changes no batch."""

import gc
import threading
import time
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prepkit
from prepkit.loading.prefetch import prefetched


def assert_same(batch, expected):
    assert list(batch) == list(expected)
    for name, values in batch.items():
        np.testing.assert_array_equal(values, expected[name], strict=True, err_msg=name)


@pytest.mark.parametrize(
    ("sources", "options"),
    [
        (["prose"], {}),
        (["prose", "long", "short"], {}),
        (["prose"], {"pack": "greedy", "segment_ids": True}),
        (["prose"], {"pack": "best_fit", "cu_seq_lens": True, "shift": True}),
        (["pairs"], {"pack": "pool"}),
        (["prose", "pairs"], {"pack": "first_fit"}),
    ],
)
@settings(max_examples=4)
@given(seq_len=st.integers(128, 200), batch_size=st.integers(1, 5))
def test_a_batch_is_its_rows_read_one_by_one(prepared, sources, options, seq_len, batch_size):
    loaded = {
        name: prepkit.load(prepared[name], seq_len=seq_len, numpy=True, **options)
        for name in sources
    }
    rows = prepkit.mix(loaded) if len(sources) > 1 else loaded[sources[0]]
    batches = list(prepkit.loader(rows, batch_size, shuffle=len(sources) > 1))
    starts = range(0, len(rows), batch_size)
    for batch, start in zip(batches, starts, strict=True):
        indices = range(start, min(start + batch_size, len(rows)))
        assert_same(batch, rows.collate([rows[index] for index in indices]))


@pytest.mark.parametrize("options", [{}, {"pack": "best_fit", "segment_ids": True}])
def test_no_two_delivered_arrays_share_memory(prepared, options):
    rows = prepkit.load(prepared["prose"], seq_len=32, numpy=True, **options)
    batches = list(islice(prepkit.loader(rows, 2), 6))
    arrays = [values for batch in batches for values in batch.values()]
    for number, values in enumerate(arrays):
        values[...] = number
    assert all((values == values.dtype.type(n)).all() for n, values in enumerate(arrays))


@pytest.mark.parametrize("options", [{}, {"pack": "best_fit"}])
def test_slow_storage_gives_the_same_batches(prepared, options):
    rows = prepkit.load(prepared["prose"], seq_len=64, numpy=True, **options)
    expected = list(prepkit.loader(rows, 3, workers=0))
    rows.view.stored.is_slow = True
    for batch, wanted in zip(prepkit.loader(rows, 3, workers=0), expected, strict=True):
        assert_same(batch, wanted)


def test_reading_many_packed_steps_does_not_set_the_garbage_collector_off(prepared):
    view = prepkit.load(prepared["prose"], seq_len=2, pack="greedy", numpy=True).view
    rows = np.arange(2048) % len(view)
    view.read(rows, [128] * 16)  # which maps the parts
    gc.collect(0)
    collections = gc.get_stats()[0]["collections"]
    view.read(rows, [128] * 16)
    assert gc.get_stats()[0]["collections"] == collections


def test_the_extra_threads_go_once_storage_is_quick_again():
    reports = []
    is_quick = threading.Event()

    def work(items):
        if not is_quick.is_set():
            time.sleep(0.02)
        return [(item, len(items)) for item in items]

    results = prefetched(work, range(100_000), 1, 8, reports.append)
    seen = []
    while True not in reports:
        seen.append(next(results))
    is_quick.set()
    while False not in reports or seen[-1][1] == 1:
        seen.append(next(results))
    assert [item for item, _ in seen] == list(range(len(seen)))
    assert seen[-1][1] == 8
