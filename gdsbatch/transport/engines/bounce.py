"""Bounce buffers: the pinned host memory through which bytes pass between a file and a GPU."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gdsbatch.runtime import calls
from gdsbatch.runtime.device import Device
from gdsbatch.runtime.sizes import MIB

# A bounce buffer has two halves, so that one is copied while the other is read or written.
HALF = 2 * MIB
_CUDA = "libcuda.so.1"


class Bounce:
    """Pinned memory, with a stream for its copies.

    `copy` and `synchronize` are the addresses of the CUDA driver's functions, for `calls.run`.
    """

    def __init__(self, device: Device) -> None:
        self._stream = device.xp.cuda.Stream(non_blocking=True)
        self.stream = self._stream.ptr
        self.memory = device.shared_bytes(2 * HALF)
        self.address = self.memory.ctypes.data
        self.copy = calls.address_in(_CUDA, "cuMemcpyAsync")
        self.synchronize = calls.address_in(_CUDA, "cuStreamSynchronize")

    def wait(self) -> None:
        self._stream.synchronize()


# They are never freed, since that would wait for every running kernel. The last one returned is
# used first, so there are only as many as were ever needed at once.
_idle: defaultdict[Device, list[Bounce]] = defaultdict(list)


@contextmanager
def borrowed_bounce(device: Device) -> Iterator[Bounce]:
    """A bounce buffer for this thread, which is also put on the device."""
    device.xp.cuda.runtime.setDevice(device.index)
    try:
        bounce = _idle[device].pop()
    except IndexError:
        bounce = Bounce(device)
    try:
        yield bounce
    except BaseException:
        # A copy may still be in flight.
        bounce.wait()
        raise
    finally:
        _idle[device].append(bounce)
