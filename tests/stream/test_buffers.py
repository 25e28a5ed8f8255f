import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8convert.quant.schemes import BLOCK_COLS, BLOCK_ROWS, CHANNEL, TENSOR, Block
from fp8convert.stream.buffers import (
    LEAST_MEMORY,
    Limits,
    Tiling,
    make_budget,
    parse_limits,
    usable_cores,
)


@given(
    shape=st.tuples(st.integers(1, 600), st.integers(1, 1 << 22)),
    block=st.builds(Block, st.sampled_from(BLOCK_ROWS), st.sampled_from(BLOCK_COLS))
    | st.sampled_from([CHANNEL, TENSOR]),
    cost=st.integers(3, 13),
    transposing=st.booleans(),
    limits=st.builds(Limits, st.integers(1, 256), st.integers(LEAST_MEMORY, 1 << 30)),
)
def test_tiles_cover_any_weight_within_any_budget(shape, block, cost, transposing, limits):
    tiling = Tiling(shape, block, cost, transposing=transposing)
    budget = make_budget(tiling.buffer_wanted, limits, preferred_strip=3 << 19)
    assert 1 <= budget.threads <= limits.threads
    assert budget.threads * budget.buffer_bytes <= limits.memory
    sizes = [(tile.rows, tile.cols) for tile in tiling.tiles(budget)]
    assert sum(rows * cols for rows, cols in sizes) == shape[0] * shape[1]
    for rows, cols in set(sizes):
        assert rows * cols * cost + 4 * math.prod(block.grid(rows, cols)) <= budget.buffer_bytes


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 64), ("250000 100000", 3), (None, 64)])
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    if quota:
        for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": quota}.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("text", "size"),
    [("256MiB", 256 << 20), ("2 GB", 2 * 10**9), ("1.5g", 15 * 10**8), (10**7, 10**7)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_limits(None, text).memory == size
