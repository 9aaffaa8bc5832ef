// The mean of each of a few spans of columns, in some rows of every `step`th view of a block.
//
// Layout: `block` is (views, rows, width), and starts at the first view to measure. `means` is
// (measured views, `count` rows from `first`, spans). The first and last spans are the edges, of `edge`
// columns, and the others are even bins across the row.
// Threads: a thread block has one line, and each of its threads one span.

extern "C" __global__ void span_means(
    const float* block, float* means, long long rows, long long width, long long edge,
    long long step, long long first, long long count) {
    const float* line = block + (blockIdx.x / count * step * rows + first + blockIdx.x % count) * width;
    const int bins = blockDim.x - 2, bin = int(threadIdx.x) - 1;
    const bool is_edge = bin < 0 || bin == bins;
    const int start = bin < 0 ? 0 : is_edge ? width - edge : bin * width / bins;
    const int stop = is_edge ? start + edge : max(int((bin + 1) * width / bins), start + 1);
    float sum = 0;
    for (int c = start; c < stop; ++c) sum += line[c];
    means[(long long)blockIdx.x * blockDim.x + threadIdx.x] = sum / (stop - start);
}
