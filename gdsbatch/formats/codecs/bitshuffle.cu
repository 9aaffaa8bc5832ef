// Finds (`walk`), decodes (`decode`) and encodes (`encode`, then `seal`) bitshuffle-LZ4 blocks.
//
// Memory: an HDF5 chunk is a 12-byte header and then blocks, each a 4-byte big-endian length and
// that many bytes of LZ4. Decompressed, a block is bit planes, which are transposed into elements.
// `encode` writes the same planes in Blosc's framing. Each kernel describes its own int64 table.
//
// Threads: `walk` has one thread for each run of blocks, since lengths must be followed in order.
// `decode` and `encode` have one warp for each block, which they hold in shared memory.
//
// The input may be corrupt: every length is checked before use, and every loop consumes input.

typedef unsigned char byte;
typedef unsigned long long word;

__device__ word big_endian(const byte* from, int size) {
    word value = 0;
    for (int b = 0; b < size; ++b) value = value << 8 | from[b];
    return value;
}

// A row of `pieces` is a stretch of one chunk: the place in `staged` of its first block's length,
// where it ends, the most blocks to pass, its first entry in `places`, and whether the chunk's
// header comes just before it. Entry n gets the place of block n once the n before it are whole.
// One thread follows one piece.
extern "C" __global__ void walk(
    const byte* staged, const long long* pieces, long long count, long long* places,
    long long size, long long block, long long longest) {
    const long long number = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (number >= count) return;
    const long long* piece = pieces + 5 * number;
    long long at = piece[0];
    const long long end = piece[1], most = piece[2];
    if (at > end) return;
    if (piece[4] && (big_endian(staged + at - 12, 8) != (word)size ||
                     big_endian(staged + at - 4, 4) != (word)block)) return;
    places += piece[3];
    places[0] = at;
    for (long long n = 1; n <= most && at + 4 <= end; ++n) {
        const long long length = big_endian(staged + at, 4);
        at += 4 + length;
        if (length > longest || at > end) return;
        places[n] = at;
    }
}

// An LZ4 count of 15 goes on in the following bytes, for as long as they are 255.
__device__ bool extend(const byte* in, int length, int& at, int& count) {
    for (int more = count == 15 ? 255 : 0; more == 255; count += more) {
        if (at >= length) return false;
        more = in[at++];
    }
    return true;
}

// Every lane reads the same tokens, so the warp stays together, and shares out the copying.
__device__ bool expand(const byte* in, int length, byte* out, int size) {
    const int lane = threadIdx.x;
    for (int at = 0, done = 0; at < length;) {
        const int token = in[at++];
        int literals = token >> 4, match = token & 15;
        if (!extend(in, length, at, literals)) return false;
        if (literals > length - at || literals > size - done) return false;
        for (int k = lane; k < literals; k += 32) out[done + k] = in[at + k];
        at += literals;
        done += literals;
        if (length - at < 2) return at == length && done == size;
        const int back = in[at] | in[at + 1] << 8;
        at += 2;
        if (!extend(in, length, at, match)) return false;
        match += 4;
        if (back == 0 || back > done || match > size - done) return false;
        __syncwarp();
        // A match that overlaps itself repeats its first `back` bytes, which are already there.
        const byte* from = out + done - back;
        for (int k = lane; k < match; k += 32) out[done + k] = from[k < back ? k : k % back];
        done += match;
    }
    return false;
}

// Swaps bit i of byte j with bit j of byte i.
__device__ word transposed(word x) {
    word t = (x ^ x >> 7) & 0x00AA00AA00AA00AAULL;
    x ^= t ^ t << 7;
    t = (x ^ x >> 14) & 0x0000CCCC0000CCCCULL;
    x ^= t ^ t << 14;
    t = (x ^ x >> 28) & 0x00000000F0F0F0F0ULL;
    return x ^ t ^ t << 28;
}

// A row of `blocks` is the place in `staged` of a block's LZ4 bytes, their length, a place in
// `decoded` that is a multiple of 8, and the decoded size. Elements beyond a multiple of 8 follow
// the LZ4 bytes as they are. A block is 8 * item planes: plane 8 b + k has bit k of byte b of every
// element, lowest bit first.
// A block of one warp takes one row. Shared memory has `block` bytes for the planes, and then room
// for the longest stored block, which later holds the elements.
extern "C" __global__ void decode(
    const byte* staged, const long long* blocks, byte* decoded, int* failed,
    long long item_size, long long block) {
    extern __shared__ word shared[];
    const long long* row = blocks + 4LL * blockIdx.x;
    const int lane = threadIdx.x, item = item_size, length = row[1];
    const int leftover = (int)row[3] % (8 * item), size = row[3] - leftover;
    const byte* source = staged + row[0];
    byte* target = decoded + row[2];
    byte* planes = (byte*)shared;
    byte* other = planes + block;

    for (int k = lane; k < length; k += 32) other[k] = source[k];
    __syncwarp();
    if (!expand(other, length, planes, size)) {
        if (lane == 0) atomicExch(failed, 1);
        return;
    }
    __syncwarp();
    // A lane makes byte b of 8 neighbouring elements.
    const int plane = size / (8 * item);
    for (int n = lane; n < size / 8; n += 32) {
        const int group = n / item, b = n - group * item;
        word bits = 0;
#pragma unroll
        for (int k = 0; k < 8; ++k) bits |= (word)planes[(8 * b + k) * plane + group] << 8 * k;
        bits = transposed(bits);
#pragma unroll
        for (int k = 0; k < 8; ++k) other[(8 * group + k) * item + b] = bits >> 8 * k;
    }
    __syncwarp();
    for (int n = lane; n < size / 8; n += 32) ((word*)target)[n] = ((const word*)other)[n];
    for (int k = lane; k < leftover; k += 32) target[size + k] = source[length + k];
}

