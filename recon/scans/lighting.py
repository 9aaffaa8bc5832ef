"""How much light each frame got, from its stated exposure time and the strength of the beam."""

from collections.abc import Sequence

import numpy as np

from recon.scans.stacks import Stack

# The keys of `Stack.lighting`: seconds, milliamperes, and a monitor's reading in any unit.
TIME, CURRENT, MONITOR = "exposure time", "beam current", "monitor"


def on_one_scale(views: Stack, flats: Sequence[Stack]) -> tuple[Stack, tuple[Stack, ...]]:
    """The same stacks, each with the same factors of `Stack.exposure`: those that the views state.

    Flats that do not state a factor are taken to be like a typical view.
    """
    stacks = [views]
    for flat in flats:
        stored = int(flat.frames.max(initial=0)) + 1
        lighting = {
            name: flat.lighting.get(name, np.full(stored, np.median(values[views.frames])))
            for name, values in views.lighting.items()
        }
        stacks.append(flat.changed(lighting=lighting))
    if {TIME, MONITOR} <= views.lighting.keys() and _monitor_integrates(stacks):
        stacks = [stack.changed(lighting={MONITOR: stack.lighting[MONITOR]}) for stack in stacks]
    return stacks[0], tuple(stacks[1:])


def _monitor_integrates(stacks: Sequence[Stack]) -> bool:
    """Whether the monitor sums over the exposure, as NXtomo asks, and does not read a rate."""
    time, monitor = (
        np.log(np.concatenate([stack.lighting[name][stack.frames] for stack in stacks]))
        for name in (TIME, MONITOR)
    )
    return bool(np.std(monitor - time) < np.std(monitor))
