// `trace` projects a slab into a block of views, or with `is_adjoint` applies the transpose.
//
// Of the axes x, y and z, `a` is the one that a ray runs most nearly along, and `b` and `c` are the
// others. In each plane across `a` the pixel covers a parallelogram, which is taken as a rectangle of
// the same area, at least one voxel on a side. A voxel's weight is its share of that rectangle, times
// the ray's length from one plane to the next.
//
// Layout: `voxels` is (y, x, slices) and `block` is (views, rows, columns). `vectors` is (views, 4, 3):
// the source or the ray, the first pixel, and the steps to the next column and row, all in voxels.
// Threads: one for each pixel. threadIdx.x is a row, so that a warp's voxels are adjacent in memory.
// blockIdx.x counts tiles of columns, view after view, and blockIdx.y tiles of rows. So the thread
// blocks that run together share a few slices, which stay in the cache.

// A ray's course along `b` or `c`, where voxel n covers n to n + 1.
struct Side {
    // Where it crosses plane 0, and how far it moves for each plane.
    float start, slope;
    // Half of the pixel's width at the detector, and the slab's two ends.
    float half, low, high;
    long long stride;

    // Narrows the planes to those where the footprint, at this scale, can touch the slab.
    __device__ void clip(float scale, int& first, int& stop) const {
        // The extra voxel covers rounding.
        const float reach = fmaxf(half * scale, 0.5f) + 1, rate = fabsf(slope) > 1e-12f ? slope : 1e-12f;
        const float one = (low - reach - start) / rate, other = (high + reach - start) / rate;
        first = fminf(fmaxf(ceilf(fminf(one, other)), first), stop);
        stop = fmaxf(fminf(floorf(fmaxf(one, other)) + 1, stop), first);
    }

    // Finds the part of the footprint that is within the slab, and returns its whole width.
    __device__ float cover(int plane, float scale, float& from, float& to) const {
        const float at = fmaf(plane, slope, start), reach = fmaxf(half * scale, 0.5f);
        from = fmaxf(at - reach, low);
        to = fminf(at + reach, high);
        return 2 * reach;
    }
};

extern "C" __global__ void __launch_bounds__(256) trace(
    float* voxels, float* block, const double* vectors, int breadth, int height, int first_slice,
    int slices, int first_row, int rows, int columns, float edge, int is_cone, int is_adjoint) {
    const int tiles = (columns + blockDim.y - 1) / blockDim.y, row = blockIdx.y * blockDim.x + threadIdx.x;
    const int view = blockIdx.x / tiles, column = blockIdx.x % tiles * blockDim.y + threadIdx.y;
    if (row >= rows || column >= columns) return;

    // The source may be very far away, so a ray is set up in double.
    const double *beam = vectors + 12 * view, *corner = beam + 3, *across = beam + 6, *down = beam + 9;
    double pixel[3], ray[3];
    int a = 0;
    for (int n = 0; n < 3; ++n) {
        pixel[n] = corner[n] + column * across[n] + (first_row + row) * down[n];
        ray[n] = is_cone ? pixel[n] - beam[n] : beam[n];
        // The margin settles a tie in the same way on every device.
        if (fabs(ray[n]) > 1.0001 * fabs(ray[a])) a = n;
    }
    const int low[3] = {0, 0, first_slice}, high[3] = {breadth, height, first_slice + slices};
    const long long strides[3] = {slices, (long long)breadth * slices, 1};
    const int nb = a == 0 ? 1 : 0, nc = a == 2 ? 1 : 2;
    const auto in_plane = [&](const double* step, int n) { return float(step[n] - step[a] * ray[n] / ray[a]); };
    const auto side = [&](int n, float width) {
        const double slope = ray[n] / ray[a];
        const float start = pixel[n] + 0.5 - pixel[a] * slope;
        return Side{start, float(slope), width / 2, float(low[n]), float(high[n]), strides[n]};
    };
    const float width = hypotf(in_plane(across, nb), in_plane(down, nb));
    const float area = in_plane(across, nb) * in_plane(down, nc) - in_plane(across, nc) * in_plane(down, nb);
    const Side b = side(nb, width), c = side(nc, fabsf(area) / fmaxf(width, 1e-6f));
    const long long stride = strides[a];

    // A footprint's scale is 0 at the source, and 1 at the detector or anywhere in a parallel beam.
    const float growth = is_cone ? 1 / ray[a] : 0, scale_at_0 = is_cone ? -beam[a] / ray[a] : 1;
    int first = low[a], stop = high[a];
    const float largest = scale_at_0 + fmaxf(first * growth, stop * growth);
    b.clip(largest, first, stop);
    c.clip(largest, first, stop);

    const float step = edge * sqrtf(1 + b.slope * b.slope + c.slope * c.slope);
    float& measured = block[((long long)view * rows + row) * columns + column];
    float total = is_adjoint ? step * measured : 0;
    for (int plane = first; plane < stop; ++plane) {
        const float scale = fmaf(plane, growth, scale_at_0);
        float b0, b1, c0, c1;
        const float covered = b.cover(plane, scale, b0, b1) * c.cover(plane, scale, c0, c1);
        if (scale <= 0 || b0 >= b1 || c0 >= c1) continue;
        const float per_area = __fdividef(1, covered), first_j = floorf(c0);
        float i = floorf(b0);
        float* line = voxels + (plane * stride + int(i) * b.stride + int(first_j) * c.stride - first_slice);
#pragma unroll 1
        for (; i < b1; ++i, line += b.stride) {
            const float share = (fminf(b1, i + 1) - fmaxf(b0, i)) * per_area;
            float* voxel = line;
#pragma unroll 1
            for (float j = first_j; j < c1; ++j, voxel += c.stride) {
                const float weight = (fminf(c1, j + 1) - fmaxf(c0, j)) * share;
                if (is_adjoint) {
                    atomicAdd(voxel, weight * total);
                } else {
                    total += weight * *voxel;
                }
            }
        }
    }
    if (!is_adjoint) measured = step * total;
}
