// The matrix of footprint.cu, for a detector whose columns are parallel to z.
//
// All rays of one column then take the same course through the slices' plane. So a weight is a
// factor for the voxel's x and y, times one for its z, and each is computed once for many voxels.
// `a` is the one of x and y that a column's rays run more nearly along, and `b` is the other. A
// group of PLANES planes across `a` shares its factors for z.
//
// Layout: `voxels` is (y, x, pitch), with slices innermost and zeros up to a multiple of 4; its y
// and x are multiples of SIDE. `lines` is (views, columns, GAP + rows), with GAP more values at the
// end, so that every line has zeros on both sides. `vectors` is (views, 4, 3), in voxels: the ray to
// the first pixel, that pixel, and the steps to the next column and row.
// Threads: lanes run along z, over DEPTH slices. Each lane first works out one crossing of a column
// with a group of planes. Then the warp goes through those crossings together.

// The planes in a group; the most voxels along `b` that a footprint touches; and along z, the most
// voxels that a row touches or rows that a voxel touches, which is at most GAP.
#ifndef PLANES
#define PLANES 2
#define WIDTH 3
#define TAPS 3
#endif
constexpr int SIDE = 16, DEPTH = 128, GAP = 16;
// Adding this leaves a float's whole part in its lowest bits.
constexpr float WHOLE = 3 << 22;
constexpr int WHOLE_BITS = 0x4b400000;

// These keep the compiler from working an address out again at every use.
template <class T> __device__ T* kept(T* address) {
    asm("" : "+l"(address));
    return address;
}
template <class T> __device__ T* kept_shared(T* address) {
    unsigned offset = __cvta_generic_to_shared(address);
    asm("" : "+r"(offset));
    return (T*)__cvta_shared_to_generic(offset);
}

struct View {
    float ray_a, ray_b, ray_z, pixel_a, pixel_b, pixel_z, across_a, across_b, down, is_cone;

    __device__ View(const float* v, int a, float is_cone)
        : ray_a(v[a]), ray_b(v[1 - a]), ray_z(v[2]), pixel_a(v[3 + a]), pixel_b(v[4 - a]), pixel_z(v[5]),
          across_a(v[6 + a]), across_b(v[7 - a]), down(v[11]), is_cone(is_cone) {}

    // False if the rays of all columns run more nearly along `b`.
    __device__ bool may_run_along_a(int columns) const {
        const float last_a = ray_a + is_cone * columns * across_a, last_b = ray_b + is_cone * columns * across_b;
        return ray_b * last_b <= 0 || 1.001f * fabsf(ray_a) > fabsf(ray_b) || 1.001f * fabsf(last_a) > fabsf(last_b);
    }

    // The first and last column whose footprints may touch a box of voxels.
    __device__ int2 columns_over(int a0, int a_count, int b0, int b_count, int columns) const {
        float low = columns, high = -1;
        for (int corner = 0; corner < 4; ++corner) {
            const float a = a0 + (corner & 1) * (a_count - 1) - pixel_a;
            const float b = b0 - 1 + (corner >> 1) * (b_count + 1) - pixel_b;
            const float along_a = ray_a + is_cone * a, along_b = ray_b + is_cone * b;
            const float column = __fdividef(a * ray_b - b * ray_a, across_a * along_b - across_b * along_a);
            low = fminf(low, column - 0.51f), high = fmaxf(high, column + 0.51f);
        }
        return make_int2(ceilf(fmaxf(low, 0)), floorf(fminf(high, columns - 1)));
    }
};

// Where a column's rows cross a group of planes: row r is centred on z = first + r * step.
struct Heights {
    float first, step, width;

    // In double, so that the forward and back projections agree from whichever row they count.
    __device__ float at(int row, int z) const { return double(first) + double(row) * step - z; }
};

// Both kernels must round a position alike, so every product in one is explicit.
struct Column {
    float pixel_a, pixel_b, slope, growth, width, rise, pixel_z, down;
    bool runs_along_a;

