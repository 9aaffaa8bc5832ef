// The steps of SIRT between its projections, each in one pass. sirt.py has them for the CPU.
//
// Layout: the arrays of a kernel are all of one shape, and contiguous.
// Threads: in `move_volume`, one for each voxel. In `weigh_residuals`, a warp for each line of the data.

#include <cuda_fp16.h>

extern "C" __global__ void move_volume(
    float* __restrict__ volume, const float* __restrict__ update, const float* __restrict__ shares,
    long long count, float lowest) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count) return;
    const float value = volume[at] + update[at] * shares[at];
    // Unlike fmaxf, this lets a NaN through to be noticed.
    volume[at] = value < lowest ? lowest : value;
}

// Turns `shadow` into shares * (measured - shadow). `misfits` gets each line's weighted sum of squares.
extern "C" __global__ void weigh_residuals(
    float* __restrict__ shadow, const float* __restrict__ measured, const __half* __restrict__ weights,
    const float* __restrict__ shares, double* __restrict__ misfits, long long lines, int columns) {
    const long long line = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (line >= lines) return;
    double misfit = 0;
#pragma unroll 4
    for (long long at = line * columns + threadIdx.x % 32; at < (line + 1) * columns; at += 32) {
        const float residual = measured[at] - shadow[at];
        misfit += residual * __half2float(weights[at]) * residual;
        shadow[at] = residual * shares[at];
    }
    for (int apart = 16; apart; apart /= 2) misfit += __shfl_xor_sync(~0u, misfit, apart);
    if (threadIdx.x % 32 == 0) misfits[line] = misfit;
}
