"""The corrections to `prepare/` that change a result, so that old and new slices are never mixed.

When a method is corrected, name it here or raise its number. It counts only for jobs that use it.
"""

from gdsbatch import InputError
from recon.prepare.damage import DamageLog
from recon.prepare.exposure import exposures_differ
from recon.scans.selection import ScanSelection


def revisions_of(selection: ScanSelection) -> dict[str, int]:
    """The corrected methods that this job uses, as noun phrases, each with its revision."""
    options = selection.options
    stacks = (selection.projections, *selection.flats) if options.values == "counts" else ()
    types = {f"{stack.dtype.kind}{stack.dtype.itemsize}" for stack in stacks}
    is_used = {
        ('the ring removal of `rings="all"`', 1): options.rings == "all",
        ("the scaling of views and flats by their exposures", 1): exposures_differ(selection),
        ("the handling of a detector's marks in 32-bit counts", 1): "u4" in types,
        ("the reading of unsigned counts that were stored as signed", 1): types & {"i1", "i2"},
        ("the movement that the scan's files state", 1): any(
            map(selection.scan._source.is_for_views, selection.scan._messages.warnings)
        ),
    }
    return dict(revision for revision, used in is_used.items() if used)


def check_not_mixed(log: DamageLog, had_shadows: bool) -> None:
    """Refuse to add to an old job's slices with a correction whose use only the data shows."""
    # Only release 0.1.0 noted this kind.
    if "has values" in log.kinds() and (had_shadows or log.total("at top")):
        what = "flats that show the sample" if had_shadows else "a detector's marks in the views"
        raise InputError(
            f"an earlier version began this job, and this one corrects the handling of {what}; "
            "begin again with `restart=True`"
        )
