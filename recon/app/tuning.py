"""Sliders that tune a slice in a notebook."""

from collections.abc import Mapping, Sequence
from html import escape
from importlib import import_module
from typing import Any

from gdsbatch import Error, InputError
from recon.app import pictures
from recon.app.api import ScanOrPath, freeing_if_interrupted
from recon.app.previews import GROUPS, Previewer, image_of, sweep_values, with_swept
from recon.prepare.steps import Step
from recon.settings.config import as_toml
from recon.settings.messages import Messages
from recon.settings.options import IMAGE_GROUPS, overridden, parse_options, specs, takes_options

_CENTER_REACH, _CENTER_STEP = 20, 0.25


class Tuner:
    """Shown in a notebook, it has a control for each option in `controls`, and the slice.

    `options` and `toml` give the settings as they stand, for `reconstruct` or `--config`.
    """

    def __init__(
        self, previewer: Previewer, options: dict[str, Any], sliders: Mapping[str, Any]
    ) -> None:
        try:
            widgets = import_module("ipywidgets")
        except ImportError as error:
            raise InputError(
                'tune needs ipywidgets. In a clone, run: pip install ".[notebook]"'
            ) from error
        self._previewer, self._given = previewer, options
        job = previewer.job
        with job.device.computing():
            center = previewer.center
        layout = {"layout": {"width": "650px"}, "style": {"description_width": "140px"}}
        reach = {"min": center - _CENTER_REACH, "max": center + _CENTER_REACH}
        self.controls: dict[str, Any] = {
            "center": widgets.FloatSlider(center, step=_CENTER_STEP, **reach, **layout)
        }
        for name in ("filter", "rings"):
            choices = specs(IMAGE_GROUPS)[name].metavar.split("|")
            self.controls[name] = widgets.Dropdown(
                options=choices, value=getattr(job.options, name), **layout
            )
        for name, values in map(sweep_values, sliders.items()):
            now = getattr(job.options, name)
            values = values if now in values else sorted([*values, now])
            self.controls[name] = widgets.SelectionSlider(options=values, value=now, **layout)
        self.slice = widgets.IntSlider(
            job.slices[len(job.slices) // 2],
            job.slices[0],
            job.slices[-1],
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
        base = self._previewer.job
        base.messages.warnings.clear()
        place = (base.slices.index(self.slice.value) + 0.5) / len(base.slices)
        # Not `computing`, whose end would give back the memory that the next step needs.
        with base.device.current():
            job = self._previewer.slice_job(place, self._changes())
            self.image = image_of(job)
            self._middle = self._middle or pictures.busiest_place(self.image)
            tile = pictures.tile_of(self.image, f"slice {job.slices.start}", self._middle)
        self.picture.value = pictures.contact_sheet([tile], f"center {job.center}", job.units)
        self._remarks.value = "<br>".join(map(escape, base.messages.warnings))

    def _show(self, _: object) -> None:
        try:
            self._draw()
        except Error as error:
            self._remarks.value = f"<b>{escape(str(error))}</b>"

    def _repr_mimebundle_(self, **settings: Any) -> Any:
        return self._box._repr_mimebundle_(**settings)


@freeing_if_interrupted
@takes_options(*GROUPS)
def tune(
    scan: ScanOrPath,
    *,
    sliders: Mapping[str, Any] | None = None,
    steps: Sequence[Step] = (),
    **options: Any,
) -> Tuner:
    """A widget that shows one slice while its centre, filter and ring removal are changed.

    `sliders` adds others, as in `{"delta_beta": "50:500:10"}` or `{"ring_size": [11, 21, 41]}`.
    """
    parsed, sliders = parse_options(options, GROUPS), sliders or {}
    for slider in sliders.items():
        parsed = with_swept(parsed, slider)
    parsed.setdefault("rings", "none")
    return Tuner(Previewer(scan, parsed, Messages.unheard(), steps), parsed, sliders)
