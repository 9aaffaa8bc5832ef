"""A few steps towards the minimum of |u - noisy|^2 / 2 + strength TV(u), a slab at a time.

The steps improve a `flow`, a vector of at most unit length for each voxel (Chambolle 2004):

    u    = noisy + strength div(flow)
    flow = (flow + rate grad(u)), shortened to unit length

A step needs the slices on either side as the step before left them. So each step trails that one
by a slice, and the result is the same however the volume is cut.
"""

import numpy as np

from gdsbatch.toolkit import Array, Device, Kernel, blocks_for, in_threads, lazy_module

_IMAGE = Kernel(__file__, "denoising.cu", "image_of_flow")
_STEER = Kernel(__file__, "denoising.cu", "steer_flow")
_cpu = lazy_module("recon.algorithms.solvers.denoising_cpu")

# The flow is carried over from the last iteration, so few steps are needed.
STEPS = 4
# They would diverge at 2.
_RELAXATION = 1.8
_THREADS = 256


class Denoiser:
    """`add` the slabs of a volume of this shape in order, each of at most `thickness` slices."""

    def __init__(
        self,
        device: Device,
        shape: tuple[int, ...],
        thickness: int,
        strength: float,
        is_nonnegative: bool,
    ) -> None:
        self._device, self._total, self._strength = device, shape[0], strength
        self._floor = 0.0 if is_nonnegative else -np.inf
        self._rate = _RELAXATION / (strength * (12 if shape[0] > 1 else 8)) if strength else 0.0
        xp, plane, held = device.xp, shape[1:], min(thickness + STEPS + 1, shape[0])
        self._noisy = xp.empty((held, *plane), np.float32)
        self._flow = xp.empty((held, 3, *plane), np.float32)
        self._image = xp.empty((held, *plane), np.float32)
        # The slices that are held, and how many each step, and then the result, has finished.
        self._first = self._stop = 0
        self._finished = [0] * (STEPS + 1)
        # Each step's u in the slice that it will begin with, since its flow below is gone by then.
        self._edges = xp.empty((STEPS * (thickness < shape[0]), *plane), np.float32)

    @staticmethod
    def slices_held(thickness: int) -> int:
        """With the caller's slabs, and its temporaries for the last and thickest result."""
        return 5 * (thickness + STEPS + 1) + STEPS + 3 * (thickness + STEPS) + 2 * thickness

    def add(self, noisy: Array, flow: Array) -> tuple[slice, Array, Array]:
        """Returns the slices that are now finished, with their u and flow, until the next call."""
        self._drop_finished()
        new = self._held(self._stop, self._stop + len(noisy))
        self._noisy[new], self._flow[new] = noisy, flow
        ready = self._stop = self._stop + len(noisy)
        for step in range(STEPS):
            ready = self._take_step(step, ready)
        done, self._finished[-1] = slice(self._finished[-1], ready), ready
        self._find_image(own := self._held(done.start, done.stop))
        return done, self._image[own], self._flow[own]

    def _held(self, start: int, stop: int) -> slice:
        return slice(start - self._first, stop - self._first)

    def _drop_finished(self) -> None:
        """The last finished slice stays, since its flow leads into the next."""
        first = max(self._finished[-1] - 1, 0)
        for place, old in enumerate(range(first - self._first, self._stop - self._first)):
            self._noisy[place], self._flow[place] = self._noisy[old], self._flow[old]
        self._first = first

    def _take_step(self, step: int, ready: int) -> int:
        """The step before has finished `ready` slices. Returns how many this one then has."""
        start, stop = self._finished[step], ready if ready == self._total else ready - 1
        if stop <= start:
            return start
        self._find_image(self._held(start, ready))
        if start:
            self._image[start - self._first] = self._edges[step]
        if stop < ready:
            self._edges[step] = self._image[stop - self._first]
        self._run(_STEER, self._held(start, stop), last=self._total - 1 - self._first,
                  rate=self._rate)  # fmt: skip
        self._finished[step] = stop
        return stop

    def _find_image(self, own: slice) -> None:
        self._run(_IMAGE, own, noisy=self._noisy, strength=self._strength,
                  lowest=self._floor)  # fmt: skip

    def _run(self, kernel: Kernel, own: slice, **others: Array) -> None:
        """`others` are in the order that the CPU's function takes them."""
        count, (_, height, breadth) = own.stop - own.start, self._image.shape
        if count and self._device.is_gpu:
            kernel.launch(
                (blocks_for(height * breadth, _THREADS), count), (_THREADS,), image=self._image,
                flow=self._flow, first=own.start, height=height, breadth=breadth, **others,
            )  # fmt: skip
        elif count:
            arguments = self._image, self._flow, own.start, *others.values()
            in_threads(getattr(_cpu, kernel.name), count * height, *arguments)
