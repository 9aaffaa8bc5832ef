// Undoes a radial distortion. A pixel at offset o and radius r from the centre takes the value at
// centre + o * sum(factors[i] * r^i), by bilinear interpolation. Edge pixels repeat outwards.
//
// Layout: `block` is (views, rows, columns). `out` is (views, kept, width), for the rows from
// `top` and the columns from `left` on. The centre is in the block's own rows and columns.
// Threads: blockIdx.x is a range of columns, blockIdx.y a row, and blockIdx.z a run of `run` views.
// A thread finds its pixel's source once, and uses it for each view of the run.

extern "C" __global__ void undistort(
    const float* __restrict__ block, float* __restrict__ out, const double* __restrict__ factors,
    long long terms, long long views, long long run, long long rows, long long columns,
    long long top, long long left, long long kept, long long width, double center_row,
    double center_column) {
    const long long c = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (c >= width) return;
    const double down = top + row - center_row, across = left + c - center_column;
    const double radius = sqrt(down * down + across * across);
    double scale = 0;
    for (long long n = terms - 1; n >= 0; --n) scale = scale * radius + factors[n];
    const double y = fmin(fmax(center_row + down * scale, 0.0), rows - 1.0);
    const double x = fmin(fmax(center_column + across * scale, 0.0), columns - 1.0);
    const long long y0 = (long long)y, x0 = (long long)x;
    const float lower = y - y0, right = x - x0;
    const long long below = y0 + 1 < rows ? columns : 0, beside = x0 + 1 < columns ? 1 : 0;
    const long long first = blockIdx.z * run, stop = first + run < views ? first + run : views;
    for (long long view = first; view < stop; ++view) {
        const float* at = block + (view * rows + y0) * columns + x0;
        const float a = (1 - right) * at[0] + right * at[beside];
        const float b = (1 - right) * at[below] + right * at[below + beside];
        out[(view * kept + row) * width + c] = (1 - lower) * a + lower * b;
    }
}
