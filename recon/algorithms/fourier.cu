// Fourier gridding: `grid_spectra` interpolates the projections' spectra, which lie on lines through
// the origin, onto a square grid.
//
// Sample k of a view lies at k times that view's step. It contributes to the grid points within
// RADIUS along both axes, weighted by the "exponential of semicircle" window (Barnett et al. 2019).
//
// Layout: `spectra` is (pairs, views, length) and `grids` is (pairs, size, size), both complex and in
// FFT order. A pair is two slices, as the real and the imaginary part.
// Threads: a warp has a tile of 8 x 4 grid points for all pairs, so each weight is computed once and no
// atomics are needed. Each lane puts one of the samples that reach the tile in shared memory, with its
// weights. Then each lane adds all of those to its own 4 points and 2 pairs. Near the origin all lines
// cross, so there a whole thread block shares one tile, and its warps divide the views among them.
// Those blocks are launched first, since they take longest.

constexpr int PAIRS = 8, WARPS = 4, TILE_X = 8, TILE_Y = 4;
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

// Its values two pairs at a time, and its weights four points at a time. The padding avoids bank conflicts.
struct Sample { float4 values[PAIRS / 2], weights[TILE_X * TILE_Y / 4], padding; };

// Which of those a lane adds up. Lanes that read the same are close enough to be served together.
__device__ int own_values() { return threadIdx.x % 2 + threadIdx.x % 32 / 16 * 2; }
__device__ int own_weights() { return threadIdx.x % 16 / 2; }

__device__ float2 times(float2 a, float2 b) {
    return make_float2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

// The window at this fraction of its radius. Beyond 1 the root is NaN, which saturates to zero.
__device__ float weight(float distance, float exponent) {
    float root, power;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(1 - distance * distance));
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(fmaf(exponent, root, -exponent)));
    return __saturatef(power);
}

// Sample `k` of a line, for the tile whose corner is (x0, y0). It is zero unless `is_there`.
__device__ __forceinline__ void stage(
    const Problem& p, const Line& line, int k, bool is_there, int x0, int y0, Sample& sample) {
    const int index = !is_there ? 0 : k < 0 ? k + p.length : k, pairs = is_there ? p.pairs : 0;
    const long long pitch = (long long)p.views * p.length;
    const float2* source = p.spectra + (long long)line.view * p.length + index;
    float2 values[PAIRS];
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) values[pair] = pair < pairs ? __ldg(source + pair * pitch) : make_float2(0, 0);
    const float2 response = __ldg(p.response + index);

    // Positions reach thousands, so the offset from the tile is taken in double.
    const float dx = k * line.step_x - x0, dy = k * line.step_y - y0, exponent = p.beta * 1.44269504f;
    float across[TILE_X];
#pragma unroll
    for (int x = 0; x < TILE_X; ++x) across[x] = weight(fmaf(dx, 1 / RADIUS, -x / RADIUS), exponent);
#pragma unroll
    for (int n = 0; n < 2 * TILE_Y; ++n) {
        const float down = weight(fmaf(dy, 1 / RADIUS, -(n / 2) / RADIUS), exponent), *four = across + n % 2 * 4;
        sample.weights[n] = make_float4(down * four[0], down * four[1], down * four[2], down * four[3]);
    }

    float2 turn;
    __sincosf(k * line.phase, &turn.y, &turn.x);
    const float2 factor = times(response, turn);
#pragma unroll
    for (int n = 0; n < PAIRS / 2; ++n) {
        const float2 a = times(factor, values[2 * n]), b = times(factor, values[2 * n + 1]);
        sample.values[n] = make_float4(a.x, a.y, b.x, b.y);
    }
}

__device__ __forceinline__ void add_samples(const Sample* samples, int count, float4 (&sums)[4]) {
#pragma unroll
    for (int s = 0; s < 32; ++s) {
        if (s % 4 == 0 && s >= count) break;
        const float4 value = samples[s].values[own_values()], four = samples[s].weights[own_weights()];
        const float weights[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            sums[n].x += weights[n] * value.x, sums[n].y += weights[n] * value.y;
            sums[n].z += weights[n] * value.z, sums[n].w += weights[n] * value.w;
        }
    }
}

