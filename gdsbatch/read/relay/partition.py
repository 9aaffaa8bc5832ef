"""Launching a kernel so that it leaves some of the GPU to the kernels that serve it.

Blocks that wait for their reads can fill every multiprocessor. The scatter, and even the driver's
copies within the GPU, would then wait for them in turn. So they run in a green context, which has
all but the smallest group of multiprocessors.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from gdsbatch.read.relay.board import Board
from gdsbatch.runtime.device import Device
from gdsbatch.runtime.driver import install_advice
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module

cuda = lazy_module("cuda.bindings.driver")


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(status.name)
    return values[-1]


@functools.cache
def confined_stream(device: Device) -> Any:
    try:
        card = _checked(cuda.cuDeviceGet(device.index))
        kind = cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        whole = _checked(cuda.cuDeviceGetDevResource(card, kind))
        rest = _checked(cuda.cuDevSmResourceSplitByCount(1, whole, 0, 1))
        description = _checked(cuda.cuDevResourceGenerateDesc([rest], 1))
        flags = cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = _checked(cuda.cuGreenCtxCreate(description, card, flags))
        flags = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = int(_checked(cuda.cuGreenCtxStreamCreate(context, flags, 0)))
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"a request queue needs cuda-bindings and a driver for CUDA 12.5 or later ({error}). "
            f"{install_advice()}"
        ) from error
    return device.xp.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


class GpuLaunch:
    def __init__(
        self,
        board: Board,
        kernel: Any,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arguments: Sequence[Any],
        shared: int,
    ) -> None:
        self._stream = confined_stream(board.device)
        with self._stream:
            kernel(grid, block, (board.argument(), *arguments), shared_mem=shared)

    def has_ended(self) -> bool:
        return self._stream.done

    def join(self) -> None:
        self._stream.synchronize()
