// Replaces each pixel that is over `factor` times the median of its 3 x 3 neighbourhood by that
// median. Edge pixels repeat outwards.
//
// Layout: `block` is (views, rows, columns). `out` is (views, kept, columns), for the rows from
// `first` on.
// Threads: blockIdx.x is the view and blockIdx.y a range of columns. A thread walks down one column,
// keeping the three rows around the pixel in registers.

// Three neighbouring pixels of a row, sorted. The median of nine is the median of the three rows'
// largest low, median middle and smallest high.
struct Three { float low, middle, high; };

__device__ float median(float a, float b, float c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

extern "C" __global__ void remove_zingers(
    const float* __restrict__ block, float* __restrict__ out, long long rows, long long columns,
    long long first, long long kept, float factor) {
    const long long c = blockIdx.y * blockDim.x + threadIdx.x;
    if (c >= columns) return;
    const float* frame = block + blockIdx.x * rows * columns;
    auto around = [&](long long row) {
        const float* line = frame + min(max(row, 0LL), rows - 1) * columns;
        const float a = line[max(c - 1, 0LL)], b = line[c], d = line[min(c + 1, columns - 1)];
        return Three{fminf(fminf(a, b), d), median(a, b, d), fmaxf(fmaxf(a, b), d)};
    };
    Three above = around(first - 1), here = around(first);
    for (long long row = 0; row < kept; ++row) {
        const Three below = around(first + row + 1);
        const float usual = median(fmaxf(fmaxf(above.low, here.low), below.low),
                                   median(above.middle, here.middle, below.middle),
                                   fminf(fminf(above.high, here.high), below.high));
        const float value = frame[(first + row) * columns + c];
        out[(blockIdx.x * kept + row) * columns + c] = value > factor * usual ? usual : value;
        above = here;
        here = below;
    }
}
