// A helix's redundancy weights, and back-projection with them in float32.
//
// A view's share of a voxel is its weight over the sum of the weights of all views that measure the
// same level line through the voxel: those a whole number of turns away, and those opposite. A weight
// is the strength of the view's pass, times a window that falls to zero at the detector's top and bottom.
//
// Layout: `shares` is (views, nz, ny, nx), for the nodes of a lattice of voxels. `own` and `table` are
// those of geometry/passes.py. The other arrays are as in cone.cu.
// Threads: in `find_shares`, blockIdx.y is the view and a thread has the nodes above one (x, y). In
// `back_project` a thread has DEPTH voxels above each other.

constexpr int DEPTH = 8;
constexpr float PI = 3.14159265f;

// For a cone beam: what the ramp and the Hilbert filter take, as `parts` (2, views, rows, columns). With g
// in `block`, u from the axis and the source at R, they are (1 + u^2 / R^2) g and dg/dtheta / R - u g / R^2.
// The derivative is the change to the view that is `apart` further on, times a rate. A shift between the two
// adds a derivative along the row, which is the ramp's. `by_view` has the rate, the axis's column, and that
// shift times the rate. blockIdx.x is the view and blockIdx.y the row.
extern "C" __global__ void differentiate(
    const float* __restrict__ block, float* __restrict__ parts, const float* __restrict__ by_view,
    const int* __restrict__ apart, int columns, float divergence) {
    const int view = blockIdx.x;
    const long long frame = (long long)gridDim.y * columns, line = view * frame + blockIdx.y * columns;
    const float rate = by_view[3 * view], center = by_view[3 * view + 1], drift = by_view[3 * view + 2];
    for (int n = threadIdx.x; n < columns; n += blockDim.x) {
        const float here = block[line + n], next = block[line + apart[view] * frame + n], fan = (n - center) * divergence;
        parts[line + n] = here * (1 + fan * fan + drift);
        parts[gridDim.x * frame + line + n] = (next - here) * rate - here * fan * divergence;
    }
}

__device__ float window(float height, float low, float high, float taper) {
    const float rise = __saturatef(fminf(height - low, high - height) / (taper * (high - low)));
    return rise * rise * (3 - 2 * rise);
}

// The sum of the weights of one direction's passes, for a point that they see from `low` to `high`.
__device__ float sum_of_passes(const float2* passes, int most, float z, float low, float high, float taper) {
    int n = 0;
    for (int end = most; n < end;) {
        const int middle = (n + end) / 2;
        if (z + passes[middle].x <= low) n = middle + 1;
        else end = middle;
    }
    float total = 0;
    for (; n < most && z + passes[n].x < high; ++n) total += passes[n].y * window(z + passes[n].x, low, high, taper);
    return total;
}

extern "C" __global__ void find_shares(
    float* __restrict__ shares, const float* __restrict__ own, const float2* __restrict__ table,
    int directions, int most, int has_opposites, int nz, int ny, int nx,
    float x0, float y0, float z0, float across, float along, float radius, float z_first, float z_last,
    float low, float low_slope, float high, float high_slope, float divergence, float taper) {
    const int node = blockIdx.x * blockDim.x + threadIdx.x, view = blockIdx.y;
    if (node >= ny * nx) return;
    const int direction = own[3 * view];
    const float height = own[3 * view + 1], strength = own[3 * view + 2];
    const float x = x0 + node % nx * across, y = y0 - node / nx * across;
    float sine, cosine;
    sincospif(2.0f * direction / directions, &sine, &cosine);
    const float depth = y * cosine - x * sine;
    // Nodes outside the field of view, or beyond the last slice, take the shares of the nearest inside.
    const float shrink = radius / fmaxf(hypotf(x, y), radius);
    const float t = shrink * (x * cosine + y * sine), d = shrink * depth;
    const float away = PI - 2 * atan2f(t * divergence, 1 + d * divergence);
    const float far = d * cosf(away) - t * sinf(away);
    // The opposite view lies between two directions of the table.
    const float place = direction + away / (2 * PI) * directions, part = place - floorf(place);
    const float2* before = table + int(place) % directions * most;
    const float2* after = table + (int(place) + 1) % directions * most;
    // With opposite views, a cone's weight is one over the distance, and not over its square.
    const float gain = has_opposites ? 1 + depth * divergence : 1;
    const float own_low = low + low_slope * d, own_high = high + high_slope * d;
    const float far_low = low + low_slope * far, far_high = high + high_slope * far;
    for (int k = 0; k < nz; ++k) {
        const float z = fminf(fmaxf(z0 + k * along, z_first), z_last);
        float share = strength * window(z + height, own_low, own_high, taper);
        if (share > 0) {
            float total = sum_of_passes(table + direction * most, most, z, own_low, own_high, taper);
            if (has_opposites) {
                total += (1 - part) * sum_of_passes(before, most, z, far_low, far_high, taper) +
                         part * sum_of_passes(after, most, z, far_low, far_high, taper);
            }
            share *= gain / fmaxf(total, share);
        }
        shares[((long long)view * nz + k) * ny * nx + node] = share;
    }
}

