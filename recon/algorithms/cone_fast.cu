// Cone-beam back-projection for views in which a voxel's detector column and its distance from the
// source do not depend on z, as on a circle, on a helix, or in a tilted parallel beam. It computes what
// cone.cu and helical.cu do, with the filtered values rounded to half precision (11 bits).
//
// Layout: `make_texels` converts the band of detector rows to texels. A texel is four halves: the
// values of a pixel and of its right neighbour, and the steps from those to the row below. A bilinear
// interpolation then takes one 8-byte load, where float32 needs four. That matters because the kernel
// is limited by the bandwidth of shared memory. The other arrays are as in cone.cu.
//
// Threads: in `back_project` a thread block has a tile of 16 x 16 x DEPTH voxels, and a thread one
// column of them. The tile's footprint in a view is the rectangle of texels that it projects onto. It
// is copied to shared memory ("staged") two views before it is used. A footprint that is too large
// for that is read directly from global memory, so any geometry is safe. Tiles are aligned to the
// whole volume, so that a voxel has the same rounding errors in any slab or region.

#include <cuda_fp16.h>

// The shape of a tile and of the room for its footprint; cone.py has the choices. A pitch of 8 modulo 16
// texels keeps two rows of a half-warp's patch in different banks. With a tilted axis the patch has more
// rows, and 6 modulo 16 suits it.
#ifndef DEPTH
#define DEPTH 32
#define PITCH 40
#define FOOT_ROWS 56
#endif
constexpr int SIDE = 16, THREADS = SIDE * SIDE, STAGES = 3;
// Sums are kept in halves over this many views, then added to floats.
constexpr int HALF_SUM = 8;
// The texels start this far before the band's first row and column. Their last row is zero, and
// stands in for every row outside. For a helix, the edge rows are repeated instead.
constexpr int BORDER = 2;
// Row positions are fixed-point numbers with 26 fractional bits. The top 10 of those can be used as
// a half's mantissa without conversion. Read as a subnormal half they give the fraction times 2^-14,
// so the texels' steps are stored multiplied by 2^14.
constexpr float FIXED_ONE = 1 << 26, STEP_GAIN = 1 << 14;
constexpr unsigned HALF_UNIT = 1 << 15;
// Row positions are computed in full for a thread's first STRIDE voxels. The others add a rounded
// offset to those.
constexpr int STRIDE = 8;
// The upper bytes of the halves 0/8 to 7/8. Their lower bytes are zero.
constexpr unsigned long long EIGHTHS = 0x3b3a393836343000;
// A helix's shares are given at the corners of a tile, in this many layers, STRIDE slices apart.
constexpr int LAYERS = DEPTH / STRIDE + 1;

// A power of two that brings the largest value under 1, so that scaling adds no rounding error.
__device__ float scale_for(float largest) {
    int exponent;
    frexpf(fmaxf(largest, 1e-30f), &exponent);
    return ldexpf(1.0f, -exponent);
}

