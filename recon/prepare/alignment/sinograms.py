"""The condition that each row meets. It fixes the shifts, the centre and the roll.

A row, taken over all views, is the sinogram of some slice. The misfit is what is left of it after
the best slice has been reconstructed and projected again. On a coarse detector that slice can be
eliminated exactly, so one step corrects slow drift as well as jitter. To alternate between
reconstruction and registration would take hundreds of steps.
"""

import math
from typing import NamedTuple

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import device_of
from recon.prepare.alignment.equations import PARTS, ROLL, Equations, positive
from recon.prepare.alignment.harmonics import Detector, Harmonics, Sample
from recon.prepare.alignment.views import Pose, Straight, smoothing

# The coarse detector's pixels are Gaussians that are this many of their steps wide.
_WIDTH = 0.7
# Any blend of rows is a sinogram too. The strongest few blends hold most of the detail.
_BLENDS = 16
# A smaller tilt may be only an error of the fit so far. To allow for it would hide the roll.
_SLIGHT_TILT = math.radians(1.2)
# The radii that are tried for a sample that is wider than the view, in radii of the view.
_EXTENTS = (1.1, 1.3, 1.55, 1.85, 2.2, 2.7, 3.3)
USUAL_EXTENT = 1.85


class _Blends(NamedTuple):
    """Sinograms on the coarse detector, and how they change with the unknowns."""

    values: np.ndarray
    by_rise: np.ndarray
    # The mean that levelling took from each view of `by_rise`.
    rise_levels: np.ndarray
    # The rows times their height. A roll shifts each row in proportion to that.
    levered: np.ndarray


