"""Calls to the CUDA driver that work without importing NumPy or CuPy."""

import ctypes
import functools
import re
import threading

# Group 1 captures the index of a GPU.
DEVICE_NAME = re.compile(r"auto|cpu|cuda(?::([0-9]{1,9}))?")
# The numbers of the two device attributes that make up a GPU's compute capability.
_MAJOR, _MINOR = 75, 76
# CUDA 13 dropped the GPUs before Turing, such as the V100, though their driver reports 13.
_OLDEST_FOR_CUDA_13 = (7, 5)


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _ask_driver(function: str, *arguments: int) -> int:
    answer = ctypes.c_int(0)
    if driver := _driver():
        getattr(driver, function)(ctypes.byref(answer), *arguments)
    return answer.value


def gpu_count() -> int:
    """The number of visible GPUs, whether or not CuPy is installed."""
    return _ask_driver("cuDeviceGetCount")


def _capability(index: int) -> tuple[int, ...]:
    card = _ask_driver("cuDeviceGet", index)
    return tuple(_ask_driver("cuDeviceGetAttribute", part, card) for part in (_MAJOR, _MINOR))


def install_advice() -> str:
    """How to install the extra that suits this driver and its GPUs. The Makefile chooses alike."""
    is_old_driver = 0 < _ask_driver("cuDriverGetVersion") < 13000
    has_old_gpu = any((0, 0) < _capability(n) < _OLDEST_FOR_CUDA_13 for n in range(gpu_count()))
    extra = "cuda12" if is_old_driver or has_old_gpu else "cuda13"
    return f'In a clone of gdsbatch, run: pip install ".[{extra}]"'


def start_early(name: str) -> None:
    """Create the device's CUDA context in a thread, to overlap with Python's imports.

    Errors are ignored here; they are reported when the device is first used.
    """

    def start(index: int) -> None:
        card, context = ctypes.c_int(), ctypes.c_void_p()
        if (driver := _driver()) and driver.cuDeviceGet(ctypes.byref(card), index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)

    if name != "cpu" and (match := DEVICE_NAME.fullmatch(name)):
        threading.Thread(target=start, args=[int(match[1] or 0)], name="gdsbatch-driver").start()