    __device__ Column(const View& v, int column, int a) : pixel_z(v.pixel_z), down(v.down) {
        const float ray_a = fmaf(v.is_cone * column, v.across_a, v.ray_a);
        const float ray_b = fmaf(v.is_cone * column, v.across_b, v.ray_b), inverse = __frcp_rn(ray_a);
        runs_along_a = a ? fabsf(ray_a) > 1.0001f * fabsf(ray_b) : !(fabsf(ray_b) > 1.0001f * fabsf(ray_a));
        pixel_a = fmaf(column, v.across_a, v.pixel_a), pixel_b = fmaf(column, v.across_b, v.pixel_b);
        slope = __fmul_rn(ray_b, inverse), rise = __fmul_rn(v.ray_z, inverse), growth = __fmul_rn(v.is_cone, inverse);
        width = fabsf(fmaf(-v.across_a, slope, v.across_b));
    }

    __device__ float middle(int plane) const { return fmaf(plane - pixel_a, slope, pixel_b); }
    __device__ float breadth(int plane) const { return fmaxf(width * fmaf(plane - pixel_a, growth, 1), 1); }

    __device__ Heights heights(int first_plane) const {
        const float along = first_plane + 0.5f * (PLANES - 1) - pixel_a;
        const float step = __fmul_rn(down, fmaf(along, growth, 1));
        return {fmaf(along, rise, pixel_z), step, fmaxf(fabsf(step), 1)};
    }

    // The footprint's shares of COUNT voxels from `first` on, divided by its height.
    template <int COUNT>
    __device__ bool weigh(int plane, int first, float height, float* weights) const {
        const float offset = middle(plane) - first, width = breadth(plane), per_area = __fdividef(1, width * height);
        float sum = 0;
#pragma unroll
        for (int n = 0; n < COUNT; ++n) sum += weights[n] = per_area * __saturatef(0.5f * width + 0.5f - fabsf(offset - n));
        return sum > 0;
    }
};

// ---- Forward. A thread block has a tile of SIDE x SIDE x DEPTH voxels, and a warp one view at a time.

constexpr int FORWARD_WARPS = 24, GROUPS = SIDE / PLANES, MOST_RUNS = 6;

struct alignas(16) Crossing {
    // The lower edge of the first row's footprint, counted from the tile's first slice, and so on.
    float edge, step;
    int voxel[PLANES];
    float weights[PLANES][WIDTH];
};

// Adds RUNS x 32 rows, from row `skip` on, of the `crossings` in `mask` to a `line` of `rows` rows.
// `mixed` is the warp's own line of DEPTH voxels, with GAP zeros on each side.
template <int RUNS>
__device__ __forceinline__ void add_rows(
    const Crossing* crossings, unsigned mask, const float4* voxels, int stride, bool has_slices, float* mixed,
    int skip, int rows, float* line) {
    const int lane = threadIdx.x % 32;
    const float4* lines[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) lines[i] = kept(voxels + i * stride);
    const float first_row = skip + lane;
    float sums[RUNS] = {};
    for (int n = __ffs(mask) - 1, stop = 32 - __clz(mask); n < stop; ++n) {
        const Crossing crossing = crossings[n];
        float4 mix = {};
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
#pragma unroll
            for (int plane = 0; plane < PLANES; ++plane) {
                const float weight = crossing.weights[plane][i];
                if (i < 2 || weight > 0) {
                    const float4 value = __ldg(lines[i] + crossing.voxel[plane]);
                    mix.x += weight * value.x, mix.y += weight * value.y;
                    mix.z += weight * value.z, mix.w += weight * value.w;
                }
            }
        }
        __syncwarp();
        if (has_slices) ((float4*)(mixed + GAP))[lane] = mix;
        __syncwarp();
        const float width = fmaxf(fabsf(crossing.step), 1), lowest = fmaf(first_row, crossing.step, crossing.edge);
        const float* taps[RUNS];
        // How much of the first voxel each row covers.
        float firsts[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            const float edge = run ? fmaf(32 * run, crossing.step, lowest) : lowest, whole = __fadd_rd(edge, WHOLE);
            taps[run] = mixed + min(unsigned(__float_as_int(whole) - WHOLE_BITS + GAP), unsigned(DEPTH + GAP));
            firsts[run] = whole - (WHOLE - 1) - edge;
            sums[run] += firsts[run] * taps[run][0];
            sums[run] += __saturatef(width - firsts[run]) * taps[run][1];
        }
#pragma unroll
        for (int tap = 2; tap < TAPS && width > tap - 1; ++tap) {
#pragma unroll
            for (int run = 0; run < RUNS; ++run) sums[run] += __saturatef(width - (tap - 1) - firsts[run]) * taps[run][tap];
        }
    }
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        if (skip + 32 * run + lane < rows) atomicAdd(line + skip + 32 * run + lane, sums[run]);
    }
}

