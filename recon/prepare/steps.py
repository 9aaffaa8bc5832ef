"""`recon.Step`: a user's own correction."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

from gdsbatch import InputError
from gdsbatch.toolkit import Array

STAGES = ("transmission", "attenuation")


@dataclass(frozen=True)
class Step:
    """Your own correction, which `reconstruct`, `preview` and `tune` take in `steps`.

    Parameters
    ----------
    function
        `function(block, rows)` returns a block of the same shape. `block` is float32 (views, rows,
        columns) on the device, and may be changed in place. `rows` is the `range` of the binned
        detector rows in it.
    stage
        "transmission" runs just before the logarithm, and "attenuation" after the built-in
        corrections.
    margin
        Extra rows that the block has on each side, where the detector has them. They are dropped
        afterwards.

    Examples
    --------
    >>> clip = recon.Step(lambda block, rows: block.clip(0, 3))
    >>> recon.reconstruct("scan.h5", "volume.h5", steps=[clip])
    """

    function: Callable[[Array, range], Array]
    _: KW_ONLY
    stage: str = "attenuation"
    margin: int = 0

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"a Step needs a function of (block, rows), not {self.function!r}")
        if not isinstance(self.stage, str) or self.stage not in STAGES:
            raise InputError(f"a Step's stage is {' or '.join(STAGES)}, not {self.stage!r}")
        if not isinstance(self.margin, Integral) or self.margin < 0:
            raise InputError(f"a Step's margin is a whole number of rows, not {self.margin!r}")

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)
