"""What an iterative method solves for, which is more than the user asked to see.

Every voxel that a ray crosses must be an unknown, or what it holds would pile up in the others. So
the solver's slices are whole, and its grid is padded where the sample is larger than the view.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gdsbatch.toolkit import Array, round_up
from recon.algorithms.projection.base import Part
from recon.algorithms.solvers.base import Solver, Tuning
from recon.algorithms.solvers.choice import SOLVERS
from recon.algorithms.solvers.spectrum import dimensions, views_of_a_voxel
from recon.geometry.geometry import Geometry
from recon.geometry.grid import Grid
from recon.prepare.survey import Survey
from recon.settings.options import Options

# The slices on each side of a selection that are solved with it, and then dropped.
MARGIN = 8
# The grid for a sample that is wider than the view, against the view's width.
_WIDENING = 1.5
# The grid's corners stay within this fraction of the source's distance.
_NEAREST = 0.8
# Voxels cannot follow an edge exactly. That acts like noise of this many voxels' attenuation.
_MODEL_ERROR = 0.3


@dataclass(frozen=True)
class Problem:
    """Slices are numbered as in the user's volume, but for `geometry` and `part`."""

    solver: type[Solver]
    tuning: Tuning
    # The multiple of the data's own scale that the penalty is, if there is one.
    regularization: float | None
    # The counts that have weight 1, or None if weights only say which pixels are usable.
    full_counts: float | None
    # With the solver's grid, which begins `lead` slices before the user's.
    geometry: Geometry
    lead: int
    # Its detector has this many more rows at each end, which repeat the real end rows.
    extra_rows: int
    # The slices of the solver's grid, and of the user's.
    depth: int
    all_slices: int
    # The user's region, in the solver's slices.
    region: tuple[slice, slice]
    is_padded: bool

    @cached_property
    def has_independent_slices(self) -> bool:
        """Whether any slices can be solved without the others. A rule for stopping joins them."""
        is_apart = self.solver.keeps_slices_apart and self.geometry.slices_are_rows
        return is_apart and self.tuning.iterations is not None

    def part(self, slices: range) -> Part:
        """The unknowns and the measurements from which these slices are solved."""
        geometry, margin = self.geometry, 0 if self.has_independent_slices else MARGIN
        wide = range(max(slices.start - margin, 0), min(slices.stop + margin, self.all_slices))
        views, rows = range(len(geometry.path)), range(geometry.rows)
        if geometry.slices_are_rows:
            return Part(wide, views, wide)
        if len(wide) == self.all_slices:
            return Part(range(self.depth), views, rows)
        wide = range(wide.start + self.lead, wide.stop + self.lead)
        needed = geometry.needs(wide)
        views, rows = needed if needed.views else (views, rows)
        crossed = slices_crossed(geometry, views, rows)
        first, stop = min(crossed.start, wide.start), max(crossed.stop, wide.stop)
        return Part(range(max(first, 0), min(stop, self.depth)), views, rows)

    def measured_rows(self, rows: range) -> range:
        """Those of the solver's rows that the scan has, under their numbers in the scan."""
        last = self.geometry.rows - 2 * self.extra_rows - 1
        first, final = (min(max(row - self.extra_rows, 0), last) for row in (rows[0], rows[-1]))
        return range(first, final + 1)

    def cropped(self, values: Array) -> Array:
        return values[:, self.region[0], self.region[1]]


def slices_crossed(geometry: Geometry, views: range, rows: range) -> range:
    """The slices in which the rays of these pixels may meet the grid, were it endless in z."""
    path, grid, some = geometry.path, geometry.grid, slice(views.start, views.stop)
    columns = np.array([0, geometry.orbit.center, geometry.columns - 1])[:, None, None]
    edges = np.array([rows.start - 0.5, rows.stop - 0.5])[:, None, None, None]
    pixels = path.corner[some] + columns * path.across[some] + edges * path.down[some]
    rays = path.beam[some] + 0 * pixels if path.is_parallel else pixels - path.beam[some]
    rays /= np.maximum(np.linalg.norm(rays[..., :2], axis=-1, keepdims=True), 1e-9)
    nearest = pixels[..., 2] - rays[..., 2] * (pixels[..., :2] * rays[..., :2]).sum(axis=-1)
    rise = np.abs(rays[..., 2]) * grid.size * grid.voxel / math.sqrt(2)
    low, high = (
        ((z - grid.top) / grid.voxel) for z in ((nearest - rise).min(), (nearest + rise).max())
    )
    return range(math.floor(low) - 1, math.ceil(high) + 1)


