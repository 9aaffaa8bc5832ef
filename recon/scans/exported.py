"""What an exported scan records: its geometry, and what has already been done to its views.

docs/export.md describes the stored form.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gdsbatch import InputError
from recon.settings.messages import Messages
from recon.settings.options import ANGLES, Options, recorded, specs

# The key of an output's record that holds an `Exported`, and the version of what is under it.
RECORD_KEY, FORMAT_VERSION = "scan", 1
STAGES = ("attenuation", "transmission")
# The stored axes, for each order.
ORDERS = {"views": ("views", "rows", "columns"), "rows": ("rows", "views", "columns")}
# The options that only tune a correction.
PARAMETERS = {
    "rings": ("ring_size", "ring_snr"),
    "phase": ("delta_beta", "energy", "propagation_distance"),
}
_TUNING = {name for names in PARAMETERS.values() for name in names}


@dataclass(frozen=True)
class Exported:
    """All values are JSON's. Options are as they would be typed."""

    stage: str
    order: str
    # Degrees for each view, or None if `geometry` has vectors.
    angles: list[float] | None
    # Options that give the volume that the original gives, in this scan's own pixels and views.
    geometry: dict[str, Any]
    # The original's pixels across one of these.
    binning: int
    # The options whose work is in the values, and the names of the steps that were run.
    applied: dict[str, Any]
    steps: list[str]
    # The original's values of the options that mean something else here, since pixels were binned
    # or some views, rows or columns left out.
    renumbered: dict[str, Any]

    @classmethod
    def from_record(cls, stored: Any, name: str) -> "Exported":
        fields = dict(stored) if isinstance(stored, dict) else {}
        version = fields.pop("format_version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{name} is an export of version {version}; it needs a newer gdsbatch")
        is_whole = version == FORMAT_VERSION and fields.keys() >= cls.__annotations__.keys()
        if not is_whole or fields["stage"] not in STAGES or fields["order"] not in tuple(ORDERS):
            raise InputError(f"{name} is an exported scan whose record is damaged; export it again")
        return cls(**{key: fields[key] for key in cls.__annotations__})

    def as_record(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}

    @property
    def settled(self) -> set[str]:
        """The options that must not be taken over from the settings of the original scan."""
        return {*self.applied, *self.renumbered}

    def remaining(self, given: Mapping[str, Any], messages: Messages) -> dict[str, Any]:
        """The parsed options without those that are already applied, so that none acts twice."""
        self._check_form(given)
        for warning in self._doubts(given):
            messages.warn(warning)
        remaining = dict(given)
        for name in self._repeated(given):
            done = f"`{name}={self.applied[name]!r}`".replace("'", '"')
            if recorded(remaining.pop(name)) != self.applied[name] and not _is_auto(given[name]):
                raise InputError(
                    f"this scan was exported with {done}, which cannot be undone or done twice; "
                    f"leave out `{name}=`, or begin from the original scan"
                )
            if name not in _TUNING:
                messages.note(f"{done} was applied when the scan was exported, and is not repeated")
        # Either of these replaces the selection that the scan was exported for.
        if given.keys() & {"slices", "rows"}:
            return {"slices": None, "rows": None} | remaining
        return remaining

    def _repeated(self, given: Mapping[str, Any]) -> list[str]:
        """A correction that is switched off asks for nothing. New angles have had nothing done."""
        fresh = specs((ANGLES,)) if given.get("angles") is not None else ()
        return [
            name
            for name, value in given.items()
            if name in self.applied
            and name not in fresh
            and (name in _TUNING or recorded(value) != getattr(Options, name) or _is_auto(value))
        ]

    def _check_form(self, given: Mapping[str, Any]) -> None:
        for name, own in (("values", self.stage), ("axes", ORDERS[self.order])):
            if given.get(name) not in (None, own):
                raise InputError(
                    f"this exported scan holds {self.stage} by {self.order}; leave out `{name}=`"
                )
        is_in_pixels = "pixel_size" not in self.geometry and (
            self.geometry.keys() & {"heights", "vectors"}
        )
        has_path = given.keys() & {"heights", "pitch", "vectors"}
        if is_in_pixels and given.get("pixel_size") and not has_path:
            raise InputError(
                "this scan's path was exported in pixels, and `pixel_size=` would make those "
                "millimetres; give it when exporting"
            )

    def _doubts(self, given: Mapping[str, Any]) -> Iterator[str]:
        """Of values that seem to be meant for the original scan."""
        for name, original in self.renumbered.items():
            if (value := recorded(given.get(name))) is None:
                continue
            own = self.geometry.get(name)
            is_original = value == original
            if isinstance(own, float) and isinstance(value, float):
                is_original = 4 * abs(value - original) < abs(value - own)
            if is_original:
                outcome = "it is applied again" if own is None else f"that has become {own:g}"
                yield (
                    f"`{name}=` seems to be meant for the scan that this was exported from, where "
                    f"it was {original}. Here it counts the exported views and pixels, so "
                    f"{outcome}; leave it out unless you mean that"
                )


def _is_auto(value: Any) -> bool:
    return recorded(value) == "auto"
