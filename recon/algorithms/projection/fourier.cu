// `sample_grids` reads the views' spectra off the slices' transforms, along lines through the origin.
// It is the transpose of `grid_spectra` in ../fourier.cu, and must keep the same window and phases.
//
// Layout: `grids` is (pairs, size, size) and `spectra` is (pairs, views, length), both complex and in
// FFT order. A pair is two slices, as the real and the imaginary part.
// Threads: blockIdx.x is a line. A thread has one of its samples for all pairs, so that each weight
// is computed once.

constexpr int RADIUS = 3, WIDTH = 2 * RADIUS;

struct Line { double step_x, step_y; float inverse_x, inverse_y, phase; int view; };

// The grid points around a position along one axis, and their weights.
struct Taps {
    int index[WIDTH];
    float weight[WIDTH];

    __device__ Taps(double position, int size, float beta) {
        const int first = ceil(position - RADIUS);
        const float offset = first - position;
#pragma unroll
        for (int n = 0; n < WIDTH; ++n) {
            const int point = first + n;
            const float distance = (offset + n) * (1.0f / RADIUS), inside = 1 - distance * distance;
            const float window = inside > 0 ? expf(beta * (sqrtf(inside) - 1)) : 0;
            // Alternating signs put the image's origin in the middle of the grid.
            weight[n] = point & 1 ? -window : window;
            index[n] = point < 0 ? point + size : point;
        }
    }
};

extern "C" __global__ void sample_grids(
    const float2* __restrict__ grids, float2* __restrict__ spectra, const float2* response,
    const Line* lines, long long pairs, long long views, long long length, long long grid_size,
    float beta) {
    const int index = blockIdx.y * blockDim.x + threadIdx.x, size = grid_size;
    if (index >= length) return;
    const Line line = lines[blockIdx.x];
    const int k = 2 * index < length ? index : index - length;
    const Taps across(k * line.step_x, size, beta), down(k * line.step_y, size, beta);

    // The highest frequency has no opposite, so it would mix a pair's two slices.
    const float2 gain = 2 * index == length ? make_float2(0, 0) : response[index];
    const float cosine = cosf(k * line.phase), sine = sinf(k * line.phase);
    const float2 factor = make_float2(gain.x * cosine - gain.y * sine, -gain.x * sine - gain.y * cosine);

    for (int pair = 0; pair < pairs; ++pair) {
        float2 sum = make_float2(0, 0);
#pragma unroll
        for (int row = 0; row < WIDTH; ++row) {
            const float2* points = grids + (pair * grid_size + down.index[row]) * grid_size;
#pragma unroll
            for (int n = 0; n < WIDTH; ++n) {
                const float2 value = points[across.index[n]];
                const float weight = down.weight[row] * across.weight[n];
                sum.x += weight * value.x;
                sum.y += weight * value.y;
            }
        }
        spectra[(pair * views + line.view) * length + index] =
            make_float2(factor.x * sum.x - factor.y * sum.y, factor.x * sum.y + factor.y * sum.x);
    }
}