// Dynamic shared memory holds 32 Crossings for each warp, and then each warp's `mixed`.
extern "C" __global__ void __launch_bounds__(32 * FORWARD_WARPS) forward(
    const float* __restrict__ voxels, float* lines, const float* __restrict__ vectors, int pitch,
    int first_slice, int views, int columns, int first_row, int rows, float is_cone) {
    extern __shared__ float4 shared[];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    Crossing* crossings = kept_shared((Crossing*)shared + 32 * warp);
    float* mixed = kept_shared((float*)((Crossing*)shared + blockDim.x) + warp * (DEPTH + 2 * GAP));
    for (int n = lane; n < DEPTH + 2 * GAP; n += 32) mixed[n] = 0;

    const int z0 = blockIdx.z * DEPTH, depth = min(pitch - z0, DEPTH), by_x = pitch / 4, by_y = by_x * gridDim.x * SIDE;
    const bool has_slices = 4 * lane < depth;
    const float4* tile = (const float4*)voxels + (long long)blockIdx.y * SIDE * by_y + blockIdx.x * SIDE * by_x +
                         z0 / 4 + lane * has_slices;
    for (int task = warp; task < 2 * views; task += warps) {
        const int a = task / views, number = task % views;
        const int a0 = SIDE * (a ? blockIdx.y : blockIdx.x), b0 = SIDE * (a ? blockIdx.x : blockIdx.y);
        const int by_a = a ? by_y : by_x, by_b = a ? by_x : by_y;
        if (!View(vectors + 12 * number, a, is_cone).may_run_along_a(columns)) continue;
        const int2 span = View(vectors + 12 * number, a, is_cone).columns_over(a0, SIDE, b0, SIDE, columns);
        for (int first = span.x; first <= span.y; first += PLANES * 2) {
            const Column column(View(vectors + 12 * number, a, is_cone), first + lane / GROUPS, a);
            const bool is_wanted = column.runs_along_a && first + lane / GROUPS <= span.y;
            if (!__any_sync(~0u, is_wanted)) continue;

            const int group = lane % GROUPS * PLANES;
            const Heights heights = column.heights(a0 + group);
            Crossing crossing;
            bool touches = false;
#pragma unroll
            for (int n = 0; n < PLANES; ++n) {
                const int plane = a0 + group + n;
                const float reached = column.middle(plane) - 0.5f * column.breadth(plane) + 0.5f - b0;
                const int start = fminf(fmaxf(floorf(reached), 0), SIDE - 2);
                column.weigh<WIDTH>(plane, b0 + start, heights.width, crossing.weights[n]);
#pragma unroll
                for (int i = 0; i < WIDTH; ++i) touches |= (crossing.weights[n][i] *= start + i < SIDE) > 0;
                crossing.voxel[n] = (group + n) * by_a + start * by_b;
            }
            // The rows that the tile's slices reach, in any of the column's groups.
            const float middle = __fdividef(first_slice + z0 + 0.5f * (depth - 1) - heights.first, heights.step);
            const float reach = __fdividef(0.5f * (depth + heights.width), fabsf(heights.step)) + 0.01f;
            touches &= is_wanted;
            int low = touches ? fmaxf(ceilf(middle - reach), first_row) : 1 << 30;
            int stop = touches ? fminf(floorf(middle + reach) + 1, first_row + rows) : 0;
            for (int apart = 1; apart < GROUPS; apart *= 2) {
                low = min(low, __shfl_xor_sync(~0u, low, apart));
                stop = max(stop, __shfl_xor_sync(~0u, stop, apart));
            }
            crossing.edge = heights.at(low, first_slice + z0) - 0.5f * heights.width + 0.5f;
            crossing.step = heights.step;
            __syncwarp();
            crossings[lane] = crossing;
            __syncwarp();

            const unsigned touching = __ballot_sync(~0u, touches);
            for (int n = 0; n < 32; n += GROUPS) {
                const unsigned mask = touching & ((1u << GROUPS) - 1) << n;
                const int start = __shfl_sync(~0u, low, n), count = __shfl_sync(~0u, stop, n) - start;
                float* line = lines + ((long long)number * columns + first + n / GROUPS) * (GAP + rows) + GAP + start - first_row;
                for (int skip = 0; skip < count; skip += 32 * MOST_RUNS) {
#define ADD_ROWS(RUNS) add_rows<RUNS>(crossings, mask, tile, by_b, has_slices, mixed, skip, count, line)
                    const int runs = (count - skip + 31) / 32;
                    runs <= 2 ? ADD_ROWS(2) : runs <= 4 ? ADD_ROWS(4) : runs == 5 ? ADD_ROWS(5) : ADD_ROWS(MOST_RUNS);
                }
            }
        }
    }
}

