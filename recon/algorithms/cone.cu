// Cone-beam back-projection in float32, for any projection matrices.
//
// A view's matrix takes a voxel's (x, y, z, 1) to w * (column, row, 1). The filtered view is
// interpolated there, divided by w squared, and added to the voxel. The detector's top and bottom
// rows are repeated once; beyond that, and beside the detector, values are zero.
//
// Layout: `band` is (capacity, views, width), a ring buffer in which detector row r is at
// r % capacity. It holds the rows `first` to `last`, inclusive. `matrices` is (view_count, 3, 4),
// for the views from `first_view` on. `volume` is (depth, height, breadth), from voxel (x0, y0, z0).
// Threads: a thread has DEPTH voxels above each other, a warp 8 x 4 such columns, and a thread block
// SIDE x SIDE.

constexpr int SIDE = 16, DEPTH = 8;

// Copies filtered lines, packed as in pack.cu, to the band's rows from `first` on, and raises `largest`
// to their largest magnitude. blockIdx.x is the view and blockIdx.y the pair of rows.
extern "C" __global__ void store(
    const float2* __restrict__ lines, float* __restrict__ band, float* largest, int length, int width,
    int capacity, int first, int rows) {
    const long long views = gridDim.x, view = blockIdx.x;
    const int row = 2 * blockIdx.y;
    const float2* line = lines + (blockIdx.y * views + view) * length;
    float* even = band + ((first + row) % capacity * views + view) * width;
    float* odd = band + ((first + row + 1) % capacity * views + view) * width;
    float most = 0;
    for (int n = threadIdx.x; n < width; n += blockDim.x) {
        const float2 value = line[n];
        even[n] = value.x, most = fmaxf(most, fabsf(value.x));
        if (row + 1 < rows) odd[n] = value.y, most = fmaxf(most, fabsf(value.y));
    }
    for (int apart = 16; apart; apart /= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, apart));
    // Floats that are not negative have the order of their bits.
    if (threadIdx.x % 32 == 0 && most > *largest) atomicMax((int*)largest, __float_as_int(most));
}

extern "C" __global__ void __launch_bounds__(SIDE * SIDE) back_project(
    const float* __restrict__ band, float* __restrict__ volume, const float4* __restrict__ matrices,
    long long capacity, long long views, long long width, long long first, long long last,
    long long x0, long long y0, long long z0, long long breadth, long long height, long long depth,
    long long first_view, long long view_count) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int i = blockIdx.x * SIDE + warp % 2 * 8 + lane % 8;
    const int j = blockIdx.y * SIDE + warp / 2 * 4 + lane / 8, k0 = blockIdx.z * DEPTH;
    if (i >= breadth || j >= height) return;
    const float x = x0 + i, y = y0 + j;
    const int top = first, bottom = last, columns = width, rows = capacity, turn = first - first % capacity;
    auto line_of = [&](int row) {
        const int slot = min(max(row, top), bottom) - turn;
        return (slot < rows ? slot : slot - rows) * views * width;
    };
    float sum[DEPTH] = {};
    for (int view = 0; view < view_count; ++view) {
        const float4 a = matrices[3 * view], b = matrices[3 * view + 1], c = matrices[3 * view + 2];
        const float u0 = a.x * x + a.y * y + a.w, v0 = b.x * x + b.y * y + b.w, w0 = c.x * x + c.y * y + c.w;
        const float* frame = band + (first_view + view) * width;
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
            const float z = z0 + k0 + k, inverse = __frcp_rn(w0 + c.z * z);
            const float u = (u0 + a.z * z) * inverse, v = (v0 + b.z * z) * inverse;
            if (k0 + k >= depth || !(u > -1 && u < columns && v > top - 2 && v < bottom + 2)) continue;
            const int column = floorf(u), row = floorf(v);
            const float right = column + 1 < columns ? u - column : 0, left = column >= 0 ? column + 1 - u : 0;
            const float below = row <= bottom ? v - row : 0, above = row >= top - 1 ? row + 1 - v : 0;
            const float *upper = frame + line_of(row), *lower = frame + line_of(row + 1);
            const int p = max(column, 0), q = min(column + 1, columns - 1);
            sum[k] += inverse * inverse * (above * (left * upper[p] + right * upper[q]) +
                                           below * (left * lower[p] + right * lower[q]));
        }
    }
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
        if (k0 + k < depth) volume[((k0 + k) * height + j) * breadth + i] += sum[k];
    }
}