// The top and bottom rows are repeated without end, since an interpolated share reaches a little way
// beyond the detector. `matrices` and `shares` begin with the band's view `first_view`.
extern "C" __global__ void back_project(
    const float* __restrict__ band, float* __restrict__ volume, const float4* __restrict__ matrices,
    const float* __restrict__ shares, int capacity, long long views, int width, int first, int last,
    int x0, int y0, int z0, int breadth, int height, int depth, int first_view, int view_count,
    int across, int along, int nz, int ny, int nx) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y;
    const int k0 = blockIdx.z * DEPTH;
    if (i >= breadth || j >= height) return;
    const int from_x = x0 % across + i, from_y = y0 % across + j;
    const float x = x0 + i, y = y0 + j, fx = from_x % across / float(across), fy = from_y % across / float(across);
    float sum[DEPTH] = {};
    for (int view = 0; view < view_count; ++view) {
        const float4 a = matrices[3 * view], b = matrices[3 * view + 1], c = matrices[3 * view + 2];
        const float* frame = band + (long long)(first_view + view) * width;
        auto share_in = [&](int layer) {
            const float* s = shares + (((long long)view * nz + layer) * ny + from_y / across) * nx + from_x / across;
            return (1 - fy) * (s[0] + fx * (s[1] - s[0])) + fy * (s[nx] + fx * (s[nx + 1] - s[nx]));
        };
        int layer = (z0 % along + k0) / along, above = (z0 + k0) % along;
        float lower = share_in(layer), upper = share_in(layer + 1);
#pragma unroll
        for (int k = 0; k < DEPTH; ++k, ++above) {
            if (k0 + k >= depth) break;
            if (above == along) above = 0, lower = upper, upper = share_in(++layer + 1);
            const float share = lower + (upper - lower) * above / along, z = z0 + k0 + k;
            const float inverse = __frcp_rn(c.x * x + c.y * y + c.z * z + c.w);
            const float u = (a.x * x + a.y * y + a.z * z + a.w) * inverse;
            if (!(share > 0 && u > -1 && u < width)) continue;
            const float v = fminf(fmaxf((b.x * x + b.y * y + b.z * z + b.w) * inverse, first), last);
            const int column = floorf(u), row = v, p = max(column, 0), q = min(column + 1, width - 1);
            const float right = column + 1 < width ? u - column : 0, left = column >= 0 ? column + 1 - u : 0;
            const float* top = frame + row % capacity * views * width;
            const float* bottom = frame + min(row + 1, last) % capacity * views * width;
            const float here = left * top[p] + right * top[q], next = left * bottom[p] + right * bottom[q];
            sum[k] += share * inverse * inverse * (here + (v - row) * (next - here));
        }
    }
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
        if (k0 + k < depth) volume[((long long)(k0 + k) * height + j) * breadth + i] += sum[k];
    }
}