// ---- Back. A warp keeps the sums of a cell of PLANES x ACROSS x DEPTH voxels, through all views.

constexpr int BACK_WARPS = 8, BACK_SIDE = 8, ACROSS = BACK_SIDE / PLANES, RUNS = DEPTH / 32;

// Counted along the rows, the cell's slice z begins at `edge + sign * z` slices past the end of row `row`.
struct alignas(16) Meeting {
    const float* line;
    int row;
    float edge, sign, step, rate;
    float weights[PLANES][ACROSS];
};

// The sums of the rows that meet the lane's slices, each times its overlap. `last` is the line's length.
__device__ __forceinline__ void sum_rows(const Meeting& m, unsigned last, float (&values)[RUNS]) {
    const float lowest = fmaf(threadIdx.x % 32, m.sign, m.edge);
    const float* taps[RUNS];
    // How far the first row reaches into the slice.
    float firsts[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        const float edge = run ? fmaf(32 * run, m.sign, lowest) : lowest, whole = __fmaf_rd(edge, m.rate, WHOLE);
        taps[run] = m.line + min(unsigned(__float_as_int(whole) + m.row), last);
        firsts[run] = __saturatef(fmaf(whole - (WHOLE - 1), m.step, -edge));
    }
#pragma unroll
    for (int run = 0; run < RUNS; ++run) values[run] = firsts[run] * __ldg(taps[run]);
    // Rows that are a slice or more apart do not overlap, so the second has what the first leaves.
#pragma unroll
    for (int tap = 1; tap < TAPS && (tap < 2 || tap * m.step < 2); ++tap) {
        const float further = tap * fminf(m.step, 1) - 1;
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            values[run] += __saturatef(1 - fabsf(firsts[run] + further)) * __ldg(taps[run] + tap);
        }
    }
}

