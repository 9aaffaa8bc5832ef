import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gdsbatch.read.coalesce import Limits, Requests, coalesce
from gdsbatch.transport.costs import CostModel

FILES = np.random.default_rng(0).integers(0, 256, (3, 6000), np.uint8)
ranges = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 3000), st.integers(0, 40) | st.integers(0, 2500)),
    max_size=40,
)


def requests_of(rows):
    return Requests(*np.array(rows, np.int64).reshape(-1, 3).T)


@st.composite
def limits(draw):
    alignment = draw(st.sampled_from([1, 4, 16, 64, 256]))
    transfer, staging = draw(st.integers(alignment, 3000)), draw(st.integers(2 * alignment, 8000))
    return Limits(draw(st.integers(0, 600)), transfer, staging, alignment)


@settings(max_examples=400)
@given(ranges, limits(), st.none() | ranges)
def test_a_plan_is_aligned_within_budget_and_delivers_exactly_the_requests(rows, limits, spare):
    plan = coalesce(requests_of(rows), limits, None if spare is None else requests_of(spare))
    delivered = [np.full(size, -1) for _, _, size in rows]
    for batch in range(plan.batches):
        transfers, parts = plan.batch(batch)
        staging, is_used = np.full(limits.staging, -1), np.zeros(limits.staging, bool)
        for file, offset, size, needed, staged in zip(*transfers, strict=True):
            assert offset % limits.alignment == size % limits.alignment == 0
            assert staged % limits.alignment == 0
            assert 0 < needed <= size <= limits.transfer
            assert 0 <= staged <= limits.staging - size
            assert offset + needed <= max(o + n for f, o, n in rows if f == file)
            assert not is_used[staged : staged + size].any()
            is_used[staged : staged + size] = True
            staging[staged : staged + needed] = FILES[file, offset : offset + needed]
        for request, skip, size, staged in zip(*parts, strict=True):
            assert (delivered[request][skip : skip + size] == -1).all()
            delivered[request][skip : skip + size] = staging[staged : staged + size]
    for (file, offset, size), got in zip(rows, delivered, strict=True):
        np.testing.assert_array_equal(got, FILES[file, offset : offset + size])


@pytest.mark.parametrize(("gap", "expected"), [(8192, [16384]), (8191, [4096, 4096])])
def test_a_gap_is_bridged_up_to_the_limit(gap, expected):
    plan = coalesce(requests_of([(0, 12288, 10), (0, 5, 10)]), Limits(gap, 1 << 20, 1 << 20))
    assert plan.transfers.size.tolist() == expected


def test_a_gap_that_another_plan_will_read_is_skipped():
    wanted, limits = (
        requests_of([(0, 0, 4096), (0, 12288, 4096)]),
        Limits(1 << 16, 1 << 20, 1 << 20),
    )
    assert coalesce(wanted, limits, requests_of([(0, 4096, 9)])).transfers.size.sum() == 8192
    assert coalesce(wanted, limits, requests_of([(1, 4096, 9)])).transfers.size.sum() == 16384


def test_shuffled_neighbours_past_4_gib_become_full_transfers():
    offsets = 2**33 + np.random.default_rng(0).permutation(2048) * 4096
    plan = coalesce(Requests(0 * offsets, offsets, 0 * offsets + 4096), Limits(0, 1 << 20, 1 << 22))
    assert plan.transfers.offset.tolist() == [2**33 + (n << 20) for n in range(8)]
    assert plan.batches == 2


def test_the_cost_model_equates_a_request_with_its_gap():
    model = CostModel(seconds_per_request=1 / 1024, bytes_per_second=2**30)
    assert (model.gap, model.size_for(0.25)) == (1 << 20, 4 << 20)
