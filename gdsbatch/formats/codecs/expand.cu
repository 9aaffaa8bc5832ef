// Decodes whole chunks of HDF5's gzip and LZ4 filters, and undoes the byte shuffle if there is one.
//
// Memory: the compressed chunks lie anywhere in a staging buffer, and an int64 table gives each
// one's position and length. The decoded chunks, all of one size, are written end to end.
//
// Threads: one thread block decodes one chunk. Both formats are a stream of tokens, each of some
// literals and a copy of earlier output. A token's start is known only from the token before, but
// a parser that starts at a wrong position soon synchronises with the true tokens. So in each round
// every thread parses its own range from a guessed start, and parses it again from where the
// previous thread really ended, until no start changes. The threads then record the source of each
// byte of an output tile in shared memory, resolve those references in parallel, and write it.
//
// The input may be corrupt: every length is checked before use, and the work is bounded.

typedef unsigned char byte;
typedef unsigned long long word;

constexpr int MOST_THREADS = 512, TILE = 9216, ADLER = 65521;

enum Outcome { MORE, END, BROKEN };

// `literals` bytes from `source` on, then `match` bytes from `back` before each.
struct Token { int literals, source, match, back; };

// For each byte of the tile, the place in the chunk of an equal one, or ~source for a literal.
__shared__ int origins[TILE];
__shared__ int passed[MOST_THREADS];
__shared__ struct { int last, next, length; Outcome outcome; } turn;
__shared__ unsigned sums[2];

// The output. Bytes are decoded in the order of HDF5's shuffle, and stored in their elements.
struct Chunk {
    byte* bytes;
    int size, item, plane;
    // The passes left before the chunk is given up, and the bytes that have been decoded.
    int patience, done;
    // This thread's share of the Adler-32 checksum.
    word sum, weighted;

    __device__ byte& at(int place) const {
        if (item == 1 || place >= plane * item) return bytes[place];
        return bytes[place % plane * item + place / plane];
    }

    __device__ void put(int place, unsigned value) {
        at(place) = value;
        sum += value;
        weighted += (word)(size - place) * value;
    }

    __device__ bool copy(const byte* from, int count) {
        if (--patience < 0 || count > size - done) return false;
        for (int n = threadIdx.x; n < count; n += blockDim.x) put(done + n, from[n]);
        done += count;
        __syncthreads();
        return true;
    }
};

__device__ word big_endian(const byte* from, int size) {
    word value = 0;
    for (int b = 0; b < size; ++b) value = value << 8 | from[b];
    return value;
}

// The sum over this thread and those before it, or `most` if that is less.
__device__ int running_sum(int value, int most) {
    for (int reach = 1; reach < blockDim.x; reach *= 2) {
        passed[threadIdx.x] = value;
        __syncthreads();
        if (threadIdx.x >= reach) value = min(value + passed[threadIdx.x - reach], most);
        __syncthreads();
    }
    return value;
}

template <class Code> __device__ void write_tile(const Code& code, int count, Chunk& chunk) {
    // Another thread may be shortening the same path, and either of its values will do.
    for (bool is_pending = true; is_pending; is_pending = __syncthreads_or(is_pending)) {
        is_pending = false;
        for (int n = threadIdx.x; n < count; n += blockDim.x) {
            if (origins[n] < chunk.done) continue;
            origins[n] = origins[origins[n] - chunk.done];
            is_pending |= origins[n] >= chunk.done;
        }
    }
    // With no store among them, the loads do not wait for each other.
#pragma unroll 6
    for (int n = threadIdx.x; n < count; n += blockDim.x) {
        origins[n] = origins[n] < 0 ? code.literal(~origins[n]) : chunk.at(origins[n]);
    }
    for (int n = threadIdx.x; n < count; n += blockDim.x) chunk.put(chunk.done + n, origins[n]);
    chunk.done += count;
    __syncthreads();
}

