"""Arrays of other libraries, such as PyTorch and JAX, adapted through DLPack.

This is the only module that knows of them. It never imports their library: a caller who has such
an array has imported it already.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gdsbatch.runtime.driver import install_advice
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.tracebacks import warn_user

cupy = lazy_module("cupy")

# DLPack's codes for where memory lies: ordinary or pinned on the host, and CUDA or managed.
_ON_HOST, _ON_CUDA = (1, 3), (2, 13)
# Types that NumPy lacks. float32 holds each of their values exactly.
_SHORT_FLOATS = ("bfloat16", "float8")


def is_foreign(array: Any) -> bool:
    """Whether this offers DLPack, and is neither NumPy's nor CuPy's."""
    return (
        hasattr(array, "__dlpack__")
        and not isinstance(array, np.ndarray | np.generic)
        and not _is_cupy(array)
    )


def adopt(array: Any) -> Any:
    """The values as a CuPy array if they are on a GPU, and otherwise as a NumPy array.

    It shares the memory, and keeps it alive, unless the values must be converted: bfloat16 becomes
    float32. Work on CuPy's current stream waits for what the array's own library has queued on its
    current stream. Lists and numbers are taken as `numpy.asarray` takes them.
    """
    if not is_foreign(array):
        return array if _is_cupy(array) else np.asarray(array)
    with _refusing(array):
        if _is_tensor(array):
            # PyTorch may note a change of sign as a flag, which DLPack would drop.
            array = array.detach().resolve_conj().resolve_neg()
            array = array.float() if _is_short_float(array) else array
        elif _is_short_float(array):
            array = array.astype(np.float32)
        return _imported(array)


def shared(value: Any) -> Any:
    """A foreign array's own memory, to be written to. Anything else is returned as it is.

    Nothing is converted, so a tensor of bfloat16 appears as integers of the same size.
    """
    if not is_foreign(value):
        return value
    with _refusing(value):
        if _is_tensor(value):
            if value.is_neg():
                raise ValueError("its sign is not applied yet; call resolve_neg()")
            value, torch = value.detach(), sys.modules["torch"]
            if _is_short_float(value):
                value = value.view(torch.int16 if value.itemsize == 2 else torch.int8)
        return _imported(value)


@contextmanager
def borrowed(array: Any) -> Iterator[Any]:
    """`adopt` for the length of a block, after which the owner may change or free the array."""
    adopted = adopt(array)
    try:
        yield adopted
    finally:
        # The owner's streams know nothing of the work that we have queued.
        if adopted is not array and _is_cupy(adopted):
            with adopted.device:
                cupy.cuda.get_current_stream().synchronize()


def like(result: Any, given: Any) -> Any:
    """`result`, which is on the device of `adopt(given)`, as the kind of array that `given` is.

    If that library has no way to take it, it is returned as it is, and offers DLPack itself.
    """
    if not is_foreign(given):
        return result
    # Not every library can take negative strides or read-only memory.
    if not result.flags.c_contiguous or not getattr(result.flags, "writeable", True):
        result = result.copy()
    if _is_tensor(given):
        return _as_tensor(result, given)
    if hasattr(given, "__array_namespace__"):
        return given.__array_namespace__().from_dlpack(result)
    return result


def _as_tensor(result: Any, given: Any) -> Any:
    torch = sys.modules["torch"]
    if given.requires_grad and torch.is_grad_enabled():
        warn_user(
            "the tensor requires a gradient, but none flows back through this result; "
            "pass tensor.detach() if that is meant"
        )
    if not _is_cupy(result):
        return torch.from_dlpack(result)
    with result.device:
        tensor, stream = torch.from_dlpack(result), torch.cuda.current_stream(given.device)
        if stream.cuda_stream == cupy.cuda.get_current_stream().ptr:
            return tensor
    # Once the tensor is dropped, CuPy would reuse its memory without waiting for PyTorch's stream.
    owned = tensor.clone()
    stream.synchronize()
    return owned


def _imported(array: Any) -> Any:
    place = array.__dlpack_device__()[0]
    if place in _ON_HOST:
        return np.from_dlpack(array)
    if place not in _ON_CUDA:
        raise ValueError("it is neither in host memory nor on an NVIDIA GPU")
    try:
        return cupy.from_dlpack(array)
    except ImportError as error:
        raise ValueError(f"it is on a GPU, which needs CuPy. {install_advice()}") from error


@contextmanager
def _refusing(array: Any) -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot use this {type(array).__name__}: {error}") from error


def _is_short_float(array: Any) -> bool:
    return any(name in str(getattr(array, "dtype", "")) for name in _SHORT_FLOATS)


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
