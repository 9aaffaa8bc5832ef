// Copies matrices of (rows, columns) to matrices of (columns, rows), with the strides given.
//
// Threads: a thread block of 32 x 8 passes a tile of 32 x 32 through shared memory, so that both its
// reads and its writes are of neighbours. blockIdx.x counts tiles of columns, matrix after matrix.

extern "C" __global__ void transpose(
    const float* __restrict__ source, float* __restrict__ target, int rows, int columns,
    long long source_matrix, long long source_line, long long target_matrix, long long target_line) {
    __shared__ float tile[32][33];
    const int tiles = (columns + 31) / 32, matrix = blockIdx.x / tiles;
    const int row = 32 * blockIdx.y, column = 32 * (blockIdx.x % tiles), lane = threadIdx.x;
    source += matrix * source_matrix + row * source_line + column;
    target += matrix * target_matrix + column * target_line + row;
#pragma unroll
    for (int step = 0; step < 32; step += 8) {
        const int n = step + threadIdx.y;
        if (row + n < rows && column + lane < columns) tile[n][lane] = source[n * source_line + lane];
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < 32; step += 8) {
        const int n = step + threadIdx.y;
        if (column + n < columns && row + lane < rows) target[n * target_line + lane] = tile[lane][n];
    }
}
