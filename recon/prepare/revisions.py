"""The corrections to `prepare/` that change a result, so that old and new slices are never mixed.

When a method is corrected, name it here or raise its number. It counts only for jobs that use it.
"""

from recon.prepare.exposure import exposures_differ
from recon.scans.selection import ScanSelection


def revisions_of(selection: ScanSelection) -> dict[str, int]:
    """The corrected methods that this job uses, in plain words, each with its revision."""
    options = selection.options
    stacks = (selection.projections, *selection.flats) if options.values == "counts" else ()
    types = {f"{stack.dtype.kind}{stack.dtype.itemsize}" for stack in stacks}
    is_used = {
        ('`rings="all"` keeps features that are centred on the axis', 1): options.rings == "all",
        ("views and flats are scaled by their stated exposures", 1): exposures_differ(selection),
        ("a detector's marks in 32-bit counts are interpolated", 1): "u4" in types,
        ("unsigned counts that were stored as signed are restored", 1): types & {"i1", "i2"},
    }
    return dict(revision for revision, used in is_used.items() if used)
