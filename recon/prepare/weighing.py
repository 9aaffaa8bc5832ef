"""Beside each value of attenuation, how much it should count in an iterative method."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.prepare.preparation import Preparation
from recon.prepare.row_stream import cut

# Solvers keep weights in half precision. No pixel counts for more than this many typical ones.
_HEAVIEST = 100.0


def counted_blocks(
    preparation: Preparation, read: Callable[[], Array], views: slice, rows: range, length: int
) -> Iterator[tuple[Array, Array]]:
    """`preparation.blocks`, each with its pixels' signals, which are zero for unusable ones."""
    parts = iter(cut(preparation.rows_read(rows), length * preparation.selection.row_bin))
    signals: deque[Array] = deque()

    def read_and_count() -> Array:
        # The attenuation's stages look at least as far ahead, so a signal is there when it is due.
        signals.append(preparation.signal_of(block := read(), views, next(parts)))
        return block

    attenuation = preparation.blocks(read_and_count, views, rows, length)
    return zip(
        attenuation, preparation.resampled(signals.popleft, views, rows, length), strict=True
    )


def weights_of(signal: Array, full_counts: float | None) -> Array:
    """In proportion to the signal, or without `full_counts` 1 for every usable pixel."""
    if full_counts is None:
        return (signal > 0).astype(np.float32)
    return device_of(signal).xp.clip(signal / np.float32(full_counts), 0, _HEAVIEST)