// blockIdx.z counts the tiles along z, twice: for rays along x, and for rays along y.
extern "C" __global__ void __launch_bounds__(32 * BACK_WARPS, 3) adjoint(
    float* voxels, const float* __restrict__ lines, const float* __restrict__ vectors, int pitch,
    int first_slice, int views, int columns, int first_row, int rows, float is_cone) {
    __shared__ Meeting of_warps[BACK_WARPS][32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, a = blockIdx.z % 2, z0 = blockIdx.z / 2 * DEPTH;
    const int a0 = BACK_SIDE * (a ? blockIdx.y : blockIdx.x) + warp / PLANES * PLANES;
    const int b0 = BACK_SIDE * (a ? blockIdx.x : blockIdx.y) + warp % PLANES * ACROSS;
    Meeting* meetings = kept_shared(of_warps[warp]);
    float sums[PLANES][ACROSS][RUNS] = {};
    // Eight lanes share a view, and each takes one of its columns.
    for (int number = lane / 8; number - lane / 8 < views; number += 4) {
        const float* own_vectors = vectors + 12 * min(number, views - 1);
        if (!__any_sync(~0u, View(own_vectors, a, is_cone).may_run_along_a(columns))) continue;
        const int2 span = View(own_vectors, a, is_cone).columns_over(a0, PLANES, b0, ACROSS, columns);
        const int last = number < views ? span.y : -1;
        for (int own = span.x + lane % 8; __any_sync(~0u, own <= last); own += 8) {
            const Column column(View(own_vectors, a, is_cone), own, a);
            bool touches = false;
            __syncwarp();
            if (column.runs_along_a && own <= last) {
                const Heights heights = column.heights(a0);
                Meeting meeting;
#pragma unroll
                for (int n = 0; n < PLANES; ++n) touches |= column.weigh<ACROSS>(a0 + n, b0, heights.width, meeting.weights[n]);
                meeting.step = fabsf(heights.step), meeting.rate = __fdividef(1, meeting.step);
                meeting.sign = copysignf(1, heights.step);
                const int row = (first_slice + z0 - heights.first) * meeting.rate * meeting.sign;
                meeting.edge = -meeting.sign * heights.at(row, first_slice + z0) - (0.5f * heights.width + 0.5f);
                meeting.row = row + 1 - first_row + GAP - WHOLE_BITS;
                meeting.line = lines + ((long long)number * columns + own) * (GAP + rows);
                meetings[lane] = meeting;
            }
            __syncwarp();
            for (unsigned mask = __ballot_sync(~0u, touches); mask;) {
                const int next = 31 - __clz(mask);
                mask ^= 1u << next;
                const Meeting m = meetings[next];
                float values[RUNS];
                sum_rows(m, GAP + rows, values);
#pragma unroll
                for (int n = 0; n < PLANES * ACROSS * RUNS; ++n) {
                    const int plane = n / RUNS / ACROSS, i = n / RUNS % ACROSS;
                    sums[plane][i][n % RUNS] += m.weights[plane][i] * values[n % RUNS];
                }
            }
        }
    }
    const long long by_y = (long long)pitch * gridDim.x * BACK_SIDE, by_a = a ? by_y : pitch, by_b = a ? pitch : by_y;
#pragma unroll
    for (int n = 0; n < PLANES * ACROSS * RUNS; ++n) {
        const int plane = n / RUNS / ACROSS, i = n / RUNS % ACROSS, z = z0 + 32 * (n % RUNS) + lane;
        if (z < pitch) atomicAdd(voxels + (a0 + plane) * by_a + (b0 + i) * by_b + z, sums[plane][i][n % RUNS]);
    }
}

// Multiplies `lines` by each ray's length from one plane to the next, for voxels of this `edge`.
// blockIdx.x counts the columns, view after view.
extern "C" __global__ void lengthen(
    float* lines, const float* __restrict__ vectors, int columns, int first_row, int rows, float is_cone,
    float edge) {
    const View v(vectors + 12 * (blockIdx.x / columns), 0, is_cone);
    const float column = is_cone * (blockIdx.x % columns);
    const float x = v.ray_a + column * v.across_a, y = v.ray_b + column * v.across_b;
    const float scale = edge / fmaxf(fabsf(x), fabsf(y));
    float* line = lines + (long long)blockIdx.x * (GAP + rows) + GAP;
#pragma unroll 4
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
        const float z = v.ray_z + is_cone * (first_row + row) * v.down, square = x * x + y * y + z * z;
        line[row] *= scale * square * rsqrtf(square);
    }
}
