// `repair` replaces values outside (low, high), NaN included, by linear interpolation along their
// line. A line without any good value is filled with `blank`. `normalise` first turns counts into
// transmission, and may take the logarithm afterwards, so that a block is read from memory once.
//
// Layout: `lines` is (views, rows, width) and is changed in place. `counts` has a number for each
// line: its bad values in the lower 16 bits, and the detector's marks among those in the upper.
// Threads: a thread block of THREADS has one line. Its threads first flag the bad values in shared
// memory, so that filling does not change what counts as bad. Then the thread at the start of each
// run of bad values fills that run.

constexpr int MOST_COLUMNS = 1 << 15, THREADS = 128, MARK = 1 << 16;

// Records whether column `c` is bad. All threads of a warp call it, for neighbouring columns.
__device__ void flag(unsigned* flags, int c, bool is_bad) {
    const unsigned bad = __ballot_sync(~0u, is_bad);
    if (c % 32 == 0) flags[c / 32] = bad;
}

// The sum over the block's threads, which all get it. It also makes them wait for each other.
template <class T> __device__ T total(T own, T* of_warps) {
    for (int step = 16; step > 0; step /= 2) own += __shfl_xor_sync(~0u, own, step);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    T sum = 0;
    for (int warp = 0; warp < THREADS / 32; ++warp) sum += of_warps[warp];
    return sum;
}

__device__ void fill(float* line, const unsigned* flags, int columns, float blank) {
    auto is_bad = [&](int c) { return flags[c / 32] >> (c % 32) & 1; };
    for (int start = threadIdx.x; start < columns; start += THREADS) {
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

extern "C" __global__ void repair(
    float* lines, int* counts, long long width, float low, float high, float blank) {
    __shared__ unsigned flags[MOST_COLUMNS / 32], warp_counts[THREADS / 32];
    const int columns = width;
    float* line = lines + blockIdx.x * width;
    unsigned count = 0;
    for (int c = threadIdx.x; c / 32 * 32 < columns; c += THREADS) {
        const bool is_bad = c < columns && !(line[c] > low && line[c] < high);
        flag(flags, c, is_bad);
        count += is_bad;
    }
    count = total(count, warp_counts);
    if (threadIdx.x == 0) counts[blockIdx.x] = count;
    if (count) fill(line, flags, columns, blank);
}

// `dark` is (plane rows, width) and `gains` is (groups, plane rows, width); the block starts at their
// row `first_row`. With no groups the values are not counts, and are only repaired. `lighting` and
// `seen` have a row for each view. repair.py describes those, and the other arguments.
extern "C" __global__ void normalise(
    float* lines, int* counts, float* seen, int* alarms, const float* __restrict__ dark,
    const float* __restrict__ gains, const int* expected, const float* lighting, long long rows,
    long long width, long long plane, long long first_row, int groups, float low, float high,
    float blank, float top, float top_above, float wrap_below, float wrap, float wrap_until,
    int take_logarithm) {
    __shared__ unsigned flags[MOST_COLUMNS / 32], warp_counts[THREADS / 32];
    __shared__ float warp_sums[THREADS / 32];
    const int columns = width, view = blockIdx.x / rows;
    float* line = lines + blockIdx.x * width;
    seen += 3 * view;
    float part = 0, scale = 1;
    if (groups) {
        const int group = min(int(lighting[2 * view]), max(groups - 2, 0));
        const long long start = (first_row + blockIdx.x % rows) * width;
        part = lighting[2 * view] - group, scale = lighting[2 * view + 1];
        dark += start, gains += group * plane + start;
    }

    unsigned count = 0;
    float light = 0;
    for (int c = threadIdx.x; c / 32 * 32 < columns; c += THREADS) {
        bool is_bad = false;
        if (c < columns) {
            const float stored = line[c];
            float signal = stored, value = stored;
            if (groups) {
                const float gain = groups > 1 ? gains[c] + part * (gains[plane + c] - gains[c]) : gains[c];
                signal = (stored - dark[c]) * scale;
                if (stored < wrap_below && signal + wrap * scale < wrap_until * gain) {
                    signal = (stored + wrap - dark[c]) * scale;
                    seen[1] = 1;
                }
                value = signal / gain;
                const bool is_top = stored == top && value > top_above;
                if (is_top) seen[2] = 1;
                if (is_top || ((stored == -1 || stored == -2) && value <= 0)) {
                    count += MARK;
                    value = 0;
                }
                line[c] = value;
            }
            is_bad = !(value > low && value < high);
            count += is_bad;
            if (!is_bad) light += signal;
        }
        flag(flags, c, is_bad);
    }
    count = total(count, warp_counts);
    light = total(light, warp_sums);
    const int good = columns - count % MARK;
    if (threadIdx.x == 0) {
        counts[blockIdx.x] = count;
        if (!good || count != (groups ? expected[first_row + blockIdx.x % rows] : 0)) atomicAdd(alarms, 1);
        // `low` is negative for attenuation. Floats that are not negative compare as integers.
        light = !good ? 0 : low < 0 ? expf(-light / good) : light / columns;
        atomicMax((int*)seen, __float_as_int(fminf(light, high)));
    }
    if (count) {
        fill(line, flags, columns, blank);
        __syncthreads();
    }
    if (take_logarithm)
        for (int c = threadIdx.x; c < columns; c += THREADS) line[c] = -logf(line[c]);
}
