"""`beam_hardening="auto"`: the coefficient is found from a slice, whichever are selected."""

from dataclasses import replace
from typing import Any

import numpy as np

from gdsbatch import to_numpy
from recon.pipeline.context import Context
from recon.pipeline.job import plain_job
from recon.pipeline.request import JobRequest
from recon.pipeline.streaming import to_device_array
from recon.prepare.hardening import level_cupping
from recon.settings.messages import Messages

_PLAIN: dict[str, Any] = dict.fromkeys(("slices", "rows", "region", "size", "output_range"))
_PLAIN |= {"algorithm": "auto", "filter": "hann", "dtype": "float32", "circle_mask": True}
# A cone beam's slices are truest near its middle, so the others are tried only for more material.
_PLACES, _MORE = (0.5, 0.3, 0.7), 2


def found_hardening(request: JobRequest, center: float, context: Context) -> tuple[float, float]:
    quiet = Context(context.loader, Messages(show=None), context.clock)

    def slice_with(coefficients: tuple[float, ...], place: float) -> np.ndarray:
        options = replace(request.options, beam_hardening=coefficients, **_PLAIN)
        whole = JobRequest.of(replace(request.selection, options=options), request.steps)
        job, number = plain_job(whole, center, quiet.messages), int(place * whole.all_slices)
        image = to_numpy(to_device_array(job.for_slices(range(number, number + 1)), quiet)[0])
        context.device.trim()
        return image

    images = {place: slice_with((1,), place) for place in _PLACES[: min(request.all_slices, 3)]}
    place = max(images, key=lambda at: images[at].sum() * (_MORE if at == _PLACES[0] else 1))
    found = level_cupping(images[place], slice_with((0, 1), place))
    if found.coefficient is None:
        context.messages.warn(
            '`beam_hardening="auto"` corrects nothing here, since it needs a thick sample of one '
            "material; compare coefficients with a preview"
        )
    elif found.coefficient:
        context.messages.note(
            f'found `beam_hardening="1,{found.coefficient:g}"`, which takes the cupping from '
            f"{found.before:.1%} to {found.after:.1%}"
        )
    else:
        context.messages.note("the sample shows no cupping, so no beam hardening is corrected")
    return 1.0, found.coefficient or 0.0
