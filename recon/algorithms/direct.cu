// Parallel-beam back-projection with linear interpolation, eight slices at a time.
//
// Layout: `filtered` is (views, 2, width, 4): two groups of four slices, interleaved so that one
// column position serves all slices. `volume` is (slices, height, breadth). `lines` is (views, 3):
// the voxel at [y, x] projects onto the column dot(line, (x, y, 1)), which lies inside the row.
// Threads: a thread has 2 x 2 voxels of every slice, a warp 4 x 8 threads, and a thread block
// SIDE x SIDE voxels. The kernel is limited by its loads, and a thread's four voxels can share the
// same four columns. The column of the block's corner is computed in double, once per view, so that
// float is precise enough for the offsets from it.

constexpr int SIDE = 32, THREADS = 256, SLICES = 8, TAPS = 4;

extern "C" __global__ void __launch_bounds__(THREADS) back_project(
    const float4* __restrict__ filtered, float* __restrict__ volume, const double* __restrict__ lines,
    long long views, long long width, long long slices, long long height, long long breadth) {
    __shared__ float4 placed[THREADS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int x0 = blockIdx.x * SIDE, y0 = blockIdx.y * SIDE;
    // The cache serves eight lanes at a time, so their voxels lie close together.
    const int dx = warp % 4 * 8 + lane % 4 * 2, dy = warp / 4 * 16 + lane / 4 * 2;
    const float last = width - TAPS;
    float sum[4][SLICES] = {};
    for (int first = 0; first < views; first += THREADS) {
        const int count = min(THREADS, int(views) - first);
        __syncthreads();
        if (threadIdx.x < count) {
            const double* line = lines + 3 * (first + threadIdx.x);
            const double corner = line[0] * x0 + line[1] * y0 + line[2], whole = floor(corner);
            placed[threadIdx.x] = make_float4(line[0], line[1], corner - whole, whole);
        }
        __syncthreads();
        const float4* row = filtered + 2 * first * width;
        for (int n = 0; n < count; ++n, row += 2 * width) {
            const float4 line = placed[n];
            const float own = line.x * dx + line.y * dy + line.z;
            // Voxels beyond the volume's edge may land beyond the row's.
            const float lowest = floorf(own + fminf(line.x, 0) + fminf(line.y, 0)) + line.w;
            const float column = fminf(fmaxf(lowest, 0), last), at = own - (column - line.w);
            const float4* taps = row + int(column);
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap) {
                const float4 a = taps[tap], b = taps[width + tap];
                const float values[SLICES] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
                for (int voxel = 0; voxel < 4; ++voxel) {
                    const float place = at + (voxel & 1 ? line.x : 0) + (voxel & 2 ? line.y : 0);
                    const float weight = __saturatef(1 - fabsf(place - tap));
#pragma unroll
                    for (int slice = 0; slice < SLICES; ++slice) sum[voxel][slice] += weight * values[slice];
                }
            }
        }
    }
#pragma unroll
    for (int voxel = 0; voxel < 4; ++voxel) {
        const int x = x0 + dx + voxel % 2, y = y0 + dy + voxel / 2;
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
            if (x < breadth && y < height && slice < slices) volume[(slice * height + y) * breadth + x] = sum[voxel][slice];
        }
    }
}
