// The mean of each of a few spans of columns, in some rows of every `step`th view of a block.
//
// Layout: `block` is (views, rows, width), and starts at the first view to measure. `spans` has a
// start and a stop for each span. `means` is (measured views, `count` rows from `first`, spans).
// Threads: a thread block has one line, and each of its threads one span.

extern "C" __global__ void span_means(
    const float* block, const int* spans, float* means, long long rows, long long width,
    long long step, long long first, long long count) {
    const float* line = block + (blockIdx.x / count * step * rows + first + blockIdx.x % count) * width;
    const int start = spans[2 * threadIdx.x], stop = spans[2 * threadIdx.x + 1];
    float sum = 0;
    for (int c = start; c < stop; ++c) sum += line[c];
    means[(long long)blockIdx.x * blockDim.x + threadIdx.x] = sum / (stop - start);
}
