"""Splitting boxes where their chunk's bytes jump to another place in the file."""

import numpy as np

from gdsbatch.formats.layout import Layout


def split_at_fragments(
    layout: Layout,
    extent: np.ndarray,
    start: np.ndarray,
    place: np.ndarray,
    counts: np.ndarray,
    strides: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The same four fields of `Boxes`, for boxes that each lie in one fragment.

    Their `start` counts from the extent's offset in the file, so it may be negative.
    """
    assert layout.fragments
    starts, offsets = layout.fragments
    (source, target), item = np.split(strides, 2), layout.stored.itemsize
    # A row for each box: where it begins among the chunks' bytes, its place, and its counts.
    waiting = np.column_stack([extent * layout.chunk_bytes + start, place, counts])
    done = [waiting[:0]]
    while len(waiting):
        span = (waiting[:, 2:] - 1) @ source + item
        first, last = (starts.searchsorted(waiting[:, 0] + n, "right") - 1 for n in (0, span - 1))
        done.append(waiting[first == last])
        heads, span, middle = (each[first < last] for each in (waiting, span, first + last + 1))
        # Cut the outermost axis before the first index that reaches into the middle fragment.
        box, axis = np.arange(len(heads)), (heads[:, 2:] > 1).argmax(axis=1)
        count, room = heads[box, 2 + axis], starts[middle // 2] - heads[:, 0]
        kept = np.maximum(count + (room - span) // source[axis], 1)
        tails = heads.copy()
        tails[:, 0] += kept * source[axis]
        tails[:, 1] += kept * target[axis]
        heads[box, 2 + axis], tails[box, 2 + axis] = kept, count - kept
        waiting = np.concatenate([heads, tails])
    boxes = np.concatenate(done)
    boxes = boxes[np.argsort(boxes[:, 0])]
    extent, fragment = (
        boxes[:, 0] // layout.chunk_bytes,
        starts.searchsorted(boxes[:, 0], "right") - 1,
    )
    start = offsets[fragment] + boxes[:, 0] - starts[fragment] - layout.extents.offset[extent]
    return extent, start, boxes[:, 1], boxes[:, 2:]
