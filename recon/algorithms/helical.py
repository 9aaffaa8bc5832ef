"""Filtered back-projection of a helix. A voxel's lines are shared among the views that see them.

The shares depend on the voxel, so they must come after the filter. A parallel beam allows that. A
cone beam's ramp filter does not, since it gives the two opposite views of a line different values.
So there we filter the derivative along the path at a fixed direction of the ray, by a Hilbert
transform (Noo, Defrise, Clackdoyle and Kudo 2002), which makes those values equal.
"""

import math

import numpy as np

from gdsbatch.toolkit import Array, Device, Kernel, blocks_for, in_threads, lazy_module, round_down
from recon.algorithms.base import Sizes
from recon.algorithms.cone import Cone, FastCone, Launch, Tiles, transposed_views
from recon.algorithms.filter import FilterSettings, HilbertFilter
from recon.geometry.geometry import SHARE_MARGIN, Geometry
from recon.geometry.helix import WIDEST_SPACING

_DIFFERENTIATE = Kernel(__file__, "helical.cu", "differentiate")
_FIND_SHARES = Kernel(__file__, "helical.cu", "find_shares")
_BACK_PROJECT = Kernel(__file__, "helical.cu", "back_project")
_TILES = Tiles("back_project_helix")
_cpu = lazy_module("recon.algorithms.helical_cpu")

# A view's weight rises over a fraction of the detector's height, at the top and at the bottom. A
# short rise gives the least noise, and a long one the least artefacts from a wide cone. These are
# half-angles of the cone, in degrees, and the fractions for them.
_TAPERS = (0, 5), (0.1, 0.45)
# A slab is back-projected in parts of this many intervals between nodes, to keep the shares small.
_INTERVALS = 16
_CPU_UPDATES = 1 << 25


