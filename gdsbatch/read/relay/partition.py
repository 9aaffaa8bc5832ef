"""Launching a kernel on only part of the GPU, so that its reads can still be delivered.

Blocks that wait for reads can occupy every multiprocessor. The scatter kernel, and even the
driver's device copies, would then wait for them: a deadlock. So the user's kernel runs in a CUDA
green context, which has all but the smallest possible group of multiprocessors.
"""

import functools
from types import SimpleNamespace
from typing import Any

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
    """A stream in the device's green context."""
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
