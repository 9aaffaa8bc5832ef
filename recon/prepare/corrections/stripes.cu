// Sorting and median filters for stripe removal.
//
// Layout: every array is (rows, columns, views). A line is the `views` values of one detector pixel,
// which are contiguous.
// Threads: `sort_lines` and `unsort_lines` have a thread block for each line. In `median` a thread
// has one view of one row and a range of columns, so that neighbouring threads read neighbouring
// views.

// The largest window of `median`, which keeps it in registers. ranks.py compiles a few sizes.
#ifndef SLOTS
#define SLOTS 31
#endif

// Sorts each line in place, stably, and writes each value's old index to `order`.
// The line is held in shared memory as `padded` (a power of two) 64-bit keys: the value's bits,
// changed so that they compare as an integer, above its index. The sort is Batcher's bitonic network.
extern "C" __global__ void sort_lines(float* lines, int* order, long long views, long long padded) {
    extern __shared__ unsigned long long keys[];
    const int count = views, size = padded;
    lines += blockIdx.x * views;
    order += blockIdx.x * views;
    for (int n = threadIdx.x; n < size; n += blockDim.x) {
        const unsigned bits = n < count ? __float_as_uint(lines[n] + 0.0f) : 0x7fffffffu;
        keys[n] = (unsigned long long)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | n;
    }
    for (int run = 2; run <= size; run *= 2) {
        for (int step = run / 2; step > 0; step /= 2) {
            // In steps under 32 a warp touches only keys that it had in the previous step, so it
            // need not wait for the other warps.
            if (step >= 32 || run == 2) __syncthreads(); else __syncwarp();
            for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
                const int low = 2 * pair - (pair & (step - 1));
                const unsigned long long a = keys[low], b = keys[low + step];
                if ((a > b) == !(low & run)) {
                    keys[low] = b;
                    keys[low + step] = a;
                }
            }
        }
    }
    __syncthreads();
    for (int n = threadIdx.x; n < count; n += blockDim.x) {
        const unsigned bits = keys[n] >> 32;
        lines[n] = __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
        order[n] = (unsigned)keys[n];
    }
}

// Undoes `sort_lines`: writes each value to `out` at its old index.
extern "C" __global__ void unsort_lines(
    const float* __restrict__ lines, const int* __restrict__ order, float* __restrict__ out,
    long long views) {
    const long long start = blockIdx.x * views;
    for (int n = threadIdx.x; n < views; n += blockDim.x) out[start + order[start + n]] = lines[start + n];
}

// Slides the window along `stretch` columns, keeping it sorted: each step removes one value and
// inserts one. Unused slots hold infinities of both signs, so the median is always the middle slot.
__device__ void slide(const float* line, float* out, int columns, long long views, int size, int stretch) {
    const float infinity = __int_as_float(0x7f800000);
    const int reach = size / 2, start = blockIdx.y * stretch, stop = min(start + stretch, columns);
    auto at = [&](int c) {
        c = c < 0 ? -1 - c : c >= columns ? 2 * columns - 1 - c : c;
        return line[min(max(c, 0), columns - 1) * views];
    };
    float window[SLOTS];
#pragma unroll
    for (int n = 0; n < SLOTS; ++n) window[n] = n < SLOTS / 2 - reach ? -infinity : infinity;
    for (int c = start - 2 * reach; c < stop; ++c) {
        const float leaving = c > start ? at(c - reach - 1) : infinity, coming = at(c + reach);
        float before = -infinity;
#pragma unroll
        for (int n = 0; n < SLOTS; ++n) {
            const float left = window[n] < leaving ? window[n] : n + 1 < SLOTS ? window[n + 1] : infinity;
            window[n] = fminf(fmaxf(before, coming), left);
            before = left;
        }
        if (c >= start) out[c * views] = window[SLOTS / 2];
    }
}

// The running median of `size` columns (odd, at most SLOTS), which are mirrored at the edges.
// blockIdx.x and threadIdx.x choose the row and the view, and blockIdx.y the range of columns.
extern "C" __global__ void median(
    const float* __restrict__ lines, float* __restrict__ out, long long rows, long long columns,
    long long views, long long size, long long stretch) {
    const long long n = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    const long long first = n / views * columns * views + n % views;
    if (n < rows * views) slide(lines + first, out + first, columns, views, size, stretch);
}