// `band` is as in cone.cu. `texels` is (views, rows, pitch), for views from `first_view` on.
// Only the columns are made that the tiles from (`x_low`, `y_low`) to (`x_high`, `y_high`) fall on.
// blockIdx.z is the view, and a thread goes down RUN rows of one column.
constexpr int RUN = 8;
extern "C" __global__ void make_texels(
    const float* __restrict__ band, uint2* __restrict__ texels, const float* largest,
    long long capacity, long long views, long long width, long long first, long long last,
    long long first_view, long long rows, long long pitch, int repeats_edges,
    const float4* __restrict__ matrices, float x_low, float x_high, float y_low, float y_high) {
    const int t = blockIdx.x * blockDim.x + threadIdx.x, column = t - BORDER, r0 = blockIdx.y * RUN;
    const float4 a = matrices[3 * blockIdx.z], c = matrices[3 * blockIdx.z + 2];
    bool is_left = true, is_right = true;
    for (int corner = 0; corner < 4; ++corner) {
        const float x = corner & 1 ? x_high : x_low, y = corner & 2 ? y_high : y_low;
        const float u = a.x * x + a.y * y + a.w, w = c.x * x + c.y * y + c.w;
        is_left &= w > 0 && (column + 2) * w < u, is_right &= w > 0 && (column - 1) * w > u;
    }
    if (t >= pitch || is_left || is_right) return;
    const float scale = scale_for(*largest);
    float2 values[RUN + 1];
#pragma unroll
    for (int n = 0; n <= RUN; ++n) {
        const int row = first - BORDER + r0 + n, slot = min(max(row, int(first)), int(last)) % int(capacity);
        const float* line = band + (slot * views + first_view + blockIdx.z) * width;
        const bool is_seen = repeats_edges || (row >= first - 1 && row <= last + 1);
        values[n].x = is_seen && column >= 0 && column < width ? scale * line[column] : 0;
        values[n].y = is_seen && column >= -1 && column + 1 < width ? scale * line[column + 1] : 0;
    }
#pragma unroll
    for (int n = 0; n < RUN; ++n) {
        const __half2 here = __float22half2_rn(values[n]);
        const __half2 step = __floats2half2_rn(
            STEP_GAIN * (values[n + 1].x - values[n].x), STEP_GAIN * (values[n + 1].y - values[n].y));
        if (r0 + n < rows) {
            texels[(blockIdx.z * rows + r0 + n) * pitch + t] =
                make_uint2(*(const unsigned*)&here, *(const unsigned*)&step);
        }
    }
}

// A view's projection matrix, relative to one tile. It takes a voxel's (x, y), counted from the tile's
// corner, to w * (column, row, 1), counted from the footprint's corner at texel (`column`, `row`).
// Both flags are false if the footprint lies outside the texels, and the view is then skipped.
struct alignas(16) View {
    float ux, uy, u1, vx, vy, v1, wx, wy, w1, vz;
    int is_staged, is_direct;
    int column, row, columns, rows;
};

// Shared memory is addressed by integer offsets: with pointers, each address costs one more instruction.
__device__ __forceinline__ uint2 load_texel(unsigned address) {
    uint2 texel;
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(texel.x), "=r"(texel.y) : "r"(address));
    return texel;
}

// Starts copying two texels to shared memory, or zeros if `is_there` is false.
__device__ __forceinline__ void copy_ahead(unsigned target, const void* source, bool is_there) {
#if __CUDA_ARCH__ >= 800
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 ::"r"(target), "l"(source), "r"(unsigned(is_there)) : "memory");
#else
    *(uint4*)__cvta_shared_to_generic(target) = is_there ? *(const uint4*)source : make_uint4(0, 0, 0, 0);
#endif
}

__device__ __forceinline__ void end_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

__device__ __forceinline__ void await_oldest_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
#endif
    __syncthreads();
}

__device__ __forceinline__ __half2 as_halves(unsigned bits) { return *(const __half2*)&bits; }

// The upper 16 bits of two words, packed into one.
__device__ __forceinline__ unsigned tops(unsigned low, unsigned high) { return __byte_perm(low, high, 0x7632); }

