// Weights and pads detector rows for filtering. Two rows are packed into each complex line.
//
// Layout: `block` is (views, rows, columns). `packed` is (pairs, views, length): pair p has row 2p as
// its real part and row 2p + 1 as its imaginary part, with column 0 at index `lead`. `weights` is
// (views, weight_columns), where weight_columns is 1 or `columns`. `pads` is (length, 2): the padding
// is its first column times the row's left edge value, plus its second times the right one.
// Threads: blockIdx.x is the view and blockIdx.y the pair. The block's threads step along the line.

extern "C" __global__ void pack(
    const float* __restrict__ block, float2* __restrict__ packed, const float* __restrict__ weights,
    const float2* __restrict__ pads, long long rows, long long columns, long long weight_columns,
    long long length, long long lead) {
    const long long view = blockIdx.x, row = 2 * blockIdx.y;
    const float* even = block + (view * rows + row) * columns;
    const float* weight = weights + view * weight_columns;
    const bool has_odd = row + 1 < rows;
    auto weighted = [&](int c) {
        const float w = weight[weight_columns > 1 ? c : 0];
        return make_float2(w * even[c], has_odd ? w * even[columns + c] : 0.0f);
    };
    const float2 left = weighted(0), right = weighted(columns - 1);
    float2* line = packed + (blockIdx.y * (long long)gridDim.x + view) * length;
    for (int n = threadIdx.x; n < length; n += blockDim.x) {
        const int c = n - lead;
        const float2 value = c >= 0 && c < columns ? weighted(c) : make_float2(0, 0);
        const float2 pad = pads[n];
        line[n] = make_float2(value.x + pad.x * left.x + pad.y * right.x,
                              value.y + pad.x * left.y + pad.y * right.y);
    }
}
