// Multiplies each of the lines in `values`, of `length` floats, by `factors`, of which each serves
// `repeat` neighbours.
// Threads: blockIdx.x is a line, and a thread has RUN of its values.

constexpr int THREADS = 256, RUN = 4;

extern "C" __global__ void scale(float* __restrict__ values, const float* __restrict__ factors, int length, int repeat) {
    float* line = values + (long long)blockIdx.x * length;
    for (int first = blockIdx.y * RUN * THREADS + threadIdx.x; first < length; first += gridDim.y * RUN * THREADS) {
        float own[RUN];
#pragma unroll
        for (int n = 0; n < RUN; ++n) own[n] = line[min(first + n * THREADS, length - 1)];
#pragma unroll
        for (int n = 0; n < RUN; ++n) {
            const unsigned at = first + n * THREADS;
            if (at < length) line[at] = own[n] * factors[at / repeat];
        }
    }
}
