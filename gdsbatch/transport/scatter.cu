// Copies boxes of elements between a staging buffer and arrays. If asked, it reverses their bytes
// and inverts their top bit on the way.
//
// Memory: a row of `table` is one box: source address, destination address, three counts (outermost
// first), and a row of `strides`, which holds three source and three destination strides in bytes.
// The source may have any alignment; the destination is aligned to its element.
//
// Threads: blockIdx.x is the box. The threads of all blockIdx.y step through its elements together.
// Where a box's lines are contiguous and aligned, 16 bytes count as one element.

template <int SIZE> struct alignas(SIZE) Element { unsigned char bytes[SIZE]; };

// Makes native the elements of 2 or 4 bytes in one word.
__device__ unsigned native(unsigned word, int swap, unsigned flip) {
    word = (word & 0x00ff00ffu) << 8 | (word >> 8 & 0x00ff00ffu);
    return swap == 1 ? word ^ (flip << 8 | flip << 24) : (word << 16 | word >> 16) ^ flip << 24;
}

struct alignas(16) Words { unsigned word[4]; };

// With IN_WORDS, SIZE is 16 and holds `joined` elements.
template <int SIZE, bool IN_WORDS = false>
__device__ void copy_box(
    const long long* box, const long long* stride, int swap, int flip, unsigned joined = 1) {
    const unsigned middle = box[3], inner = box[4] / joined, count = box[2] * middle * inner;
    for (unsigned n = blockIdx.y * blockDim.x + threadIdx.x; n < count; n += gridDim.y * blockDim.x) {
        const unsigned line = n / inner, k = n - line * inner, i = line / middle, j = line - i * middle;
        const long long from = box[0] + i * stride[0] + j * stride[1] + k * stride[2] * joined;
        const long long to = box[1] + i * stride[3] + j * stride[4] + k * stride[5] * joined;
        if (IN_WORDS) {
            Words words = *(const Words*)from;
#pragma unroll
            for (int w = 0; w < 4; ++w) words.word[w] = native(words.word[w], swap, flip);
            *(Words*)to = words;
            continue;
        }
        Element<SIZE> element;
        if (swap == 0 && from % SIZE == 0) {
            element = *(const Element<SIZE>*)from;
        } else {
#pragma unroll
            for (int b = 0; b < SIZE; ++b) element.bytes[b] = ((const unsigned char*)from)[b ^ swap];
        }
        element.bytes[SIZE - 1] ^= flip;
        *(Element<SIZE>*)to = element;
    }
}

// `swap` is 0, or one less than the size of the words whose bytes are reversed. `flip` is 0, or
// 0x80 to invert the top bit.
extern "C" __global__ void scatter(
    const long long* table, const long long* strides, long long size, long long swap, long long flip) {
    const long long* box = table + 6LL * blockIdx.x;
    const long long* stride = strides + 6 * box[5];
    const long long bits = box[0] | box[1] | stride[0] | stride[1] | stride[3] | stride[4] | box[4] * size;
    if (stride[2] == size && stride[5] == size && bits % 16 == 0) {
        if (swap == 0 && flip == 0) return copy_box<16>(box, stride, 0, 0, 16 / size);
        if (swap == 1 || swap == 3) return copy_box<16, true>(box, stride, swap, flip, 16 / size);
    }
    switch (size) {
        case 1: copy_box<1>(box, stride, swap, flip); break;
        case 2: copy_box<2>(box, stride, swap, flip); break;
        case 4: copy_box<4>(box, stride, swap, flip); break;
        case 8: copy_box<8>(box, stride, swap, flip); break;
        case 16: copy_box<16>(box, stride, swap, flip); break;
    }
}
