// The kernels of test_relay.py, which has their Python twins.

#include <gdsbatch.cuh>

using gdsbatch::Queue;

__device__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A row of `table` is an offset, a size and a place in `out`.
extern "C" __global__ void gather(Queue queue, const long long* table, char* out, int* statuses) {
    const long long* row = table + 3 * thread_number();
    statuses[thread_number()] = queue.read(row[0], row[1], out + row[2]);
}

// Each 8 bytes of the file are the offset of the next. A thread's `nodes` entry is read into again
// and again, so a stale copy in a cache would show.
extern "C" __global__ void chase(Queue queue, long long* nodes, int* statuses, long long steps) {
    long long* node = nodes + thread_number();
    for (int step = 0; step < steps; ++step) statuses[thread_number()] = queue.read(*node, 8, node);
}

// Posts eight requests, and then waits for the last `awaited` of them, backwards and twice.
extern "C" __global__ void burst(Queue queue, long long* out, int* statuses, long long awaited) {
    const int first = 8 * thread_number();
    gdsbatch::Ticket tickets[8];
    for (int n = 0; n < 8; ++n) tickets[n] = queue.post(8 * (first + n), 8, out + first + n);
    for (int n = 7; n >= 8 - awaited; --n) {
        gdsbatch::Ticket copy = tickets[n];
        queue.wait(copy);
        statuses[first + n] = queue.poll(tickets[n]);
    }
}

#ifdef __CUDACC__
// One thread of each block reads, while the rest hold on to the multiprocessor.
extern "C" __global__ void __launch_bounds__(1024) crowd(Queue queue, char* out, long long size) {
    if (threadIdx.x == 0) queue.read(blockIdx.x * 2 * size, size, out + blockIdx.x * size);
    __syncthreads();
}
#endif