class SinogramFit:
    """The condition on a coarse detector of `size` pixels.

    `extent` is the sample's radius in radii of the view, if it is wider than the view.
    """

    def __init__(self, straight: Straight, pose: Pose, size: int, extent: float) -> None:
        (left, right), (top, bottom), views = straight.across, straight.along, straight.views
        blur_down, blur_across = straight.blur
        # Pixels keep clear of an edge that the sample crosses, and go on beyond one of air.
        margins = np.where(straight.is_cut, 2.5, -2)
        width = max(
            _WIDTH * (right - left) / (size - 1 + _WIDTH * margins.sum()), 1.3 * blur_across
        )
        margins = np.minimum(margins * width, (right - left) / 3)
        places = np.linspace(left + margins[0], right - margins[1], size)
        self._detector = Detector(places, width, pose.source)
        room = min(3 * blur_down, (bottom - top) / 3)
        kept = np.flatnonzero((views.rows >= top + room) & (views.rows <= bottom - room))
        kept = kept if len(kept) else np.array([len(views.rows) // 2])
        self._rows = slice(kept[0], kept[-1] + 1)

        reach, is_whole = max(abs(left), abs(right), 2 * width), not any(straight.is_cut)
        slope = abs(math.sin(pose.tilt)) * (abs(pose.tilt) > _SLIGHT_TILT)
        slope += max(abs(top), abs(bottom)) / pose.source / 2
        wander = slope * reach / (4 * blur_down) * (len(views.rows) > 1)
        sample = Sample(reach * (1 if is_whole else extent), is_whole, wander)
        self._model = Harmonics(self._detector, sample, views.angles)
        self._order = np.argsort(views.angles % (2 * np.pi))
        self._curvatures: tuple[np.ndarray, np.ndarray] | None = None

    def _blends(self, straight: Straight) -> _Blends:
        views, detector = straight.views, self._detector
        device, u, v = device_of(views.values), views.columns, views.rows
        xp, nudge = device.xp, 0.05 * detector.width
        blur = math.sqrt(detector.width**2 - straight.blur[1] ** 2)
        here, ahead, behind = (
            smoothing(u, detector.places + n * nudge, blur).T for n in (0, 1, -1)
        )
        matrices = here, (ahead - behind) / (2 * nudge)
        matrix = np.concatenate(matrices, axis=1)
        values, slopes = xp.split(views.values @ device.put(matrix.astype(np.float32)), 2, axis=2)
        by_rise = levered = xp.zeros_like(values)
        if straight.has_height:
            by_rise = xp.gradient(values, axis=1) / views.row_step
            levered = values * device.put(-v.astype(np.float32))[:, None]
        stack = xp.stack([slopes, values, by_rise, levered])[:, :, self._rows].swapaxes(1, 2)
        stack[0] -= stack[0].mean(axis=2, keepdims=True)
        flat = stack.reshape(4, stack.shape[1], -1)
        strengths, blends = np.linalg.eigh(to_numpy(flat[0] @ flat[0].T).astype(float))
        blends = blends[:, strengths >= 1e-5 * strengths[-1]][:, ::-1][:, :_BLENDS]
        blended = to_numpy(device.put(blends.T.astype(np.float32)) @ flat[1:])
        blended = blended.reshape(3, -1, *stack.shape[2:]).astype(float)
        values, by_rise, levered = blended @ detector.levelling
        return _Blends(values, by_rise, blended[1].mean(axis=2, keepdims=True), levered)

    def evidence(self, straight: Straight) -> float:
        values = self._blends(straight).values
        self._model.adapt_to(values)
        return self._model.evidence(values)

    def misfit(self, straight: Straight) -> float:
        """The share of the sinograms that no slice explains."""
        values, model = self._blends(straight).values, self._model
        model.adapt_to(values)
        return _share(model.unexplained(values), values)

    def equations(
        self, straight: Straight, caution: float, is_near: bool = False
    ) -> tuple[Equations, Equations, Equations]:
        """Those for the shifts across the axis, for those along it, and for the roll.

        A `caution` of 0 gives Newton's step, and 1 the shorter and safer one of Gauss and Newton.
        Those for the shifts along the axis hold only once the views are roughly aligned.
        If the views are near those of the last call, its curvatures are used again.
        """
        blends, model = self._blends(straight), self._model
        values, by_rise = blends.values, blends.by_rise
        count, size = len(straight.views), values[0].size
        if not is_near:
            model.adapt_to(values)
        slices = model.reconstruct(values)
        left, by_shift = values - model.project(slices), model.project(slices, 1)
        # Blends of mere noise count for little, and so do those whose errors last for many views.
        worth = (1 - _dot(left, left) / (_dot(values, values) + 1e-30)) ** 2
        worth *= size / _persistence(left[:, self._order])
        weights = worth / (_dot(left, values) + 1e-30)
        if not is_near or self._curvatures is None:
            self._curvatures = self._curvatures_at(slices, by_rise, left, weights, caution)

        parts = np.arange(len(values)) % PARTS == np.arange(PARTS)[:, None]
        across, along, roll = (Equations.empty(count) for _ in range(3))
        across.curvature[:count, :count], along.curvature[count:-2, count:-2] = self._curvatures
        across.gradients[:, :count] = parts * weights @ (by_shift * left).sum(axis=2)
        # In this form, nothing is gained by moving all views to rows that are easier to explain.
        pulls = (by_rise * left - values * model.unexplained(by_rise)).sum(axis=2) / 2
        along.gradients[:, count:-2] = parts * weights @ pulls
        across.strengths[:] = parts * weights @ _dot(by_shift, by_shift)
        along.strengths[:] = parts * weights @ _dot(by_rise, by_rise)

        # Only what no slice explains may count for the roll, or a sample that leans would pass for
        # one. Nor may the part that moves the centres of all rows alike.
        weights = worth / (_dot(left, left) + 1e-30)
        by_center = model.unexplained(by_shift)
        by_roll = model.unexplained(self._by_roll(blends))
        shared, whole = (weights @ _dot(each, by_center) for each in (by_roll, by_center))
        by_roll -= by_center * shared / (whole + 1e-30)
        roll.strengths[:] = parts * weights @ _dot(by_roll, by_roll)
        roll.curvature[ROLL, ROLL] = roll.strengths.sum()
        roll.gradients[:, ROLL] = parts * weights @ _dot(by_roll, left)
        return across._replace(misfit=_share(left, values)), along, roll

    def _by_roll(self, blends: _Blends) -> np.ndarray:
        """u ∂/∂v - v ∂/∂u of the views, as the slices give it, which is with less noise."""
        model, detector = self._model, self._detector
        rises, levelling = model.reconstruct(blends.by_rise), detector.levelling
        raised = (model.project(rises) @ levelling.T + blends.rise_levels) * detector.places
        raised = raised @ levelling + detector.width**2 * model.project(rises, 1)
        return raised + model.project(model.reconstruct(blends.levered), 1)

    def _curvatures_at(
        self,
        slices: np.ndarray,
        by_rise: np.ndarray,
        left: np.ndarray,
        weights: np.ndarray,
        caution: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The size of each change to the sinograms, less what other slices could explain of it."""
        model, left = self._model, left * (1 - caution)
        by_shift = model.project(slices, 1)
        across = np.diag(weights @ (by_shift**2 - left * model.project(slices, 2)).sum(axis=2))
        along = np.zeros_like(across)
        for n, weight in enumerate(weights):
            shifted = model.back_project_views(by_shift[n]) - model.back_project_views(left[n], 1)
            across -= weight * model.explained(shifted)
            along -= weight * model.explained(model.back_project_views(by_rise[n]))
        return positive(across), positive(along - np.diag(along.sum(axis=1)))


def _dot(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one * other).sum(axis=(1, 2))


def _share(left: np.ndarray, values: np.ndarray) -> float:
    return float(((left**2).sum() + 1e-30) / ((values**2).sum() + 1e-30))


def _persistence(left: np.ndarray) -> np.ndarray:
    """Over how many views each sinogram's errors last. Those of noise last for one."""
    length = max(left.shape[1] // 16, 1)
    runs = left[:, : left.shape[1] // length * length].reshape(len(left), -1, length, left.shape[2])
    lasting = (runs.sum(axis=2) ** 2).sum(axis=(1, 2))
    return np.maximum(lasting / ((runs**2).sum(axis=(1, 2, 3)) + 1e-30), 1)


def likeliest_extent(straight: Straight, pose: Pose) -> float:
    """The sample's radius, in radii of the view. The less room it is given, the more it shows."""
    best = -math.inf, _EXTENTS[0]
    for extent in _EXTENTS if any(straight.is_cut) else ():
        evidence = SinogramFit(straight, pose, 10, extent).evidence(straight)
        if evidence < best[0]:
            break
        best = evidence, extent
    return best[1]
