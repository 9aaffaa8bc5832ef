// Parallel-beam back-projection with linear interpolation, eight slices at a time.
//
// `filtered` is (views, width, 8), so that one position serves all slices. `lines` is (views, 3):
// the column of a view's filtered row is lines . (x, y, 1) for the voxel at [y, x] of `volume`,
// which is (slices, height, breadth). Every such column lies inside the row.
// A thread has one voxel of every slice, and a warp a patch of 8 x 4. The block's corner is placed
// in double, once per view, so that float is exact enough for the rest.

constexpr int SIDE = 16, THREADS = SIDE * SIDE, SLICES = 8;

extern "C" __global__ void __launch_bounds__(THREADS) back_project(
    const float4* __restrict__ filtered, float* __restrict__ volume, const double* __restrict__ lines,
    long long views, long long width, long long slices, long long height, long long breadth) {
    __shared__ float4 placed[THREADS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int x0 = blockIdx.x * SIDE, y0 = blockIdx.y * SIDE;
    const int x = x0 + warp % 2 * 8 + lane % 8, y = y0 + warp / 2 * 4 + lane / 8;
    const float dx = min(x, int(breadth) - 1) - x0, dy = min(y, int(height) - 1) - y0;
    float sum[SLICES] = {};
    for (int first = 0; first < views; first += THREADS) {
        const int count = min(THREADS, int(views) - first);
        __syncthreads();
        if (threadIdx.x < count) {
            const double* line = lines + 3 * (first + threadIdx.x);
            const double corner = line[0] * x0 + line[1] * y0 + line[2], whole = floor(corner);
            placed[threadIdx.x] = make_float4(line[0], line[1], corner - whole, whole);
        }
        __syncthreads();
#pragma unroll 4
        for (int n = 0; n < count; ++n) {
            const float4 line = placed[n];
            const float at = line.x * dx + line.y * dy + line.z, whole = floorf(at);
            const float right = at - whole, left = 1 - right;
            const float4* taps = filtered + 2 * ((first + n) * width + int(whole + line.w));
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float4 a = taps[half], b = taps[2 + half];
                sum[4 * half + 0] += left * a.x + right * b.x;
                sum[4 * half + 1] += left * a.y + right * b.y;
                sum[4 * half + 2] += left * a.z + right * b.z;
                sum[4 * half + 3] += left * a.w + right * b.w;
            }
        }
    }
    if (x >= breadth || y >= height) return;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
        if (slice < slices) volume[(slice * height + y) * breadth + x] = sum[slice];
    }
}