// Finds the footprint of the tile whose corner is (x0, y0, z0), from the tile's own corners.
template <bool IS_HELIX>
__device__ View place(const float4* matrix, float x0, float y0, float z0, int top, int rows, int pitch, bool has_share) {
    const float4 a = matrix[0], b = matrix[1], c = matrix[2];
    const float u1 = a.x * x0 + a.y * y0 + a.w, v1 = b.x * x0 + b.y * y0 + b.z * z0 + b.w;
    const float w1 = c.x * x0 + c.y * y0 + c.w;
    float u_low = 1e9f, u_high = -1e9f, v_low = 1e9f, v_high = -1e9f, nearest = 1e9f;
    for (int corner = 0; corner < 4; ++corner) {
        const float x = (corner & 1) * (SIDE - 1), y = (corner >> 1) * (SIDE - 1), w = c.x * x + c.y * y + w1;
        const float u = (a.x * x + a.y * y + u1) / w, v = (b.x * x + b.y * y + v1) / w;
        const float v_end = v + (DEPTH - 1) * b.z / w;
        u_low = fminf(u_low, u), u_high = fmaxf(u_high, u), nearest = fminf(nearest, w);
        v_low = fminf(v_low, fminf(v, v_end)), v_high = fmaxf(v_high, fmaxf(v, v_end));
    }
    // The margin of 0.05 covers rounding. Copies are of two texels, so the corner's column is even.
    float column = 2 * floorf((u_low - 0.05f) / 2), row = floorf(v_low - 0.05f);
    const float columns = floorf(u_high + 0.05f) + 1 - column, lines = floorf(v_high + 0.05f) + 1 - row;
    const bool is_beside = column + columns <= -BORDER || column >= pitch - BORDER;
    const bool is_beyond = !IS_HELIX && (row + lines <= top || row >= top + rows);
    const bool misses = !has_share || (nearest > 0 && (is_beside || is_beyond));
    // Very near the source, the weight would also overflow a half.
    const bool is_staged = !misses && nearest > 1.0f / 32 && columns <= PITCH && lines <= FOOT_ROWS;
    if (!is_staged) column = row = 0;
    return {a.x - column * c.x, a.y - column * c.y, u1 - column * w1,
            b.x - row * c.x, b.y - row * c.y, v1 - row * w1, c.x, c.y, w1, b.z,
            is_staged, !is_staged && !misses,
            int(column) + BORDER, int(row) - top, is_staged ? int(columns) : 0, is_staged ? int(lines) : 0};
}

// Turns a view's shares at this tile's corners into each layer's terms in 1, x, y and x y. Returns
// whether any is above zero.
__device__ bool load_shares(const float* shares, int view, float4* layers) {
    const int nx = gridDim.x + 1, ny = gridDim.y + 1, nz = gridDim.z * (LAYERS - 1) + 1;
    const float* s = shares + (((long long)view * nz + blockIdx.z * (LAYERS - 1)) * ny + blockIdx.y) * nx + blockIdx.x;
    float total = 0;
    for (int layer = 0; layer < LAYERS; ++layer, s += ny * nx) {
        const float a = s[0], b = s[1], c = s[nx], d = s[nx + 1];
        layers[layer] = make_float4(a, (b - a) / SIDE, (c - a) / SIDE, (a - b - c + d) / (SIDE * SIDE));
        total += a + b + c + d;
    }
    return total > 0;
}