// Adds to `sums` the lines that cross the tile whose corner is (x0, y0): from line `skip` on, every
// `stride`th.
__device__ __forceinline__ void gather(
    const Problem& p, int x0, int y0, int skip, int stride, Sample* samples, float4 (&sums)[4]) {
    const int lane = threadIdx.x % 32;
    const float cx = x0 + 0.5f * (TILE_X - 1), cy = y0 + 0.5f * (TILE_Y - 1);
    const float reach = hypotf(0.5f * (TILE_X - 1) + RADIUS, 0.5f * (TILE_Y - 1) + RADIUS);
    const float distance = hypotf(cx, cy), most = (p.length - 1) / 2;
    int first = 0, count = p.views;
    if (distance > 1.1f * reach) {
        const float angle = atan2f(cy, cx), middle = angle < 0 ? angle + 2 * PI : angle + PI;
        const float half = asinf(reach / distance) + 1e-5f, per_radian = p.bins / PI;
        first = p.before[int((middle - half) * per_radian)];
        count = min(p.before[int((middle + half) * per_radian) + 1] - first, p.views);
    }
    for (int n = skip; n < count; n += 32 * stride) {
        // Each lane finds which samples of one line reach the tile.
        const int own = n + lane * stride, number = (first + own) % p.views;
        const float inverse_x = p.lines[number].inverse_x, inverse_y = p.lines[number].inverse_y;
        const float xa = (x0 - RADIUS) * inverse_x, xb = (x0 + TILE_X - 1 + RADIUS) * inverse_x;
        const float ya = (y0 - RADIUS) * inverse_y, yb = (y0 + TILE_Y - 1 + RADIUS) * inverse_y;
        const float low = fmaxf(fmaxf(fminf(xa, xb), fminf(ya, yb)), -most);
        const float high = fminf(fminf(fmaxf(xa, xb), fmaxf(ya, yb)), most);
        // Those of all 32 lines are counted through, so that no lane is idle.
        int end = own < count && low <= high ? floorf(high) + 1 - ceilf(low) : 0;
        for (int apart = 1; apart < 32; apart *= 2) {
            const int earlier = __shfl_sync(~0u, end, lane - apart & 31);
            end += lane >= apart ? earlier : 0;
        }
        const int total = __shfl_sync(~0u, end, 31), to_k = int(floorf(fmaxf(high, -most))) + 1 - end;
        for (int done = 0; done < total; done += 32) {
            int holder = 0;
            for (int step = 16; step; step /= 2) holder += __shfl_sync(~0u, end, holder + step - 1) <= done + lane ? step : 0;
            const int k = done + lane + __shfl_sync(~0u, to_k, holder);
            stage(p, p.lines[__shfl_sync(~0u, number, holder)], k, done + lane < total, x0, y0, samples[lane]);
            __syncwarp();
            add_samples(samples, total - done, sums);
            __syncwarp();
        }
    }
}

// `core_size` is the half-width of the square around the origin in which a block shares one tile.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 6) grid_spectra(
    const float2* spectra, float2* grids, const float2* response, const Line* lines,
    const int* before, long long pairs, long long views, long long length, long long bins,
    long long grid_size, long long core_size, float beta) {
    __shared__ Sample samples[WARPS][32];
    const Problem p{spectra, response, lines, before, int(pairs), int(views), int(length), int(bins), beta};
    const int size = grid_size, core = core_size, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int core_across = 2 * core / TILE_X, core_blocks = core_across * (2 * core / TILE_Y);
    const bool is_shared = blockIdx.x < core_blocks;
    int x0, y0;
    if (is_shared) {
        x0 = int(blockIdx.x) % core_across * TILE_X - core;
        y0 = int(blockIdx.x) / core_across * TILE_Y - core;
    } else {
        // A block has 2 x 2 tiles. Rows of blocks go outwards from the origin, slowest first.
        const int block = blockIdx.x - core_blocks, across = size / (2 * TILE_X), row = block / across;
        x0 = (block % across * 2 + warp % 2) * TILE_X - size / 2;
        y0 = ((row % 2 ? -(row + 1) / 2 : row / 2) * 2 + warp / 2) * TILE_Y;
        if (x0 >= -core && x0 < core && y0 >= -core && y0 < core) return;
    }

    float4 sums[4] = {};
    // The grid is periodic: near an edge, a tile also takes samples from beyond the opposite one.
#pragma unroll 1
    for (int image = 0; image < 4; ++image) {
        const int x = x0 + (image & 1 ? (x0 < 0 ? size : -size) : 0);
        const int y = y0 + (image & 2 ? (y0 < 0 ? size : -size) : 0);
        const float near_x = fmaxf(fmaxf(x, -x - (TILE_X - 1)) - RADIUS, 0);
        const float near_y = fmaxf(fmaxf(y, -y - (TILE_Y - 1)) - RADIUS, 0);
        if (near_x * near_x + near_y * near_y > 0.25f * size * size) continue;
        gather(p, x, y, is_shared ? warp : 0, is_shared ? WARPS : 1, samples[warp], sums);
    }
    if (is_shared) {
#pragma unroll
        for (int n = 0; n < 4; ++n) samples[warp][lane].values[n] = sums[n];
        __syncthreads();
        if (warp) return;
        for (int other = 1; other < WARPS; ++other) {
#pragma unroll
            for (int n = 0; n < 4; ++n) {
                const float4 more = samples[other][lane].values[n];
                sums[n].x += more.x, sums[n].y += more.y, sums[n].z += more.z, sums[n].w += more.w;
            }
        }
    }

    // Alternating signs move the image's origin to the middle of the transformed grid.
    const int x = x0 + own_weights() % 2 * 4, y = y0 + own_weights() / 2, pair = 2 * own_values();
    const float sign = y & 1 ? -1 : 1;
    float4* first = (float4*)(grids + (pair * grid_size + (y < 0 ? y + size : y)) * grid_size + (x < 0 ? x + size : x));
    float4* second = first + grid_size * grid_size / 2;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
        const float4 even = sums[2 * n], odd = sums[2 * n + 1];
        if (pair < pairs) first[n] = make_float4(sign * even.x, sign * even.y, -sign * odd.x, -sign * odd.y);
        if (pair + 1 < pairs) second[n] = make_float4(sign * even.z, sign * even.w, -sign * odd.z, -sign * odd.w);
    }
}
