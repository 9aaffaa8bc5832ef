"""The file that holds a solver's arrays."""

from contextlib import closing

import numpy as np
import pytest

from gdsbatch import to_numpy
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.page_cache import is_cached
from gdsbatch.toolkit import MIB, ScratchFile, choose_device


def test_records_come_back_and_stay_out_of_the_page_cache(tmp_path, device):
    if is_in_memory(tmp_path):
        pytest.skip("a folder in memory is always cached")
    on, path = choose_device(device), tmp_path / "a.scratch"
    records = np.random.default_rng(0).integers(0, 256, (64, MIB // 2), np.uint8)
    offsets = np.random.default_rng(1).permutation(64) * records.shape[1]
    with closing(ScratchFile(path, records.nbytes, on, "posix", 4 * MIB)) as file:
        file.write(offsets, on.put(records))
        file.read(offsets[::-1], out := on.xp.empty(records.shape, np.uint8))
    np.testing.assert_array_equal(to_numpy(out), records[::-1])
    assert not is_cached(path)
