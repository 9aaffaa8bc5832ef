"""Sliders that tune a slice in a notebook."""

import math
import threading
import traceback
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from numbers import Real
from typing import Any, Unpack

from gdsbatch import Error, InputError
from gdsbatch.toolkit import Array, html_messages, lazy_module
from recon.app import pictures
from recon.app.entry_points import ScanOrPath, entry_point, parse_keywords
from recon.app.previewer import Previewer
from recon.app.sweeps import Sweep
from recon.prepare.steps import Step
from recon.settings.config import as_toml
from recon.settings.keywords import ImageKeywords
from recon.settings.messages import Messages
from recon.settings.options import IMAGE_GROUPS, IMAGE_OPTIONS, overridden, specs
from recon.settings.signatures import takes_options

widgets = lazy_module("ipywidgets")

_CENTER_REACH, _CENTER_STEP = 20, 0.25
_SHEET = pictures.SheetLayout.for_images(1)
_BUSY = "<progress></progress> Reconstructing\N{HORIZONTAL ELLIPSIS}"


def _looks(name: str, width: int = 650) -> dict[str, Any]:
    layout, style = {"width": f"{width}px"}, {"description_width": "140px"}
    return {"description": name, "layout": layout, "style": style}


class Tuner:
    """Shown in a notebook, it has a control for each option in `controls`, and the slice.

    `options` and `toml` give the settings as they stand, for `reconstruct` or a settings file.
    """

    def __init__(self, previewer: Previewer, sliders: Sequence[Sweep]) -> None:
        self._previewer, messages = previewer, previewer.context.messages
        with previewer.context.device.computing():
            center = previewer.center
        # What opening the scan and finding its centre said holds for every picture.
        self._standing = [*messages.warnings], [*messages.notes]
        self.warnings: list[str] = []
        self._make_controls(center, sliders)
        # The status has a fixed height, so that the picture does not jump.
        self._status = widgets.HTML(layout={"height": "28px"})
        self._remarks = widgets.HTML(layout={"max_width": "650px"})
        self.picture = widgets.Image(format="png", layout={"align_self": "flex-start"})
        shown = [self.slice, *self.controls.values(), self._status, self._remarks, self.picture]
        self._inputs = [self.slice, *self.controls.values()]
        if isinstance(self.controls["center"], widgets.FloatText):
            self._inputs.append(slider := _slider_beside(self.controls["center"]))
            shown[1] = widgets.HBox([self.controls["center"], slider])
        self._box = widgets.VBox(shown)

        self._lock = threading.RLock()
        self._middles: dict[int, tuple[float, float]] = {}
        self._is_stale = False
        self._draw()
        for control in (self.slice, *self.controls.values()):
            control.observe(self._changed, "value")

    def _make_controls(self, center: float, sliders: Sequence[Sweep]) -> None:
        """Sliders report only where they are released, never a value that they pass."""
        options, slices = self._previewer.request.options, self._previewer.request.slices
        middle = slices[len(slices) // 2]
        self.slice = widgets.IntSlider(
            middle, slices[0], slices[-1], continuous_update=False, **_looks("slice")
        )
        self.controls: dict[str, Any] = {
            "center": widgets.FloatText(center, step=_CENTER_STEP, **_looks("center", 250))
        }
        for name in ("filter", "rings"):
            choices = specs(IMAGE_GROUPS)[name].choices
            self.controls[name] = widgets.Dropdown(
                options=choices, value=getattr(options, name), **_looks(name)
            )
        for name, values in sliders:
            now = getattr(options, name)
            if now not in values:
                values = [*values, now]
                values = sorted(values) if all(isinstance(v, Real) for v in values) else values
            self.controls[name] = widgets.SelectionSlider(
                options=list(zip(Sweep(name, values).texts(), values, strict=True)),
                index=values.index(now),
                continuous_update=False,
                **_looks(name),
            )

    def _changes(self) -> dict[str, Any]:
        changes = {name: control.value for name, control in self.controls.items()}
        # A browser's slider adds up its steps, and the sum is a little off.
        return changes | {"center": changes["center"] and round(changes["center"], 6)}

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for the full run, with all that `tune` and the scan were given."""
        options, steps = self._previewer.options, self._previewer.request.steps
        return overridden(options, self._changes()) | ({"steps": list(steps)} if steps else {})

    @property
    def toml(self) -> str:
        """The same as a settings file. It cannot hold steps or frames, so it asks for them."""
        return as_toml(self.options)

    @property
    def image(self) -> Array:
        """The slice that the picture shows, on the device. It waits for a redraw to end."""
        self._redraw()
        return self._image

    def _changed(self, _: object) -> None:
        self._is_stale = True
        # A browser holds back the next change until the kernel has handled this one. A cell run in
        # that time would read an old value, so its changes are drawn in the background.
        if any(control._property_lock for control in self._inputs):
            threading.Thread(target=self._redraw_aside, name="recon-tuner", daemon=True).start()
        else:
            self._redraw()

    def _redraw(self) -> None:
        """Draw the latest settings. Any that were passed during the last drawing are skipped."""
        with self._lock:
            while self._is_stale:
                self._is_stale = False
                self._status.value = _BUSY
                try:
                    self._draw()
                except Error as error:
                    self._show_failure(str(error))
                except BaseException as error:
                    self._show_failure("".join(traceback.format_exception_only(error)))
                    raise
                finally:
                    self._status.value = ""

    def _redraw_aside(self) -> None:
        try:
            self._redraw()
        except Exception:
            # No cell is running that could show it.
            self._remarks.value += html_messages("Note", [traceback.format_exc()])

    def _show_failure(self, message: str) -> None:
        self._remarks.value = html_messages("Error", [message])
        # The old picture is not of these settings.
        self.picture.layout.visibility = "hidden"

    def _draw(self) -> None:
        request, context = self._previewer.request, self._previewer.context
        messages, number = context.messages, self.slice.value
        messages.warnings[:], messages.notes[:] = self._standing
        place = (request.slices.index(number) + 0.5) / len(request.slices)
        # `computing` would free the GPU's memory pool at its end, and the next redraw needs it.
        with context.device.current():
            trial = self._previewer.trial(place, self._changes())
            self._image = image = self._previewer.image_of(trial)
            # A slice's detail stays where it is, so that settings can be compared.
            if number not in self._middles:
                self._middles[number] = pictures.busiest_place(image)
            label = f"slice {trial.job.slices.start}"
            tile = pictures.tile_of(image, label, self._middles[number], _SHEET)
        title = f"center {trial.job.center}"
        self.picture.value = pictures.contact_sheet([tile], _SHEET, title, request.units)
        self.picture.layout.visibility = None
        self.warnings = [*messages.warnings]
        notes = html_messages("Note", dict.fromkeys(messages.notes))
        self._remarks.value = html_messages("Warning", self.warnings) + notes

    def __repr__(self) -> str:
        settings = ", ".join(f"{name} {value}" for name, value in self._changes().items())
        lines = [f"<Tuner at slice {self.slice.value}, {settings}>"]
        return "\n".join(lines + [f"warning: {each}" for each in self.warnings])

    def _repr_mimebundle_(self, **settings: Any) -> dict[str, Any]:
        """A viewer that cannot show widgets falls back on the picture."""
        still = {"image/png": bytes(self.picture.value), "text/plain": repr(self)}
        return self._box._repr_mimebundle_(**settings) | still


def _slider_beside(box: Any) -> Any:
    """A fine slider for a box that takes any number. It moves its range to follow the box."""
    low, high = box.value - _CENTER_REACH, box.value + _CENTER_REACH
    looks = {"readout": False, "continuous_update": False, "layout": {"width": "396px"}}
    slider = widgets.FloatSlider(box.value, min=low, max=high, step=_CENTER_STEP, **looks)

    def follow(_: object) -> None:
        if not math.isfinite(value := box.value):
            return
        with slider.hold_trait_notifications():
            if not slider.min < value < slider.max:
                slider.min, slider.max = value - _CENTER_REACH, value + _CENTER_REACH
            slider.value = value

    box.observe(follow, "value")
    slider.observe(lambda _: setattr(box, "value", slider.value), "value")
    return slider


@entry_point
@takes_options()
def tune(
    scan: ScanOrPath,
    *,
    sliders: Mapping[str, Any] | None = None,
    steps: Sequence[Step] = (),
    **options: Unpack[ImageKeywords],
) -> Tuner:
    """A widget that shows one slice while you change its centre, filter and ring removal.

    Parameters
    ----------
    scan
        A `Scan`, or the path of one.
    sliders
        More options to vary, as in `{"delta_beta": "50:500:10"}` or `{"ring_size": [11, 21, 41]}`.
    steps
        Your own corrections.

    Returns
    -------
    Tuner
        Show it in a notebook. Its `options` and `toml` are the settings as they stand.

    Examples
    --------
    >>> tuner = recon.tune("scan.h5")
    >>> tuner
    >>> recon.reconstruct("scan.h5", "volume.h5", **tuner.options)
    """
    if not find_spec("ipywidgets"):
        raise InputError('tune needs ipywidgets. In a clone, run: pip install ".[notebook]"')
    if not isinstance(sliders, Mapping | None):
        raise InputError(f'`sliders=` must be like {{"pad": [0.5, 1]}}, not {sliders!r}')
    parsed = parse_keywords(options, IMAGE_OPTIONS, scan, steps)
    sweeps = [Sweep.of(each, "sliders") for each in (sliders or {}).items()]
    for sweep in sweeps:
        if any(text.startswith("array ") for text in sweep.texts()):
            raise InputError(f"a slider cannot hold arrays; compare `{sweep.name}=` with preview")
        parsed = sweep.added_to(parsed)
    parsed.setdefault("rings", "none")
    return Tuner(Previewer(scan, parsed, Messages(show=None), steps), sweeps)
