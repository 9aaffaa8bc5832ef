// The GPU's versions of `unroll` and `average_rows` in resample.py. Edge pixels repeat outwards.
//
// Layout: `block` is (views, rows, columns). `out` is (views, kept, columns), for the rows from `top` on.
// Threads: blockIdx.x is a range of columns, blockIdx.y a row, and blockIdx.z a run of RUN views. A
// thread finds its pixel's sources once, and uses them for each view of the run.

constexpr int RUN = 32;

// The four pixels and weights of a cubic interpolation (Keys 1981).
struct Taps {
    int index[4];
    float weight[4];

    __device__ Taps(double position, int extent) {
        const double whole = floor(position);
        const float t = position - whole;
        weight[0] = ((2 - t) * t - 1) * t / 2, weight[1] = ((3 * t - 5) * t * t + 2) / 2;
        weight[2] = ((4 - 3 * t) * t + 1) * t / 2, weight[3] = (t - 1) * t * t / 2;
        for (int n = 0; n < 4; ++n) index[n] = min(max(int(whole) + n - 1, 0), extent - 1);
    }
};

// The pivot is in the block's own rows and columns.
extern "C" __global__ void unroll(
    const float* __restrict__ block, float* __restrict__ out, int views, int rows, int columns, int top,
    double pivot_row, double pivot_column, double cosine, double sine) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= columns) return;
    const double u = column - pivot_column, v = top + int(blockIdx.y) - pivot_row;
    const Taps down(pivot_row + u * sine + v * cosine, rows), across(pivot_column + u * cosine - v * sine, columns);
    for (long long view = blockIdx.z * RUN; view < min(int(blockIdx.z + 1) * RUN, views); ++view) {
        const float* frame = block + view * rows * columns;
        float sum = 0;
#pragma unroll
        for (int n = 0; n < 16; ++n) {
            sum += down.weight[n / 4] * across.weight[n % 4] * frame[down.index[n / 4] * columns + across.index[n % 4]];
        }
        out[(view * gridDim.y + blockIdx.y) * columns + column] = sum;
    }
}

extern "C" __global__ void average_rows(
    const float* __restrict__ block, float* __restrict__ out, int views, int rows, int columns, int top,
    const float* __restrict__ taps, int count) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, first = top + blockIdx.y - count / 2;
    if (column >= columns) return;
#pragma unroll 4
    for (long long view = blockIdx.z * RUN; view < min(int(blockIdx.z + 1) * RUN, views); ++view) {
        const float* line = block + view * rows * columns + column;
        float sum = 0;
        for (int n = 0; n < count; ++n) sum += taps[n] * line[min(max(first + n, 0), rows - 1) * columns];
        out[(view * gridDim.y + blockIdx.y) * columns + column] = sum;
    }
}
