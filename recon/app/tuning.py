"""Sliders that tune a slice in a notebook."""

from collections.abc import Mapping, Sequence
from html import escape
from importlib.util import find_spec
from typing import Any, Unpack

from gdsbatch import Error, InputError
from gdsbatch.toolkit import lazy_module
from recon.app import pictures
from recon.app.entry_points import ScanOrPath, entry_point
from recon.app.previews import Previewer, sweep_values, with_swept
from recon.prepare.steps import Step
from recon.settings.config import as_toml, parse_options
from recon.settings.keywords import ImageKeywords
from recon.settings.messages import Messages
from recon.settings.options import IMAGE_GROUPS, IMAGE_OPTIONS, overridden, specs
from recon.settings.signatures import takes_options

widgets = lazy_module("ipywidgets")

_CENTER_REACH, _CENTER_STEP = 20, 0.25


class Tuner:
    """Shown in a notebook, it has a control for each option in `controls`, and the slice.

    `options` and `toml` give the settings as they stand, for `reconstruct` or `--config`.
    """

    def __init__(
        self, previewer: Previewer, options: dict[str, Any], sliders: Mapping[str, Any]
    ) -> None:
        if not find_spec("ipywidgets"):
            raise InputError('tune needs ipywidgets. In a clone, run: pip install ".[notebook]"')
        self._previewer, self._given = previewer, options
        request = previewer.request
        with previewer.context.device.computing():
            center = previewer.center
        layout = {"layout": {"width": "650px"}, "style": {"description_width": "140px"}}
        reach = {"min": center - _CENTER_REACH, "max": center + _CENTER_REACH}
        self.controls: dict[str, Any] = {
            "center": widgets.FloatSlider(center, step=_CENTER_STEP, **reach, **layout)
        }
        for name in ("filter", "rings"):
            choices = specs(IMAGE_GROUPS)[name].choices
            self.controls[name] = widgets.Dropdown(
                options=choices, value=getattr(request.options, name), **layout
            )
        for name, values in map(sweep_values, sliders.items()):
            now = getattr(request.options, name)
            values = values if now in values else sorted([*values, now])
            self.controls[name] = widgets.SelectionSlider(options=values, value=now, **layout)
        self.slice = widgets.IntSlider(
            request.slices[len(request.slices) // 2],
            request.slices[0],
            request.slices[-1],
            continuous_update=False,
            **layout,
        )
        self.picture, self._remarks = widgets.Image(format="png"), widgets.HTML()
        self._middle: tuple[float, float] | None = None
        for name, control in {"slice": self.slice, **self.controls}.items():
            control.description = name
            control.observe(self._show, "value")
        self._box = widgets.VBox([self.slice, *self.controls.values(), self.picture, self._remarks])
        self._draw()

    def _changes(self) -> dict[str, Any]:
        changes = {name: control.value for name, control in self.controls.items()}
        return changes | {"center": round(changes["center"], 6)}

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for the full run, with those that `tune` was given."""
        return overridden(self._given, self._changes())

    @property
    def toml(self) -> str:
        """The same as a file for `--config`."""
        return as_toml(self.options)

    def _draw(self) -> None:
        request, context = self._previewer.request, self._previewer.context
        context.messages.warnings.clear()
        place = (request.slices.index(self.slice.value) + 0.5) / len(request.slices)
        # `computing` would free the GPU's memory pool at its end, and the next redraw needs it.
        with context.device.current():
            job = self._previewer.slice_job(place, self._changes())
            self.image = self._previewer.image_of(job)
            self._middle = self._middle or pictures.busiest_place(self.image)
            tile = pictures.tile_of(self.image, f"slice {job.slices.start}", self._middle)
        self.picture.value = pictures.contact_sheet([tile], f"center {job.center}", request.units)
        self._remarks.value = "<br>".join(map(escape, context.messages.warnings))

    def _show(self, _: object) -> None:
        try:
            self._draw()
        except Error as error:
            self._remarks.value = f"<b>{escape(str(error))}</b>"

    def _repr_mimebundle_(self, **settings: Any) -> Any:
        return self._box._repr_mimebundle_(**settings)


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
    parsed, sliders = parse_options(options, IMAGE_OPTIONS), sliders or {}
    for slider in sliders.items():
        parsed = with_swept(parsed, slider)
    parsed.setdefault("rings", "none")
    return Tuner(Previewer(scan, parsed, Messages(show=None), steps), parsed, sliders)
