// Replaces values outside (low, high), NaN included, by linear interpolation along their line.
// A line without any good value is filled with `blank`.
//
// Layout: `lines` is (lines, width) and is changed in place. `counts` gets each line's number of bad
// values.
// Threads: a thread block has one line. Its threads first mark the bad values in shared memory, so
// that filling does not change what counts as bad. Then the thread at the start of each run of bad
// values fills that run.

constexpr int MOST_COLUMNS = 1 << 15;

extern "C" __global__ void repair(
    float* lines, int* counts, long long width, float low, float high, float blank) {
    __shared__ unsigned marks[MOST_COLUMNS / 32];
    __shared__ int total;
    const int columns = width;
    float* line = lines + blockIdx.x * width;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    for (int c = threadIdx.x; c / 32 * 32 < columns; c += blockDim.x) {
        const float value = line[min(c, columns - 1)];
        const unsigned bad = __ballot_sync(~0u, c < columns && !(value > low && value < high));
        if (c % 32 == 0) {
            marks[c / 32] = bad;
            if (bad) atomicAdd(&total, __popc(bad));
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) counts[blockIdx.x] = total;
    if (total == 0) return;

    auto is_bad = [&](int c) { return marks[c / 32] >> (c % 32) & 1; };
    for (int start = threadIdx.x; start < columns; start += blockDim.x) {
        if (!is_bad(start) || (start > 0 && is_bad(start - 1))) continue;
        int stop = start + 1;
        while (stop < columns && is_bad(stop)) ++stop;
        const float left = start > 0 ? line[start - 1] : stop < columns ? line[stop] : blank;
        const float right = stop < columns ? line[stop] : left;
        for (int c = start; c < stop; ++c) {
            const float part = float(c - start + 1) / (stop - start + 1);
            line[c] = left * (1 - part) + right * part;
        }
    }
}
