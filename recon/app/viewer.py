"""Looking at a volume: a picture of three planes, and the same with sliders in a notebook."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from gdsbatch import InputError
from gdsbatch.toolkit import choose_device, lazy_module
from recon.app.entry_points import entry_point
from recon.app.volume_pictures import automatic_window, value_range, volume_sheet
from recon.settings.config import parse_options
from recon.settings.parsing import within
from recon.volumes.sections import AXES, Plane, Sections
from recon.volumes.volume import StoredVolume, VolumeOrPath

widgets = lazy_module("ipywidgets")

LOOKING_OPTIONS = (
    "dataset",
    "slices",
    "region",
    "output_range",
    "device",
    "engine",
    "memory_limit",
)


class Look:
    """An open volume, and the grey window for it. `options` are parsed `LOOKING_OPTIONS`."""

    def __init__(self, volume: VolumeOrPath, options: Mapping[str, Any]) -> None:
        self.stored = stored = StoredVolume.at(volume, options.get("dataset"))
        *self.times, slices, height, width = stored.shape
        ys, xs = options.get("region", (None, None))
        self.box = (
            within(options.get("slices"), slices, "`slices=`", "slices"),
            within(ys, height, "`region=`", "rows"),
            within(xs, width, "`region=`", "columns"),
        )
        # The pictures are made on the host, so a GPU would only add its start-up time.
        device = choose_device(
            name if (name := options.get("device")) not in (None, "auto") else "cpu"
        )
        limit = device.memory_limit(options.get("memory_limit"))
        self.array = stored.open(device, options.get("engine", "auto"), limit)
        self._sections = Sections(stored, self.array, self.box)
        self.middle_time = tuple(count // 2 for count in self.times)
        self.sample = self._sections.sample(self.middle_time)
        self.window = options.get("output_range") or automatic_window(self.sample)
        self._planes: dict[int, tuple[Any, Plane]] = {}

    def planes(self, time: tuple[int, ...], place: Sequence[int]) -> list[Plane]:
        """Only those that have moved are read again."""
        for axis, index in enumerate(place):
            if self._planes.get(axis, (None,))[0] != (time, index):
                self._planes[axis] = (time, index), self._sections.plane(time, axis, index)
        return [plane for _, plane in self._planes.values()]

    def sheet(
        self, time: tuple[int, ...], place: Sequence[int], window: tuple[float, float]
    ) -> bytes:
        fractions = [
            (box.index(at) + 0.5) / len(box) for box, at in zip(self.box, place, strict=True)
        ]
        title = ", ".join([self.stored.path.name, *(f"time point {each}" for each in time)])
        units = self.stored.record.get("units")
        return volume_sheet(self.planes(time, place), fractions, self.sample, window, title, units)

    @property
    def middle(self) -> list[int]:
        return [each[len(each) // 2] for each in self.box]


class Viewer:
    """Shown in a notebook, it has a slider in `controls` for each axis, and for the grey window."""

    def __init__(self, look: Look) -> None:
        self._look, looks = look, {"continuous_update": False, "layout": {"width": "650px"}}
        axes = [
            *(("time", range(count)) for count in look.times),
            *zip(AXES, look.box, strict=True),
        ]
        self.controls: dict[str, Any] = {
            name: widgets.IntSlider(box[len(box) // 2], box[0], box[-1], description=name, **looks)
            for name, box in axes
        }
        low, high = sorted([*value_range(look.sample), *look.window])[::3]
        self.controls["window"] = widgets.FloatRangeSlider(
            value=look.window, min=low, max=high, step=(high - low) / 500, description="window",
            readout_format=".3g", **looks,
        )  # fmt: skip
        self.picture = widgets.Image(format="png", layout={"align_self": "flex-start"})
        self._box = widgets.VBox([*self.controls.values(), self.picture])
        self._draw()
        for control in self.controls.values():
            control.observe(self._draw, "value")

    def _draw(self, _: object = None) -> None:
        *time, z, y, x, window = (control.value for control in self.controls.values())
        self.picture.value = self._look.sheet(tuple(time), (z, y, x), window)

    def __repr__(self) -> str:
        return f"<Viewer of {self._look.stored.path}>"

    def _repr_mimebundle_(self, **settings: Any) -> dict[str, Any]:
        """A viewer that cannot show widgets falls back on the picture."""
        still = {"image/png": bytes(self.picture.value), "text/plain": repr(self)}
        return self._box._repr_mimebundle_(**settings) | still


@entry_point
def view(
    volume: VolumeOrPath,
    *,
    dataset: str | None = None,
    output_range: Sequence[float] | str | None = None,
    memory_limit: int | str | None = None,
) -> Viewer:
    """A widget that shows three planes of a volume on disk, and reads others as you move them.

    Parameters
    ----------
    volume
        A `Volume`, or the path of one. A series gets a slider for its time too.
    dataset
        The array, in an HDF5 file or Zarr store that has several.
    output_range
        The values that are black and white at first.
    memory_limit
        The most memory for reading.

    Returns
    -------
    Viewer
        Show it in a notebook. Its `controls` are the sliders, by name.

    Examples
    --------
    >>> recon.view("volume.zarr")
    """
    if not find_spec("ipywidgets"):
        raise InputError('view needs ipywidgets. In a clone, run: pip install ".[notebook]"')
    given = {"dataset": dataset, "output_range": output_range, "memory_limit": memory_limit}
    return Viewer(Look(volume, parse_options(given, LOOKING_OPTIONS)))
