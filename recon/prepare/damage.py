"""What a job found in its data. It is kept in the journal, and merged across workers."""

import threading
from collections.abc import Iterable, Mapping

import numpy as np

# For each kind of finding, an amount for each row, view or slice that has any. Journals store the
# kinds' names, so those must not change.
Tallies = Mapping[str, Mapping[str, float]]
_NOTHING = np.empty(0)


class DamageLog:
    """Of two amounts for one place the larger is kept, so work that is done twice counts once."""

    def __init__(self) -> None:
        # For each kind, an array that is indexed by place, with NaN where nothing was noted.
        self._amounts: dict[str, np.ndarray] = {}
        # The `tallies` of the kinds that have not changed since they were last asked for.
        self._tallies: dict[str, dict[str, float]] = {}
        self._lock = threading.RLock()

    def note(self, kind: str, places: Iterable[int], numbers: np.ndarray) -> None:
        """Keep those of the numbers that are not zero."""
        if len(found := numbers.nonzero()[0]):
            self.measure(kind, np.asarray(places)[found], numbers[found])

    def measure(self, kind: str, places: np.ndarray, numbers: np.ndarray) -> None:
        """Keep all of the numbers."""
        with self._lock:
            own, needed = self._amounts.get(kind, _NOTHING), places.max(initial=-1) + 1
            if needed > len(own):
                # Room to spare keeps the copying in proportion to the job.
                own = np.concatenate([own, np.full(2 * needed - len(own), np.nan)])
            np.fmax.at(own, places, numbers.astype(float))
            self._amounts[kind] = own
            self._tallies.pop(kind, None)

    def merge(self, tallies: Tallies) -> None:
        for kind, numbers in tallies.items():
            self.measure(kind, np.array([*map(int, numbers)], int), np.array([*numbers.values()]))

    def kinds(self) -> list[str]:
        with self._lock:
            return list(self._amounts)

    def tallies(self) -> Tallies:
        with self._lock:
            for kind in self._amounts.keys() - self._tallies.keys():
                places, amounts = self.places(kind).tolist(), self.amounts(kind).tolist()
                self._tallies[kind] = dict(zip(map(str, places), amounts, strict=True))
            return {kind: self._tallies[kind] for kind in self._amounts}

    def places(self, kind: str) -> np.ndarray:
        with self._lock:
            return np.isfinite(self._amounts.get(kind, _NOTHING)).nonzero()[0]

    def amounts(self, kind: str) -> np.ndarray:
        """The amount at each of the `places`."""
        with self._lock:
            if (own := self._amounts.get(kind)) is None:
                return np.empty(0, int)
            amounts = own[np.isfinite(own)]
        # Counts are shown and stored as whole numbers.
        is_whole = (amounts == np.rint(amounts)).all() and (abs(amounts) <= 2**53).all()
        return amounts.astype(int) if is_whole else amounts

    def total(self, kind: str) -> float:
        return self.amounts(kind).sum().item() if kind in self._amounts else 0
