"""What a job found wrong with its data. It is kept in the journal, and merged across workers."""

import threading
from collections.abc import Iterable, Mapping

import numpy as np

from gdsbatch import InputError
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages, listed

# For each kind of damage, an amount for each row, view or slice that has any. Journals store the
# kinds' names, so those must not change.
Tallies = Mapping[str, Mapping[str, float]]


class DamageLog:
    """Of two amounts for one place the larger is kept, so work that is done twice counts once."""

    def __init__(self) -> None:
        self._tallies: dict[str, dict[str, float]] = {}
        self._lock = threading.Lock()

    def note(self, kind: str, places: Iterable[int], numbers: np.ndarray) -> None:
        found = np.flatnonzero(numbers)
        if len(found):
            pairs = zip(np.array(places)[found].tolist(), numbers[found].tolist(), strict=True)
            self.merge({kind: {str(place): number for place, number in pairs}})

    def merge(self, tallies: Tallies) -> None:
        with self._lock:
            for kind, numbers in tallies.items():
                own = self._tallies.setdefault(kind, {})
                own |= {at: max(number, own.get(at, 0)) for at, number in numbers.items()}

    def tallies(self) -> Tallies:
        with self._lock:
            return {kind: dict(numbers) for kind, numbers in self._tallies.items()}

    def places(self, kind: str) -> np.ndarray:
        return np.array(sorted(map(int, self._tallies.get(kind, ()))), int)

    def total(self, kind: str) -> float:
        return sum(self._tallies.get(kind, {}).values())


def warn_of_damage(log: DamageLog, selection: ScanSelection, messages: Messages) -> None:
    if len(dead := log.places("blank rows")):
        if not log.total("has values"):
            raise InputError(
                f"{selection.name} holds no usable values in rows {dead[0]}:{dead[-1] + 1}; "
                "check `values=`, `flats=` and `darks=`"
            )
        messages.warn(
            f"{len(dead)} rows ({listed(dead)}) have no usable pixel in any view, "
            "and are taken as air"
        )
    if len(lost := log.places("blank views")):
        messages.warn(
            f"{len(lost)} views ({listed(lost)}) are blank, wholly or in some rows, and are "
            "taken as air there, which falsifies the image; leave them out with `views=`"
        )
    if mended := log.total("mended"):
        is_light = selection.options.values != "attenuation"
        fault = "not finite or not above the dark" if is_light else "not finite"
        messages.warn(f"{mended} pixels of the views are {fault}, and are interpolated")
    for kind in log.tallies():
        if kind.startswith("step "):
            count = log.total(kind)
            messages.warn(f"{kind} returned {count} unusable values, now interpolated")
    if edge := log.total("edge"):
        messages.warn(
            f"the detector's edges are not air (attenuation up to {edge:.3g}): the "
            "sample is wider than the view or the flats are off, so values are not quantitative"
        )
