"""The CPU version of scatter.cu, which describes the table. Each batch has its own thread."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    pointer = numba.types.CPointer(numba.uint8)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), build


@numba.njit(nogil=True, cache=True)
def scatter(table: np.ndarray, strides: np.ndarray, size: int, swap: int, flip: int) -> None:
    for box in table:
        stride, inner = strides[box[5]], box[4]
        whole_lines = stride[2] == size and stride[5] == size
        for i in range(box[2]):
            for j in range(box[3]):
                source = _pointer(box[0] + i * stride[0] + j * stride[1])
                target = _pointer(box[1] + i * stride[3] + j * stride[4])
                if whole_lines and swap == 0 and flip == 0:
                    for b in range(inner * size):
                        target[b] = source[b]
                elif whole_lines and size == 2 and swap == 1:
                    # The usual big-endian frames, in a loop that the compiler can vectorise.
                    for k in range(inner):
                        low, high = source[2 * k + 1], source[2 * k]
                        target[2 * k], target[2 * k + 1] = low, high ^ flip
                else:
                    for k in range(inner):
                        for b in range(size):
                            target[k * stride[5] + b] = source[k * stride[2] + (b ^ swap)]
                        target[k * stride[5] + size - 1] ^= flip