// `matrices` and `volume` are as in cone.cu, and `shares` as in helical.cu. One launch takes at most
// THREADS views: those in `texels`. Dynamic shared memory holds STAGES footprints, followed by a View
// for each view, and for a helix by its layers of shares.
template <bool IS_HELIX>
__device__ __forceinline__ void sum_views(
    const uint2* __restrict__ texels, float* __restrict__ volume, const float4* __restrict__ matrices,
    const float* shares, const float* largest, long long view_count, long long first, long long texel_rows, long long texel_pitch,
    long long x0, long long y0, long long z0, long long breadth, long long height, long long depth) {
    constexpr unsigned ROW_BYTES = PITCH * sizeof(uint2), STAGE_BYTES = FOOT_ROWS * ROW_BYTES;
    extern __shared__ uint4 shared[];
    View* placed = (View*)((char*)shared + STAGES * STAGE_BYTES);
    const int views = view_count, top = first - BORDER, rows = texel_rows, pitch = texel_pitch;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int tile_x = (x0 / SIDE + blockIdx.x) * SIDE, tile_y = (y0 / SIDE + blockIdx.y) * SIDE;
    const int tile_z = (z0 / DEPTH + blockIdx.z) * DEPTH;
    // Shared memory serves a half-warp at a time, so each is given a compact square of 4 x 4 voxels.
    const float x = warp % 2 * 8 + lane / 16 * 4 + lane % 4, y = warp / 2 * 4 + lane / 4 % 4;
    float4* layers = (float4*)(placed + views);
    bool is_seen = false;
    if (threadIdx.x < views) {
        const bool has_share = !IS_HELIX || load_shares(shares, threadIdx.x, layers + LAYERS * threadIdx.x);
        const View view = place<IS_HELIX>(matrices + 3 * threadIdx.x, tile_x, tile_y, tile_z, top, rows, pitch, has_share);
        placed[threadIdx.x] = view, is_seen = view.is_staged || view.is_direct;
    }
    if (!__syncthreads_or(is_seen)) return;
    // Without a helix it is unsigned, so that a negative row also becomes the last row, which is zero.
    auto clamped = [&](int row) { return IS_HELIX ? min(max(row, 0), rows - 1) : int(min(unsigned(row), unsigned(rows - 1))); };

    // An empty asm keeps the compiler from recomputing the address at every use.
    unsigned footprints = __cvta_generic_to_shared(shared);
    asm("" : "+r"(footprints));
    // Four threads share each row of a footprint.
    const int my_column = threadIdx.x % 4 * 2, my_row = threadIdx.x / 4;
    const unsigned my_place = footprints + my_row * ROW_BYTES + my_column * sizeof(uint2);
    auto fetch = [&](int number, unsigned stage) {
        const int4 foot = *(const int4*)&placed[min(number, views - 1)].column;
        if (number < views && my_row < foot.w) {
            const int row = clamped(foot.y + my_row), column = foot.x + my_column;
            const uint2* source = texels + ((number * rows + row) * pitch + column);
            asm("" : "+l"(source));
#pragma unroll
            for (int c = 0; c < PITCH; c += 8) {
                if (c < foot.z - my_column) {
                    copy_ahead(my_place + stage + c * sizeof(uint2), source + c, unsigned(column + c) < pitch);
                }
            }
        }
        end_copies();
    };
    for (int number = 0; number < STAGES - 1; ++number) fetch(number, number * STAGE_BYTES);

    float sum[DEPTH] = {};
    unsigned stage = 0, spent = (STAGES - 1) * STAGE_BYTES;
    for (int group = 0; group < views; group += HALF_SUM) {
        __half2 recent[DEPTH];
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) recent[k] = as_halves(0);
#pragma unroll 1
        for (int number = group; number < min(group + HALF_SUM, views); ++number) {
            const View view = placed[number];
            const float inverse = __fdividef(1, fmaf(view.wx, x, fmaf(view.wy, y, view.w1)));
            const float u = fmaf(view.ux, x, fmaf(view.uy, y, view.u1)) * inverse;
            const float v = fmaf(view.vx, x, fmaf(view.vy, y, view.v1)) * inverse, slope = view.vz * inverse;
            const float whole = floorf(u), weight = inverse * inverse;
            const float right = (u - whole) * weight, left = weight - right;
            auto share_in = [&](int layer) {
                const float4 s = layers[LAYERS * number + layer];
                return fmaf(fmaf(s.w, x, s.z), y, fmaf(s.y, x, s.x));
            };
            await_oldest_copies();
            fetch(number + STAGES - 1, spent);
            if (view.is_staged) {
                const __half2 weights = __floats2half2_rn(left, right);
                // A helix's weights run evenly from those of one layer to those of the next.
                __half2 lower, upper, rise;
                if (IS_HELIX) upper = __hmul2(weights, __float2half2_rn(share_in(0)));
                const unsigned column = footprints + stage + int(whole) * int(sizeof(uint2));
                // Only 10 fractional bits are used. Adding half of the last one rounds them to nearest.
                const unsigned at = __float2uint_rn(v * FIXED_ONE) + HALF_UNIT;
                const unsigned step = __float2uint_rn(slope * FIXED_ONE);
#pragma unroll
                for (int k = 0; k < DEPTH; k += 2) {
                    // Two voxels' rows share a word, so that one instruction serves both.
                    const int near = k % STRIDE;
                    if (IS_HELIX && near == 0) {
                        lower = upper, upper = __hmul2(weights, __float2half2_rn(share_in(k / STRIDE + 1)));
                        rise = __hsub2(upper, lower);
                    }
                    const unsigned ahead = (k - near) * step + HALF_UNIT;
                    const unsigned both = tops(at + near * step, at + (near + 1) * step) + (k == near ? 0 : tops(ahead, ahead));
                    const __half2 fractions = as_halves(both & 0x03ff03ff);
#pragma unroll
                    for (int n = 0; n < 2; ++n) {
                        // The top byte of each 16 bits is four times the row. One __dp4a picks that
                        // byte, multiplies it by ROW_BYTES / 4, and adds the column's address.
                        const uint2 texel = load_texel(__dp4a(both & 0xfc00fc00, ROW_BYTES / 4 << (8 + 16 * n), column));
                        const __half2 fraction = n ? __high2half2(fractions) : __low2half2(fractions);
                        const __half2 value = __hfma2(fraction, as_halves(texel.y), as_halves(texel.x));
                        const __half2 part = as_halves(0x01000100u * (EIGHTHS >> 8 * (near + n) & 0xff));
                        const __half2 own = !IS_HELIX ? weights : near + n ? __hfma2(rise, part, lower) : lower;
                        recent[k + n] = __hfma2(value, own, recent[k + n]);
                    }
                }
            } else if (view.is_direct && inverse > 0 && whole >= -BORDER && whole < pitch - BORDER) {
                const uint2* column = texels + number * rows * pitch + int(whole) + BORDER;
#pragma unroll
                for (int k = 0; k < DEPTH; ++k) {
                    const float at = v + k * slope, row = floorf(at), fraction = (at - row) / STEP_GAIN;
                    const uint2 texel = column[clamped(int(row) - top) * pitch];
                    const float2 here = __half22float2(as_halves(texel.x)), step = __half22float2(as_halves(texel.y));
                    const float part = k % STRIDE / float(STRIDE);
                    const float share = IS_HELIX ? (1 - part) * share_in(k / STRIDE) + part * share_in(k / STRIDE + 1) : 1;
                    sum[k] += share * (left * (here.x + fraction * step.x) + right * (here.y + fraction * step.y));
                }
            }
            spent = stage;
            stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
        }
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) sum[k] += __low2float(recent[k]) + __high2float(recent[k]);
    }

    const int i = tile_x + int(x), j = tile_y + int(y);
    if (i < x0 || i >= x0 + breadth || j < y0 || j >= y0 + height) return;
    const float unscale = 1 / scale_for(*largest);
    const long long area = height * breadth;
    float* voxel = volume + (tile_z - z0) * area + (j - y0) * breadth + (i - x0);
    const int k_low = z0 - tile_z, k_high = z0 + depth - tile_z;
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
        // One thread owns the voxel; atomicAdd only avoids waiting for the old value to load.
        if (k >= k_low && k < k_high) atomicAdd(voxel + k * area, unscale * sum[k]);
    }
}

// A flat tile has fewer sums, which leaves registers for a third thread block.
extern "C" __global__ void __launch_bounds__(THREADS, DEPTH < 32 ? 3 : 2) back_project(
    const uint2* __restrict__ texels, float* __restrict__ volume, const float4* __restrict__ matrices,
    const float* largest, long long view_count, long long first, long long texel_rows, long long texel_pitch,
    long long x0, long long y0, long long z0, long long breadth, long long height, long long depth) {
    sum_views<false>(texels, volume, matrices, nullptr, largest, view_count, first, texel_rows, texel_pitch,
                     x0, y0, z0, breadth, height, depth);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) back_project_helix(
    const uint2* __restrict__ texels, float* __restrict__ volume, const float4* __restrict__ matrices,
    const float* shares, const float* largest, long long view_count, long long first, long long texel_rows,
    long long texel_pitch, long long x0, long long y0, long long z0, long long breadth, long long height,
    long long depth) {
    sum_views<true>(texels, volume, matrices, shares, largest, view_count, first, texel_rows, texel_pitch,
                    x0, y0, z0, breadth, height, depth);
}
