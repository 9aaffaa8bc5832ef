// Fourier gridding: `grid_spectra` interpolates the projections' spectra, which lie on lines through
// the origin, onto a square grid. After an inverse FFT, `crop` cuts the slices out of the grids.
//
// Sample k of a view lies at k times that view's step. It contributes to the grid points within
// RADIUS along both axes, weighted by the "exponential of semicircle" window (Barnett et al. 2019).
//
// Layout: `spectra` is (pairs, views, length) and `grids` is (pairs, size, size), both complex and in
// FFT order. A pair is two slices, as the real and the imaginary part.
// Threads: a warp has a tile of 8 x 4 grid points, and a lane one point for all pairs, so each weight
// is computed once and no atomics are needed. The warp walks along every line that crosses its tile,
// and passes the samples and their weights through shared memory. Near the origin all lines cross,
// so there a whole thread block shares one tile, and its warps divide the views among them. Those
// blocks are launched first, since they take longest.

constexpr int PAIRS = 8, WARPS = 8, TILE_X = 8, TILE_Y = 4, CHUNK = 16;
constexpr float RADIUS = 3.0f, PI = 3.14159265358979f;

// Lines are sorted by their direction, modulo pi. The steps are in grid points.
struct Line { double step_x, step_y; float inverse_x, inverse_y, phase; int view; };

struct Problem {
    const float2* spectra;
    const float2* response;
    const Line* lines;
    // For equal bins of direction from -pi to 2 pi: how many lines lie before the bin.
    const int* before;
    int pairs, views, length, bins;
    float beta;
};

// A warp's next samples and weights, in shared memory. The rows are padded to avoid bank conflicts.
struct Stage {
    float4 values[CHUNK][PAIRS / 2 + 1];
    alignas(16) float across[TILE_X][CHUNK + 4], down[TILE_Y][CHUNK + 4];
};

__device__ float2 times(float2 a, float2 b) {
    return make_float2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

// The window at this fraction of its radius. Beyond 1 the root is NaN, which saturates to zero.
__device__ float weight(float distance, float exponent) {
    float root;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(1 - distance * distance));
    return __saturatef(exp2f(fmaf(exponent, root, -exponent)));
}

// Adds to `sum` the lines that cross the tile whose corner is (x0, y0): from line `skip` on, every
// `stride`th.
__device__ __forceinline__ void gather(
    const Problem& p, int x0, int y0, int skip, int stride, Stage& stage, float2 (&sum)[PAIRS]) {
    const int lane = threadIdx.x % 32;
    const float cx = x0 + 0.5f * (TILE_X - 1), cy = y0 + 0.5f * (TILE_Y - 1);
    const float reach = hypotf(0.5f * (TILE_X - 1) + RADIUS, 0.5f * (TILE_Y - 1) + RADIUS);
    const float distance = hypotf(cx, cy);
    int first = 0, count = p.views;
    if (distance > 1.1f * reach) {
        const float angle = atan2f(cy, cx), middle = angle < 0 ? angle + 2 * PI : angle + PI;
        const float half = asinf(reach / distance) + 1e-5f, per_radian = p.bins / PI;
        first = p.before[int((middle - half) * per_radian)];
        count = min(p.before[int((middle + half) * per_radian) + 1] - first, p.views);
    }
    const float most = (p.length - 1) / 2, exponent = p.beta * 1.44269504f;
    for (int n = skip; n < count; n += stride) {
        const Line line = p.lines[(first + n) % p.views];
        const float xa = (x0 - RADIUS) * line.inverse_x, xb = (x0 + TILE_X - 1 + RADIUS) * line.inverse_x;
        const float ya = (y0 - RADIUS) * line.inverse_y, yb = (y0 + TILE_Y - 1 + RADIUS) * line.inverse_y;
        const float low = fmaxf(fmaxf(fminf(xa, xb), fminf(ya, yb)), -most);
        const float high = fminf(fminf(fmaxf(xa, xb), fmaxf(ya, yb)), most);
        if (low > high) continue;
        const int last = floorf(high);
        for (int k0 = ceilf(low); k0 <= last; k0 += CHUNK) {
            const int k = k0 + lane % CHUNK;
            __syncwarp();
            // Samples past the last are staged as zeros, so that they can be summed in fours.
            const int index = k > last ? 0 : k < 0 ? k + p.length : k, pairs = k > last ? 0 : p.pairs;
            float2 turn;
            __sincosf(k * line.phase, &turn.y, &turn.x);
            const float2 factor = times(p.response[index], turn);
            const long long pitch = (long long)p.views * p.length;
            const float2* sample = p.spectra + (long long)line.view * p.length + index;
#pragma unroll
            for (int i = 0; i < PAIRS / 4; ++i) {
                const int quad = lane / CHUNK + 2 * i;
                const float2 zero = make_float2(0, 0);
                const float2 a = times(factor, 2 * quad < pairs ? __ldg(sample + 2 * quad * pitch) : zero);
                const float2 b = times(factor, 2 * quad + 1 < pairs ? __ldg(sample + (2 * quad + 1) * pitch) : zero);
                stage.values[lane % CHUNK][quad] = make_float4(a.x, a.y, b.x, b.y);
            }
            // Positions reach thousands, so the offset from the tile is taken in double.
            const int column = lane / CHUNK * TILE_X / 2, row = lane / CHUNK * TILE_Y / 2;
            const float dx = k * line.step_x - (x0 + column), dy = k * line.step_y - (y0 + row);
#pragma unroll
            for (int i = 0; i < TILE_X / 2; ++i) {
                stage.across[column + i][lane % CHUNK] = weight(fmaf(dx, 1 / RADIUS, -i / RADIUS), exponent);
                if (i < TILE_Y / 2) stage.down[row + i][lane % CHUNK] = weight(fmaf(dy, 1 / RADIUS, -i / RADIUS), exponent);
            }
            __syncwarp();
#pragma unroll
            for (int s = 0; s < CHUNK; s += 4) {
                if (s > last - k0) break;
                const float4 x = *(const float4*)&stage.across[lane % TILE_X][s];
                const float4 y = *(const float4*)&stage.down[lane / TILE_X][s];
                const float weights[4] = {x.x * y.x, x.y * y.y, x.z * y.z, x.w * y.w};
#pragma unroll
                for (int i = 0; i < 4; ++i) {
#pragma unroll
                    for (int quad = 0; quad < PAIRS / 2; ++quad) {
                        const float4 value = stage.values[s + i][quad];
                        sum[2 * quad].x += weights[i] * value.x;
                        sum[2 * quad].y += weights[i] * value.y;
                        sum[2 * quad + 1].x += weights[i] * value.z;
                        sum[2 * quad + 1].y += weights[i] * value.w;
                    }
                }
            }
        }
    }
}

