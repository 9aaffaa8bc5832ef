"""The distortion that the options give, on a scan's detector."""

from gdsbatch import InputError
from recon.geometry.distortion import Distortion
from recon.scans.stacks import Stack
from recon.settings.messages import Messages
from recon.settings.options import Options


def distortion_of(stack: Stack, options: Options) -> Distortion | None:
    """The coefficients describe frames as they are stored, so a flip moves their centre too."""
    if options.distortion is None:
        return None
    (column, row, *factors), (_, rows, columns) = options.distortion, stack.shape
    flipped = stack.mirrored or ()
    center = (
        rows - 1 - row if "rows" in flipped else row,
        columns - 1 - column if "columns" in flipped else column,
    )
    return Distortion(center, tuple(factors), (rows, columns))


def check_distortion(stack: Stack, options: Options, messages: Messages) -> None:
    if not (distortion := distortion_of(stack, options)):
        return
    frames = "frames of {} rows and {} columns".format(*distortion.shape)
    if distortion.folds:
        raise InputError(
            f"`distortion=` would fold {frames} over on themselves; its coefficients may be for "
            "a smaller or a binned detector"
        )
    if not distortion.is_centred_on_detector:
        messages.warn(
            f"the centre of `distortion=` lies outside the {frames}. If they were cropped, "
            "subtract their first column from xcenter and their first row from ycenter"
        )