// Writes a round's bytes. This thread's tokens begin at `at`, and fill from `place` until `end`.
template <class Code>
__device__ bool write_round(const Code& code, int at, int place, int end, int first, Chunk& chunk) {
    Token token{};
    for (const int last = chunk.done + turn.length; chunk.done < last;) {
        const int count = min(TILE, last - chunk.done), stop = min(end, chunk.done + count);
        bool reaches_too_far = false;
        while (place < stop) {
            if (!token.literals && !token.match) code.next(at, token);
            int* origin = origins + place - chunk.done;
            const int literals = min(token.literals, stop - place);
            const int match = min(token.match, stop - place - literals);
            const int from = place + literals - token.back;
            for (int k = 0; k < literals; ++k) origin[k] = ~(token.source + k);
            for (int k = 0; k < match; ++k) origin[literals + k] = from + k;
            reaches_too_far |= match && from < first;
            token.literals -= literals, token.source += literals, token.match -= match;
            place += literals + match;
        }
        if (__syncthreads_or(reaches_too_far)) return false;
        write_tile(code, count, chunk);
    }
    return true;
}

// Decodes the tokens from `start` to their end, and leaves `start` there. No copy may reach back
// beyond place `first` of the chunk.
template <class Code> __device__ bool expand(const Code& code, int& start, int first, Chunk& chunk) {
    const int thread = threadIdx.x, too_long = chunk.size + 1;
    for (Outcome verdict = MORE; verdict == MORE;) {
        const int limit = start + (thread + 1) * Code::STRETCH;
        int entry = limit - Code::STRETCH, at = 0, length = 0;
        Outcome outcome = MORE;
        for (bool has_moved = true; __syncthreads_or(has_moved);) {
            if (--chunk.patience < 0) return false;
            if (has_moved) at = entry, length = 0, outcome = MORE;
            for (Token token; outcome == MORE && at < limit;) {
                outcome = code.next(at, token);
                length = min(length + token.literals + token.match, too_long);
            }
            passed[thread] = outcome == MORE ? at : -1;
            if (thread == 0) turn.last = blockDim.x - 1;
            __syncthreads();
            // A neighbour that stopped may yet prove to have started wrongly, so the guess stays.
            const int exit = thread ? passed[thread - 1] : start;
            has_moved = exit >= 0 && exit != entry;
            if (has_moved) entry = exit;
        }
        if (outcome != MORE) atomicMin(&turn.last, thread);
        __syncthreads();
        if (thread > turn.last) length = 0;
        const int end = chunk.done + running_sum(length, too_long);
        if (thread == turn.last) turn.next = at, turn.length = end - chunk.done, turn.outcome = outcome;
        __syncthreads();
        start = turn.next, verdict = turn.outcome;
        if (verdict == BROKEN || turn.length > chunk.size - chunk.done) return false;
        if (!write_round(code, entry, end - length, end, first, chunk)) return false;
    }
    return true;
}

// Places are in bytes.
struct Lz4 {
    static constexpr int STRETCH = 64;
    const byte* in;
    int end, longest;

    __device__ unsigned literal(int source) const { return in[source]; }

    // A count of 15 goes on in the following bytes, for as long as they are 255.
    __device__ bool extend(int& at, int& count) const {
        for (int more = count == 15 ? 255 : 0; more == 255; count += more) {
            if (at >= end || count > longest) return false;
            more = in[at++];
        }
        return true;
    }

    __device__ Outcome next(int& at, Token& token) const {
        token = {};
        if (at >= end) return BROKEN;
        int literals = in[at] >> 4, match = in[at] & 15;
        if (!extend(++at, literals) || literals > end - at) return BROKEN;
        token = {literals, at, 0, 0};
        at += literals;
        if (end - at < 2) return at == end ? END : BROKEN;
        token.back = in[at] | in[at + 1] << 8;
        if (!extend(at += 2, match) || !token.back) return BROKEN;
        token.match = match + 4;
        return MORE;
    }
};