// `core_size` is the half-width of the square around the origin in which a block shares one tile.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 3) grid_spectra(
    const float2* spectra, float2* grids, const float2* response, const Line* lines,
    const int* before, long long pairs, long long views, long long length, long long bins,
    long long grid_size, long long core_size, float beta) {
    __shared__ Stage stages[WARPS];
    __shared__ float2 partial[WARPS][PAIRS][32];
    const Problem p{spectra, response, lines, before, int(pairs), int(views), int(length), int(bins), beta};
    const int size = grid_size, core = core_size, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int core_across = 2 * core / TILE_X, core_blocks = core_across * (2 * core / TILE_Y);
    const bool is_shared = blockIdx.x < core_blocks;
    int x0, y0;
    if (is_shared) {
        x0 = int(blockIdx.x) % core_across * TILE_X - core;
        y0 = int(blockIdx.x) / core_across * TILE_Y - core;
    } else {
        // A block has 4 x 2 tiles. Rows of blocks go outwards from the origin, slowest first.
        const int block = blockIdx.x - core_blocks, across = size / (4 * TILE_X), row = block / across;
        x0 = (block % across * 4 + warp % 4) * TILE_X - size / 2;
        y0 = ((row % 2 ? -(row + 1) / 2 : row / 2) * 2 + warp / 4) * TILE_Y;
        if (x0 >= -core && x0 < core && y0 >= -core && y0 < core) return;
    }

    float2 sum[PAIRS] = {};
    // The grid is periodic: near an edge, a tile also takes samples from beyond the opposite one.
#pragma unroll 1
    for (int image = 0; image < 4; ++image) {
        const int x = x0 + (image & 1 ? (x0 < 0 ? size : -size) : 0);
        const int y = y0 + (image & 2 ? (y0 < 0 ? size : -size) : 0);
        const float near_x = fmaxf(fmaxf(x, -x - (TILE_X - 1)) - RADIUS, 0);
        const float near_y = fmaxf(fmaxf(y, -y - (TILE_Y - 1)) - RADIUS, 0);
        if (near_x * near_x + near_y * near_y > 0.25f * size * size) continue;
        gather(p, x, y, is_shared ? warp : 0, is_shared ? WARPS : 1, stages[warp], sum);
    }
    if (is_shared) {
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) partial[warp][pair][lane] = sum[pair];
        __syncthreads();
        if (warp) return;
        for (int other = 1; other < WARPS; ++other) {
#pragma unroll
            for (int pair = 0; pair < PAIRS; ++pair) {
                sum[pair].x += partial[other][pair][lane].x;
                sum[pair].y += partial[other][pair][lane].y;
            }
        }
    }

    // Alternating signs move the image's origin to the middle of the transformed grid.
    const int x = x0 + lane % TILE_X, y = y0 + lane / TILE_X;
    const float sign = (x + y) & 1 ? -1 : 1;
    float2* point = grids + (y < 0 ? y + size : y) * grid_size + (x < 0 ? x + size : x);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
        if (pair < pairs) {
            point[pair * grid_size * grid_size] = make_float2(sign * sum[pair].x, sign * sum[pair].y);
        }
    }
}

// Cuts the slices out of the transformed grids, from (`top`, `left`), and undoes the window's taper.
// A pair's real part is its first slice. blockIdx.x is a row of `volume`, and blockIdx.y a pair.
extern "C" __global__ void crop(
    const float2* __restrict__ grids, float* __restrict__ volume, const float* __restrict__ down,
    const float* __restrict__ across, long long size, long long top, long long left, long long slices,
    long long height, long long breadth) {
    const float2* source = grids + (blockIdx.y * size + top + blockIdx.x) * size + left;
    float* target = volume + (2 * blockIdx.y * height + blockIdx.x) * breadth;
#pragma unroll 4
    for (int x = threadIdx.x; x < breadth; x += blockDim.x) {
        const float2 value = source[x];
        const float gain = down[blockIdx.x] * across[x];
        target[x] = gain * value.x;
        if (2 * blockIdx.y + 1 < slices) target[height * breadth + x] = gain * value.y;
    }
}
