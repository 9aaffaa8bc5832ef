// Convolves each column down the rows, with its own filter taps. Edge rows repeat outwards.
//
// Layout: `block` is (frames, rows, columns). `out` is (frames, kept, columns), for the rows from
// `first` on. `taps` is (lags, columns), from lag -margin on, padded with zeros to a multiple of RUN.
// Threads: a thread computes RUN rows of one column. It slides a window of RUN inputs down in
// registers, so each input and tap is loaded once for RUN products. blockIdx.x is the frame,
// blockIdx.y a range of columns, and blockIdx.z a run of rows.

constexpr int RUN = 16;

extern "C" __global__ void convolve_rows(
    const float* __restrict__ block, float* __restrict__ out, const float* __restrict__ taps,
    long long rows, long long columns, long long first, long long kept, long long margin,
    long long lags) {
    const int c = blockIdx.y * blockDim.x + threadIdx.x, run = blockIdx.z * RUN;
    if (c >= columns) return;
    const float* column = block + blockIdx.x * rows * columns + c;
    const int top = first + run - margin, last = rows - 1;
    auto input = [&](int n) { return column[min(max(top + n, 0), last) * columns]; };
    float window[RUN], sums[RUN] = {};
#pragma unroll
    for (int k = 0; k < RUN; ++k) window[k] = input(k);
    for (int lag = 0; lag < lags; lag += RUN) {
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
            const float tap = taps[(lag + j) * columns + c];
#pragma unroll
            for (int k = 0; k < RUN; ++k) sums[k] += tap * window[(k + j) % RUN];
            window[j] = input(lag + j + RUN);
        }
    }
#pragma unroll
    for (int k = 0; k < RUN; ++k) {
        if (run + k < kept) out[(blockIdx.x * kept + run + k) * columns + c] = sums[k];
    }
}