// The chunk opens with its size and its blocks', and each block with its stored length. A block
// that would not shrink is stored as it is.
__device__ bool decode_lz4(const byte* in, int length, Chunk& chunk) {
    if (length < 12 || big_endian(in, 8) != (word)chunk.size || in[8] >= 128) return false;
    const word block = big_endian(in + 8, 4);
    int at = 12;
    while (chunk.done < chunk.size) {
        if (length - at < 4 || big_endian(in + at, 4) > word(length - at - 4)) return false;
        const int stored = big_endian(in + at, 4), first = chunk.done;
        const int size = min(block, word(chunk.size - first));
        at += 4;
        const int end = at + stored;
        if (stored == size ? !chunk.copy(in + at, size) : !expand(Lz4{in, end, size}, at, first, chunk)) {
            return false;
        }
        if (chunk.done != first + size) return false;
        at = end;
    }
    return at == length;
}

// A canonical Huffman code. An entry is 16 times a symbol plus its length, or 0 for no symbol.
struct Huffman {
    static constexpr int LONGEST = 15, QUICK = 1 << 10;
    unsigned short quick[QUICK], sorted[288];
    // Of the symbols up to each length: their number, and where their codes end, out of 2^15.
    int counts[LONGEST + 1], ends[LONGEST + 1];

    __device__ int search(unsigned bits) const {
        const int code = __brev(bits) >> (32 - LONGEST);
        for (int n = 1; n <= LONGEST; ++n) {
            if (code < ends[n]) return sorted[counts[n - 1] + ((code - ends[n - 1]) >> (LONGEST - n))] * 16 + n;
        }
        return 0;
    }

    __device__ int find(unsigned bits) const {
        const int entry = quick[bits % QUICK];
        return entry ? entry : search(bits);
    }

    __device__ void build(const byte* lengths, int symbols) {
        __syncthreads();
        // A task is a symbol, or after those a length. Each counts the symbols that sort before it.
        for (int task = threadIdx.x; task <= symbols + LONGEST; task += blockDim.x) {
            const int own = task < symbols ? lengths[task] : task - symbols;
            int count = 0, end = 0;
            for (int other = 0; other < symbols; ++other) {
                const int length = lengths[other];
                if (length && length < own + (other < task)) ++count, end += 1 << (LONGEST - length);
            }
            if (task >= symbols) counts[own] = count, ends[own] = end;
            else if (own) sorted[count] = task;
        }
        __syncthreads();
        for (int bits = threadIdx.x; bits < QUICK; bits += blockDim.x) {
            const int entry = search(bits);
            quick[bits] = 1 << entry % 16 <= QUICK ? entry : 0;
        }
        __syncthreads();
    }
};

__shared__ Huffman letters, distances;
__shared__ byte code_lengths[320];

// RFC 1951. Places are in bits, from a word boundary.
struct Deflate {
    static constexpr int STRETCH = 256;
    const unsigned* words;
    int end;

    __device__ unsigned literal(int source) const { return source; }

    __device__ unsigned peek(int at) const {
        const int last = (end - 1) >> 5;
        return ((word)words[min((at >> 5) + 1, last)] << 32 | words[min(at >> 5, last)]) >> (at & 31);
    }

    __device__ int take(int& at, int count) const {
        at += count;
        return peek(at - count) & ((1 << count) - 1);
    }

    __device__ Outcome next(int& at, Token& token) const {
        token = {};
        unsigned bits = peek(at);
        auto use = [&](int count) {
            const int value = bits & ((1 << count) - 1);
            bits >>= count, at += count;
            return value;
        };
        const int letter = letters.find(bits), symbol = letter / 16;
        use(letter % 16);
        if (!letter || symbol > 285 || at > end) return BROKEN;
        if (symbol == 256) return END;
        if (symbol < 256) {
            token = {1, symbol, 0, 0};
            return MORE;
        }
        // After the first few, every 4 lengths and every 2 distances take one more extra bit.
        const int rank = symbol - 257, extra = rank / 4 - 1;
        token.match = rank == 28 ? 258 : 3 + (rank < 8 ? rank : ((4 + rank % 4) << extra) + use(extra));
        const int distance = distances.find(bits = peek(at)), far = distance / 16, more = far / 2 - 1;
        use(distance % 16);
        if (!distance || far > 29) return BROKEN;
        token.back = 1 + (far < 4 ? far : ((2 + far % 2) << more) + use(more));
        return MORE;
    }