def problem_of(geometry: Geometry, all_slices: int, options: Options, survey: Survey) -> Problem:
    solver, asked = SOLVERS[options.algorithm], geometry.grid
    size = _solver_size(geometry, survey.is_wide)
    wide = replace(geometry, grid=Grid(size, asked.voxel, asked.top, (range(size), range(size))))
    # Total variation carries a tall sample on beyond the view. The others need views of it there.
    extra_rows = _rows_missed(geometry) if survey.is_tall and options.algorithm != "tv" else 0
    if extra_rows:
        path = wide.path.shifted(np.array([[0, extra_rows]]))
        wide = replace(wide, path=path, rows=wide.rows + 2 * extra_rows)
    lead, trail = _extra_slices(wide, all_slices, survey)
    padded = replace(wide, grid=replace(wide.grid, top=asked.top - lead * asked.voxel))
    rim = (size - asked.size) // 2
    ys, xs = (slice(each.start + rim, each.stop + rim) for each in asked.region)

    regularization = penalty = None
    if options.algorithm == "tv":
        given = options.regularization
        regularization = _automatic_weight(geometry, survey) if given is None else given
        penalty = regularization * _scale(geometry, survey)
    is_nonnegative = (
        options.algorithm == "tv" if options.nonnegative is None else options.nonnegative
    )
    tuning = Tuning(
        options.iterations,
        is_nonnegative,
        survey.noise,
        survey.typical_weight,
        survey.contrast / geometry.pixel,
        penalty or 0.0,
    )
    depth = lead + all_slices + trail
    is_padded = survey.is_wide or depth > all_slices
    return Problem(
        solver,
        tuning,
        regularization,
        survey.full_counts,
        padded,
        lead,
        extra_rows,
        depth,
        all_slices,
        (ys, xs),
        is_padded,
    )


def notes_on(problem: Problem, slices: range, options: Options) -> Iterator[str]:
    if problem.is_padded:
        size = problem.geometry.grid.size
        yield (
            f"the sample reaches beyond the volume, so {problem.depth} x {size} x {size} voxels "
            "are solved, and then cropped"
        )
    if len(problem.part(slices).slices) < problem.depth and not problem.has_independent_slices:
        yield (
            "these slices are solved with a margin, so they are close to that part of the whole "
            "volume, but not equal to it"
        )
    if (options.filter, options.pad) != (Options.filter, Options.pad):
        yield "`filter=` and `pad=` have no effect on an iterative method"


def _solver_size(geometry: Geometry, is_wide: bool) -> int:
    """It differs from the user's size by an even number, so that the voxels stay where they are."""
    grid, center = geometry.grid, geometry.orbit.center
    seen = 2 * max(center + 0.5, geometry.columns - 0.5 - center)
    width = seen if geometry.is_offset or is_wide else geometry.columns
    wanted = width * (_WIDENING if is_wide else 1)
    most = math.sqrt(2) * _NEAREST * (geometry.orbit.source or math.inf)
    return grid.size + round_up(max(math.floor(min(wanted, most) / grid.voxel) - grid.size, 0), 2)


def _rows_missed(geometry: Geometry) -> int:
    """How far beyond its detector a circle's cone beam throws the near side of the end slices."""
    orbit = geometry.orbit
    if not (orbit.source and orbit.is_circle and orbit.is_fitted and geometry.rows > 1):
        return 0
    radius = min(geometry.columns / 2, orbit.source / 2)
    height = max(orbit.center_row + 0.5, geometry.rows - 0.5 - orbit.center_row)
    return min(math.ceil(height * radius / (orbit.source - radius)) + 1, geometry.rows)


def _extra_slices(geometry: Geometry, all_slices: int, survey: Survey) -> tuple[int, int]:
    """Those before and after the user's. A sample that leaves the view may go on for any length."""
    if geometry.slices_are_rows or geometry.rows == 1:
        return 0, 0
    if not (survey.is_tall or geometry.helix):
        return 0, 0
    crossed = slices_crossed(geometry, range(len(geometry.path)), range(geometry.rows))
    # Rays along z would cross any number.
    most = max(all_slices, geometry.grid.size)
    return min(max(-crossed.start, 0), most), min(max(crossed.stop - all_slices, 0), most)


def _uncertainty(geometry: Geometry, survey: Survey) -> float:
    """The noise of a measurement of weight 1, with the error of describing the sample by voxels."""
    of_voxels = _MODEL_ERROR * survey.contrast * geometry.grid.voxel
    return math.hypot(survey.noise, of_voxels * math.sqrt(survey.typical_weight))


def _scale(geometry: Geometry, survey: Survey) -> float:
    """The noise that back-projecting the weighted views leaves in a voxel."""
    area = geometry.grid.voxel ** (dimensions(geometry) - 1)
    rays = views_of_a_voxel(geometry) * survey.typical_weight
    return _uncertainty(geometry, survey) * math.sqrt(rays) * area * geometry.pixel


def _automatic_weight(geometry: Geometry, survey: Survey) -> float:
    """Smoothing costs more where edges stand out from the noise, so it is then weaker.

    The constants are those that gave the least error on simulated scans of many kinds.
    """
    ratio = _uncertainty(geometry, survey) / survey.edges if survey.edges else math.inf
    return float(f"{min(max(0.9 * ratio**0.44, 0.2), 3):.3g}")
