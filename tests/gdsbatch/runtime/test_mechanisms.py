"""The small mechanisms that both packages share."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gdsbatch.runtime.errors import as_flags
from gdsbatch.runtime.kernels import Kernel
from gdsbatch.runtime.lru import LruCache
from gdsbatch.transport.scatter import COLUMNS, scatter

SOURCE = """
extern "C" __global__ void other(double x) {}
extern "C" __global__ void __launch_bounds__(32) scale(
    const float* __restrict__ values, long long count, int step, float gain) {}
"""
GIVEN = {"gain": 2, "step": 3, "count": np.int64(4), "values": np.zeros(4, "f4")}


@pytest.fixture
def kernel(tmp_path):
    (tmp_path / "scale.cu").write_text(SOURCE)
    return Kernel(str(tmp_path / "scale.py"), "scale.cu", "scale")


def test_kernel_arguments_get_the_order_and_types_of_the_signature(kernel):
    values, *numbers = kernel.arguments(GIVEN)
    assert values is GIVEN["values"]
    assert [(type(n), n) for n in numbers] == [(int, 4), (np.int32, 3), (np.float32, 2)]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"extra": 1}, TypeError, "scale takes"),
        ({"values": np.zeros(4)}, TypeError, "values of scale"),
        ({"count": 1.5}, TypeError, "integer"),
        ({"values": np.zeros(8, "f4")[::2]}, ValueError, "not contiguous"),
    ],
)
def test_wrong_kernel_arguments_are_refused(kernel, change, error, words):
    with pytest.raises(error, match=words):
        kernel.arguments(GIVEN | change)


def test_the_scatter_is_launched_as_its_signature_says(monkeypatch):
    """The codecs' kernels are checked by emulating them, and this one is not emulated."""
    launched = []
    monkeypatch.setattr(
        Kernel, "launch", lambda k, *_, **named: launched.append(k.arguments(named))
    )
    gpu = SimpleNamespace(is_gpu=True, xp=np, synchronize=lambda: None)
    scatter(gpu, np.ones((2, COLUMNS), "i8"), np.arange(6)[None], np.dtype(">u4"))
    ((table, strides, size, swap, flip),) = launched
    assert table[: 2 * COLUMNS].tolist() == [1] * 2 * COLUMNS
    assert (strides.tolist(), size, swap, flip) == ([0, 1, 2, 3, 4, 5], 4, 3, 0)


def test_the_lru_cache_drops_what_was_used_longest_ago():
    cache = LruCache()
    for key in "aab":
        cache.put(key, key.upper(), limit=10, size=4)
    assert (cache.size, cache.get("a")) == (8, "A")
    cache.put("c", "C", limit=10, size=4)
    assert [cache.get(key) for key in "abc"] == ["A", None, "C"]
    assert cache.put("d", "too large", limit=10, size=11) == "too large"
    assert (cache.size, cache.get("d")) == (0, None)


def test_lazy_exports_import_a_name_at_its_first_use(tmp_path, monkeypatch):
    (tmp_path / "heavy_part.py").write_text("answer = 42")
    (tmp_path / "light_front.py").write_text(
        "from typing import TYPE_CHECKING\n"
        "from gdsbatch.runtime.lazy import lazy_exports\n"
        "if TYPE_CHECKING:\n"
        "    from heavy_part import answer\n"
        "__getattr__ = lazy_exports(__name__)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    front = importlib.import_module("light_front")
    assert "heavy_part" not in sys.modules
    assert front.answer == 42
    assert not hasattr(front, "question")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("use `overwrite=True`, or another `output=`", "use --overwrite, or another -o"),
        ('it needs `memory_limit="2GiB"` or more', "it needs --memory-limit 2GiB or more"),
        ("run `gdscheck -p`", "run `gdscheck -p`"),
    ],
)
def test_keywords_become_flags(message, shown):
    assert as_flags(message) == shown