class Helical(Cone):
    """In float32. Shares are computed at the nodes of a coarse lattice, and interpolated."""

    def __init__(self, geometry: Geometry, device: Device, settings: FilterSettings) -> None:
        super().__init__(geometry, device, settings)
        assert geometry.helix
        self._helix = helix = geometry.helix
        across, along = helix.spacing(geometry.grid.voxel)
        self._spacing = across, across, along
        self._differentiates = bool(helix.source) and helix.has_opposites
        half_angle = np.degrees(np.ptp(helix.edges) / 2 * helix.divergence)
        self._taper = np.interp(half_angle, *_TAPERS)
        self._window = helix.window(SHARE_MARGIN).tolist()
        self._hilbert = HilbertFilter(geometry, device, settings)

    @property
    def _alignment(self) -> tuple[int, ...]:
        """The kernel needs the nodes of whole boxes of this many voxels, along x, y and z."""
        return self._spacing

    def _nodes(self, corner: tuple[int, ...], extent: tuple[int, ...]) -> list[range]:
        """The columns, rows and slices of the nodes around a box of voxels."""
        sides = zip(corner, extent, self._alignment, self._spacing, strict=True)
        return [
            range(round_down(start, box), round_down(start + length - 1, box) + box + 1, step)
            for start, length, box, step in sides
        ]

    def _most_views(self, sizes: Sizes) -> int:
        """A group adds to many slabs, so launches must be few. More would not fit shared memory."""
        return min(sizes.views if self.device.is_gpu else sizes.views // 2, 64)

    def _most_nodes(self, sizes: Sizes) -> int:
        ys, xs = self.geometry.grid.region
        # A slab has the most nodes when it begins just below one.
        nodes = self._nodes((xs.start, ys.start, -1), (len(xs), len(ys), sizes.slab))
        in_slice = len(nodes[0]) * len(nodes[1])
        return self._views_per_launch(sizes) * in_slice * min(len(nodes[2]), _INTERVALS + 1)

    def memory(self, sizes: Sizes) -> int:
        tables = self._helix.passes.table.nbytes + 64 * len(self.geometry.path)
        slopes = self._hilbert.memory(sizes.views, sizes.block)
        slopes += 8 * sizes.views * sizes.block * self.geometry.columns
        shares = 4 * self._most_nodes(sizes)
        return super().memory(sizes) + tables + shares + slopes * self._differentiates

    def allocate(self, sizes: Sizes) -> None:
        super().allocate(sizes)
        put, passes, orbit = self.device.put, self._helix.passes, self.geometry.orbit
        self._table, self._own = put(passes.table), put(passes.own)
        self._shares = self.device.xp.empty(self._most_nodes(sizes), np.float32)
        if not self._differentiates:
            return
        self._hilbert.allocate(sizes.views, sizes.block)
        assert orbit.source
        # A change from a view to its neighbour, times its rate, is a change per pixel of path.
        rates = np.divide(
            1 / orbit.source, passes.steps, where=passes.steps != 0, out=0 * passes.steps
        )
        rates *= orbit.scale[0]
        centers = np.broadcast_to(orbit.centers, len(rates))
        drifts = (centers[passes.neighbours] - centers) * rates
        self._by_view = put(np.stack([rates, centers, drifts], axis=1).astype(np.float32))
        self._apart = put((passes.neighbours - np.arange(len(rates))).astype(np.int32))

    def _filtered(self, block: Array, views: slice) -> Array:
        if not self._differentiates:
            return super()._filtered(block, views)
        parts, (count, rows, columns) = (
            self.device.xp.empty((2, *block.shape), np.float32),
            block.shape,
        )
        by_view, apart, divergence = (
            self._by_view[views],
            self._apart[views],
            self._helix.divergence,
        )
        if self.device.is_gpu:
            _DIFFERENTIATE.launch(
                (count, rows), (256,), block=block, parts=parts, by_view=by_view, apart=apart,
                columns=columns, divergence=divergence,
            )  # fmt: skip
        else:
            in_threads(_cpu.differentiate, count, block, parts, by_view, apart, divergence)
        hilbert = self._hilbert.filtered_spectra(parts[1], views)
        return self.filter.filtered_lines(parts[0], views, hilbert)

    def project(self, slices: range, views: slice, out: Array) -> None:
        most = _INTERVALS * self._spacing[2]
        for start in range(round_down(slices.start, most), slices.stop, most):
            first, stop = max(start - slices.start, 0), start + most - slices.start
            super().project(slices[first:stop], views, out[first:stop])

    def _find_shares(self, launch: Launch) -> Array:
        """The shares of these views, as (views, slices, rows, columns) of the nodes."""
        helix, grid = self._helix, self.geometry.grid
        nodes = self._nodes(launch.corner, launch.out.shape[::-1])
        shape = len(launch.views), *map(len, nodes[::-1])
        shares = self._shares[: math.prod(shape)].reshape(shape)
        x, y, z, _ = grid.placement @ (*(each.start for each in nodes), 1)
        (low, low_slope), (high, high_slope) = self._window
        # The order is that of both kernels' parameters.
        numbers = {
            "x0": x, "y0": y, "z0": z,
            "across": nodes[0].step * grid.voxel, "along": nodes[2].step * grid.voxel,
            "radius": helix.radius, "z_first": helix.span[0], "z_last": helix.span[1],
            "low": low, "low_slope": low_slope, "high": high, "high_slope": high_slope,
            "divergence": helix.divergence, "taper": self._taper,
        }  # fmt: skip
        own = self._own[launch.views.start : launch.views.stop]
        if self.device.is_gpu:
            _FIND_SHARES.launch(
                (blocks_for(shape[2] * shape[3], 128), shape[0]), (128,), shares=shares, own=own,
                table=self._table, directions=len(self._table), most=self._table.shape[1],
                has_opposites=helix.has_opposites, nz=shape[1], ny=shape[2], nx=shape[3], **numbers,
            )  # fmt: skip
        else:
            arrays = shares, own, self._table, helix.has_opposites
            in_threads(_cpu.find_shares, shape[0], *arrays, *map(float, numbers.values()))
        return shares

    def _back_project(self, launch: Launch) -> None:
        shares, (across, _, along) = self._find_shares(launch), self._spacing
        (depth, height, breadth), (x0, y0, z0) = launch.out.shape, launch.corner
        if self.device.is_gpu:
            band = launch.band
            _BACK_PROJECT.launch(
                (blocks_for(breadth, 16), blocks_for(height, 16), blocks_for(depth, 8)), (16, 16),
                band=band, volume=launch.out, matrices=launch.matrices, shares=shares,
                capacity=len(band), views=band.shape[1], width=band.shape[2], first=launch.rows[0],
                last=launch.rows[-1], x0=x0, y0=y0, z0=z0, breadth=breadth, height=height,
                depth=depth, first_view=launch.first_in_band, view_count=len(shares),
                across=across, along=along, nz=shares.shape[1], ny=shares.shape[2],
                nx=shares.shape[3],
            )  # fmt: skip
            return
        frames, matrices = transposed_views(launch)
        lattice = across, along, x0 % across, y0 % across, z0 % along
        most = max(_CPU_UPDATES // (len(shares) * depth * breadth), 1)
        in_threads(
            _cpu.back_project, height, frames, launch.out, matrices, shares, *lattice, most=most
        )


class FastHelical(Helical, FastCone):
    """On the GPU, with filtered values in half precision."""

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        assert geometry.helix
        spacing = geometry.helix.spacing(geometry.grid.voxel)
        return FastCone.suits(geometry) and spacing == WIDEST_SPACING

    @property
    def _alignment(self) -> tuple[int, ...]:
        return _TILES.shape

    @property
    def _tiles(self) -> Tiles:
        return _TILES

    def _back_project(self, launch: Launch) -> None:
        self._sum_texels(launch, shares=self._find_shares(launch))
