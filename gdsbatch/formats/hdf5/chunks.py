"""Where a dataset's chunks are, from HDF5's listing of its chunk index.

HDF5 lists an index with other code than it reads by, and checks little while it does. So the
listing is corrected where it is known to be wrong, and then checked.
"""

import io
import math
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from gdsbatch.formats.layout import Extents, Layout, chunk_numbers
from gdsbatch.runtime.errors import InputError

_GROWING_AXIS = {"the order of chunks in HDF5 that grows along an inner axis": 1}
_UNFILTERED_EDGES = {"the reading of HDF5 whose edge chunks are stored without filters": 1}
# How many stored chunks, and how many holes, HDF5 is asked to find.
_LOOKUPS = 16


def with_chunks(layout: Layout, dataset: h5py.Dataset, filter_count: int) -> Layout:
    """`layout` with the extents of a chunked dataset. A damaged index is refused."""
    rows: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(
        lambda c: rows.append((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset))
    )
    if not rows:
        return layout
    # Damage can give any 64 bits. Those above 2^63 turn negative, and are refused with the rest.
    table = np.array(rows, np.uint64).view(np.int64)
    places = table[:, 3:] // np.array(layout.chunks)
    if not _is_sound(table, places, layout.chunk_bytes, filter_count):
        raise _damaged(layout, "it has entries that are blank, repeated or out of order")
    if (mended := _with_growing_axis_mended(dataset, places)) is not None:
        places, layout = mended, replace(layout, revisions=_GROWING_AXIS)
    # A writer that died while it appended can leave chunks beyond the shape.
    is_inside = (places < layout.grid).all(axis=1)
    places, (offset, size, skipped) = places[is_inside], table[is_inside, :3].T
    is_edge = ((places + 1) * layout.chunks > layout.shape).any(axis=1)
    is_raw_size = is_edge.any() and (size[is_edge] == layout.chunk_bytes).all()
    if filter_count and is_raw_size and _leaves_edges_unfiltered(dataset):
        skipped = np.where(is_edge, (1 << filter_count) - 1, skipped)
        layout = replace(layout, revisions={**layout.revisions, **_UNFILTERED_EDGES})
    numbers = chunk_numbers(places, layout.shape, layout.chunks)
    return replace(layout, extents=Extents.of(numbers, offset, size, skipped=skipped))


def check_lookups(layout: Layout, dataset: h5py.Dataset) -> None:
    """Refuse a dataset in which HDF5, when it reads, finds other chunks than it has listed."""
    chunk, size = layout.extents.chunk, layout.extents.size
    # With no index at all, HDF5's answers are undefined.
    if not len(chunk):
        return
    some = np.linspace(0, len(chunk) - 1, min(len(chunk), _LOOKUPS)).astype(int)
    holes = layout.some_holes(_LOOKUPS)
    corners = np.transpose(np.unravel_index([*chunk[some], *holes], layout.grid)) * layout.chunks
    for corner, listed in zip(corners.tolist(), [*size[some], *0 * holes], strict=True):
        least = np.clip(listed, 1, layout.files[0].size)
        if _has_chunk(dataset, corner, least) != bool(listed):
            raise _damaged(layout, f"it contradicts itself about the chunk at {tuple(corner)}")


def _damaged(layout: Layout, how: str) -> InputError:
    return InputError(f"{layout.name} has a damaged index of chunks: {how}")


def _is_sound(table: np.ndarray, places: np.ndarray, chunk_bytes: int, filter_count: int) -> bool:
    """Whether the chunks have bytes of their own, and rise in row-major order as in any index."""
    offset, size = table[:, 0], table[:, 1]
    if (table < 0).any() or not (offset.all() and size.all()):
        return False
    steps = np.diff(places, axis=0)
    first_change = steps[np.arange(len(steps)), (steps != 0).argmax(axis=1)]
    order = offset.argsort()
    are_apart = (np.diff(offset[order]) >= size[order][:-1]).all()
    are_whole = filter_count or (size >= chunk_bytes).all()
    return bool((first_change > 0).all() and are_apart and are_whole)


def _has_chunk(dataset: h5py.Dataset, corner: Any, least: int = 1) -> bool:
    """Whether HDF5 finds a chunk of at least `least` bytes. Such a chunk is not read."""
    try:
        # h5py looks up the size first, and refuses a buffer that is too small.
        dataset.id.read_direct_chunk(tuple(corner), out=np.empty(least - 1, np.uint8))
    except ValueError:
        return True
    except (OSError, RuntimeError):
        pass
    return False


def _with_growing_axis_mended(dataset: h5py.Dataset, places: np.ndarray) -> np.ndarray | None:
    """The true places of an extensible array's chunks, or None if they are listed rightly.

    Since HDF5 1.10, a dataset with one unlimited axis can keep its chunks in an array of slots,
    numbered over the largest possible grid with the unlimited axis moved to the front. HDF5's
    listing turns slots back into places without undoing that move. So the count never carries
    into the axes before the unlimited one, which stay at 0.
    """
    largest = dataset.maxshape
    axis = largest.index(None) if largest.count(None) == 1 else 0
    if not axis or places[:, :axis].any():
        return None
    grid = [-(-(most or 1) // width) for most, width in zip(largest, dataset.chunks, strict=True)]
    step, before = np.divmod(places[:, axis], math.prod(grid[:axis]))
    mended = np.column_stack([*np.unravel_index(before, grid[:axis]), step, places[:, axis + 1 :]])
    # h5py does not say which kind of index this is. But if the listing is wrong, then its last
    # place lies beyond every real chunk, and HDF5 finds none there.
    if np.array_equal(mended, places) or _has_chunk(dataset, places[-1] * dataset.chunks):
        return None
    return mended


def _leaves_edges_unfiltered(dataset: h5py.Dataset) -> bool:
    """Whether the dataset has HDF5's option not to filter the chunks that its edge cuts.

    The chunks' filter masks do not show it, and h5py cannot ask for it. So write one element with
    the same settings, in memory, and see whether its chunk gets a checksum.
    """
    settings = dataset.id.get_create_plist()
    settings.remove_filter(h5py.h5z.FILTER_ALL)
    settings.set_fletcher32()
    space = h5py.h5s.create_simple((1,) * dataset.ndim, (h5py.h5s.UNLIMITED,) * dataset.ndim)
    with h5py.File(io.BytesIO(), "w", libver="latest") as file:
        trial = h5py.Dataset(h5py.h5d.create(file.id, b"a", dataset.id.get_type(), space, settings))
        trial[...] = np.ones((), dataset.dtype)
        size = trial.id.get_chunk_info(0).size
    return bool(size == math.prod(dataset.chunks) * dataset.dtype.itemsize)
