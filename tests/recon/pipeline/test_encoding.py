"""Converting slices to the output's type, against the definition in float64."""

import numpy as np
import pytest

from gdsbatch import to_numpy
from gdsbatch.runtime.device import choose_device
from recon.pipeline.encoding import Encoding, span_of
from recon.prepare.damage import DamageLog


@pytest.mark.gpu_quick
@pytest.mark.parametrize("dtype", ["f4", "f2", "u2", "u1"])
def test_values_are_converted_and_the_lost_ones_counted(device, dtype):
    span = (-1.0, 3.0) if dtype[0] == "u" else None
    values = np.random.default_rng(0).uniform(-1, 3, (3, 71, 203)).astype("f4")
    values[1, 5, :4], values[2, -1, -1] = [1e6, -1e6, 1e6, 1e6], np.nan
    damage, given = DamageLog(), choose_device(device).put(values.copy())
    encoded = to_numpy(Encoding(np.dtype(dtype), span).encode_and_note(10, given, damage))
    assert encoded.dtype == dtype
    if span:
        exact = (np.clip(values[:2].astype(float), -1, 3) + 1) / 4 * np.iinfo(dtype).max
        assert np.abs(encoded[:2] - exact).max() <= 0.51
    else:
        kept = values[:2] if dtype == "f4" else np.clip(values[:2], -65504, 65504)
        np.testing.assert_array_equal(encoded[:2], kept.astype(dtype))
    clipped = {} if dtype == "f4" else {"clipped": {"11": 4}}
    assert damage.tallies() == clipped | {"not finite": {"12": 1}}


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 3, 500), (1, 700, 600)])
def test_the_automatic_range_is_that_of_numpys_quantiles(shape):
    sample = np.random.default_rng(0).standard_cauchy(shape).astype("f4")
    low, high = np.quantile(sample.astype(float), [1e-5, 1 - 1e-5])
    room = 0.05 * max(high - low, 0.01 * abs(high))
    assert span_of([sample]) == pytest.approx((low - room, high + room), rel=1e-3)