    __device__ void use_fixed_codes() const {
        for (int n = threadIdx.x; n < 320; n += blockDim.x) {
            code_lengths[n] = n < 144 ? 8 : n < 256 ? 9 : n < 280 ? 7 : n < 288 ? 8 : 5;
        }
        letters.build(code_lengths, 288);
        distances.build(code_lengths + 288, 32);
    }

    // Every thread reads the same bits. The lengths have a code of their own, kept in `distances`.
    __device__ bool read_codes(int& at) const {
        const byte order[19] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
        const int symbols = 257 + take(at, 5), all = symbols + 1 + take(at, 5), given = 4 + take(at, 4);
        const int thread = threadIdx.x;
        if (thread < 19) code_lengths[order[thread]] = thread < given ? peek(at + 3 * thread) & 7 : 0;
        at += 3 * given;
        distances.build(code_lengths, 19);
        for (int n = 0, length = 0, times; n < all; n += times) {
            const int entry = distances.find(peek(at)), symbol = entry / 16;
            at += entry % 16;
            times = symbol < 16 ? 1 : symbol < 18 ? 3 + take(at, symbol - 14) : 11 + take(at, 7);
            if (!entry || times > all - n || (symbol == 16 && n == 0)) return false;
            length = symbol < 16 ? symbol : symbol == 16 ? length : 0;
            for (int k = thread; k < times; k += blockDim.x) code_lengths[n + k] = length;
        }
        letters.build(code_lengths, symbols);
        distances.build(code_lengths + symbols, all - symbols);
        return true;
    }
};

__device__ bool checksum_is(unsigned stored, const Chunk& chunk) {
    if (threadIdx.x == 0) sums[0] = 1, sums[1] = chunk.size;
    __syncthreads();
    atomicAdd(sums, unsigned(chunk.sum % ADLER));
    atomicAdd(sums + 1, unsigned(chunk.weighted % ADLER));
    __syncthreads();
    return stored == (sums[1] % ADLER << 16 | sums[0] % ADLER);
}

// RFC 1950: two bytes that name Deflate with no dictionary, its blocks, and a checksum.
__device__ bool decode_zlib(const byte* in, int length, Chunk& chunk) {
    if (length < 7 || (in[0] & 0x8F) != 8 || (in[1] & 32) || big_endian(in, 2) % 31) return false;
    const int skew = (word)in % 4;
    const byte* base = in - skew;
    const Deflate code{(const unsigned*)base, 8 * (skew + length - 4)};
    int at = 8 * (skew + 2);
    for (bool is_last = false; !is_last;) {
        is_last = code.take(at, 1);
        const int kind = code.take(at, 2);
        if (kind == 0) {
            at = (at + 7) / 8 * 8;
            const int count = code.take(at, 16), check = code.take(at, 16);
            if (count + check != 0xFFFF || 8 * count > code.end - at) return false;
            if (!chunk.copy(base + at / 8, count)) return false;
            at += 8 * count;
            continue;
        }
        // Making the tables costs about as much as this many passes.
        chunk.patience -= 8;
        if (kind == 1) code.use_fixed_codes();
        if (kind == 3 || (kind == 2 && !code.read_codes(at)) || !expand(code, at, 0, chunk)) return false;
    }
    return (at + 7) / 8 * 8 == code.end && checksum_is(big_endian(in + length - 4, 4), chunk);
}

// Row n of `chunks` is a place in `staged` and a length, of under 2^27. Its `size` bytes go to
// `decoded` at n * size, and `is_sound[n]` says whether they are right. `item` is the size of the
// elements that were shuffled, or 1.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) decode(
    const byte* staged, const long long* chunks, byte* decoded, bool* is_sound,
    long long is_lz4, long long size, long long item) {
    const byte* in = staged + chunks[2 * blockIdx.x];
    const int length = chunks[2 * blockIdx.x + 1];
    Chunk chunk{decoded + blockIdx.x * size, int(size), int(item), int(size / item), 2048 + length / 8};
    const bool has_ended = is_lz4 ? decode_lz4(in, length, chunk) : decode_zlib(in, length, chunk);
    if (threadIdx.x == 0) is_sound[blockIdx.x] = has_ended && chunk.done == size;
}