// Appends literals and then a match, unless that has no length.
__device__ void append(byte* out, int& at, const byte* literals, int count, int back, int match) {
    auto put = [&](int value) {
        if (threadIdx.x == 0) out[at] = value;
        ++at;
    };
    auto extend = [&](int number) {
        for (number -= 15; number >= 0; number -= 255) put(min(number, 255));
    };
    put(min(count, 15) << 4 | (match ? min(match - 4, 15) : 0));
    extend(count);
    for (int k = threadIdx.x; k < count; k += 32) out[at + k] = literals[k];
    at += count;
    if (!match) return;
    put(back & 255), put(back >> 8);
    extend(match - 4);
}

// What compresses in bit planes is a stretch that is constant, or that repeats the plane before.
// Those two are all that is looked for, four bytes at a time. Returns the length.
__device__ int compress(const byte* planes, int size, int plane, byte* out) {
    const unsigned* words = (const unsigned*)planes;
    // LZ4 allows no match in the last 12 bytes.
    const int end = size / 4 - 3, above = max(plane / 4, 1);
    int at = 0, done = 0;
    for (int first = 1; first < end; ++first) {
        const int back = words[first] == words[first - 1] ? 1 : above;
        int stop = first;
        while (back <= first && stop < end && words[stop] == words[stop - back]) ++stop;
        if (stop == first) continue;
        append(out, at, planes + done, 4 * first - done, 4 * back, 4 * (stop - first));
        done = 4 * stop, first = stop - 1;
    }
    append(out, at, planes + done, size - done, 0, 0);
    return at;
}

// Makes all but the headers of Blosc chunks, `room` bytes apart, each from `total` bytes of `values`.
// A chunk has a table of its blocks' places, and the blocks, in the order in which they are finished.
// Each is a little-endian length and then its bytes, which are the planes themselves if LZ4 gained
// nothing. `used` has each chunk's length so far, and begins as the end of its table.
// A block of one warp takes `block` bytes of `values`. Shared memory is as for `decode`.
extern "C" __global__ void encode(
    const byte* values, byte* chunks, unsigned* used, long long total, long long room,
    long long item_size, long long block) {
    extern __shared__ word shared[];
    const int blocks = (total + block - 1) / block, which = blockIdx.x / blocks;
    const int number = blockIdx.x - which * blocks;
    const int lane = threadIdx.x, item = item_size, size = min(block, total - number * block);
    const int plane = size / (8 * item);
    const byte* source = values + which * total + number * block;
    byte* chunk = chunks + which * room;
    byte* planes = (byte*)shared;
    byte* other = planes + block;

    // Blosc does not shuffle a block of other than a multiple of 8 elements.
    if (size % (8 * item)) {
        for (int k = lane; k < size; k += 32) planes[k] = source[k];
    } else {
        for (int n = lane; n < size / 8; n += 32) {
            const int group = n / item, b = n - group * item;
            word bits = 0;
#pragma unroll
            for (int k = 0; k < 8; ++k) bits |= (word)source[(8 * group + k) * item + b] << 8 * k;
            bits = transposed(bits);
#pragma unroll
            for (int k = 0; k < 8; ++k) planes[(8 * b + k) * plane + group] = bits >> 8 * k;
        }
    }
    __syncwarp();
    const int length = min(compress(planes, size, plane, other), size);
    unsigned* place = (unsigned*)(chunk + 16) + number;
    if (lane == 0) *place = atomicAdd(used + which, 4u + length);
    __syncwarp();
    byte* target = chunk + *place;
    if (lane < 4) target[lane] = length >> 8 * lane;
    for (int k = lane; k < length; k += 32) target[4 + k] = (length < size ? other : planes)[k];
}

// Writes the headers of `encode`'s chunks: `start` (versions, flags and the element's size), and the
// sizes of the values, a block and the chunk. Blosc allows no chunk to grow, so one that has is
// replaced by its values, with the flag that says so. `blocks` blocks of threads share a chunk.
extern "C" __global__ void seal(
    const byte* values, byte* chunks, const unsigned* used, long long total, long long room,
    long long start, long long block, long long blocks) {
    const long long which = blockIdx.x / blocks;
    const long long first = (blockIdx.x - which * blocks) * blockDim.x + threadIdx.x;
    const bool has_grown = used[which] > 16 + total;
    byte* chunk = chunks + which * room;
    if (first == 0) {
        unsigned* header = (unsigned*)chunk;
        header[0] = start | has_grown << 17, header[1] = total, header[2] = min(block, total);
        header[3] = has_grown ? 16 + total : used[which];
    }
    for (long long k = first; has_grown && k < total; k += blocks * blockDim.x) {
        chunk[16 + k] = values[which * total + k];
    }
}
