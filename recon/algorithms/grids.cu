// The steps around the second pass of a 2-D transform. With `is_back`, each copies the other way.
//
// Layout: `grids` is (pairs, size, size) and `turned` is (pairs, breadth, size), both complex, and
// `size` is a multiple of 32. `volume` is (slices, height, breadth); a pair's real part is its first slice.
// Threads: a thread block of 32 x 8 passes a tile of 32 x 32 through shared memory, so that both its
// reads and its writes are of neighbours. blockIdx is the tile's x and y, and the pair.

// Calls `write(x, y, read(x, y))` for the tile's points. Lanes run along x for one, and along y for the other.
template <bool READS_ALONG_X, class Read, class Write>
__device__ __forceinline__ void through_tile(int breadth, int height, Read read, Write write) {
    __shared__ float2 tile[32][33];
    const int x0 = 32 * blockIdx.x, y0 = 32 * blockIdx.y, lane = threadIdx.x;
    float2 values[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        const int n = 8 * step + threadIdx.y, x = x0 + (READS_ALONG_X ? lane : n), y = y0 + (READS_ALONG_X ? n : lane);
        values[step] = read(min(x, breadth - 1), min(y, height - 1));
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) tile[8 * step + threadIdx.y][lane] = values[step];
    __syncthreads();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
        const int n = 8 * step + threadIdx.y, x = x0 + (READS_ALONG_X ? n : lane), y = y0 + (READS_ALONG_X ? lane : n);
        if (x < breadth && y < height) write(x, y, tile[lane][n]);
    }
}

// Turns the grids' columns, from `left` on, into the rows of `turned`.
extern "C" __global__ void turn(float2* grids, float2* turned, long long size, int left, int breadth, int is_back) {
    grids += blockIdx.z * size * size + left, turned += blockIdx.z * size * breadth;
    if (is_back) {
        through_tile<false>(breadth, size, [&](int x, int y) { return turned[x * size + y]; },
                            [&](int x, int y, float2 value) { grids[y * size + x] = value; });
    } else {
        through_tile<true>(breadth, size, [&](int x, int y) { return grids[y * size + x]; },
                           [&](int x, int y, float2 value) { turned[x * size + y] = value; });
    }
}

// Cuts the slices out of `turned`, from row `top` on, and multiplies them by their gains.
extern "C" __global__ void crop(
    float2* turned, float* volume, const float* __restrict__ down, const float* __restrict__ across,
    long long size, int top, int slices, long long height, long long breadth, int is_back) {
    const bool has_second = 2 * blockIdx.z + 1 < slices;
    float *first = volume + 2 * blockIdx.z * height * breadth, *second = first + height * breadth;
    turned += blockIdx.z * size * breadth + top;
    const auto gained = [&](int x, int y, float2 value) {
        const float gain = __ldg(down + y) * __ldg(across + x);
        return make_float2(gain * value.x, gain * value.y);
    };
    if (is_back) {
        through_tile<true>(
            breadth, height,
            [&](int x, int y) { return make_float2(first[y * breadth + x], has_second ? second[y * breadth + x] : 0); },
            [&](int x, int y, float2 value) { turned[x * size + y] = gained(x, y, value); });
    } else {
        through_tile<false>(
            breadth, height, [&](int x, int y) { return gained(x, y, turned[x * size + y]); },
            [&](int x, int y, float2 value) {
                first[y * breadth + x] = value.x;
                if (has_second) second[y * breadth + x] = value.y;
            });
    }
}
