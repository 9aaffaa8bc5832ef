"""A job's residuals. They are kept with its findings, which journals and workers already carry."""

import numpy as np

from recon.prepare.damage import DamageLog

_KIND = "misfits of slices "


def note_misfits(log: DamageLog, slices: range, misfits: list[float]) -> None:
    kind = f"{_KIND}{slices.start}:{slices.stop}"
    log.measure(kind, np.arange(len(misfits)), np.array(misfits))


def residuals_of(log: DamageLog) -> list[float]:
    """After each iteration: the weighted norm of A x - b, over that of b."""
    parts = [log.amounts(kind) for kind in log.kinds() if kind.startswith(_KIND)]
    if not parts:
        return []
    misfits = np.sum([part[: min(map(len, parts))] for part in parts], axis=0, dtype=float)
    return np.sqrt(misfits[1:] / (misfits[0] or 1)).tolist()
