// The two halves of a step of total-variation denoising, which denoising.py explains.
//
// Layout: `image` and `noisy` are (slices, y, x), and `flow` is (slices, 3, y, x) with its
// components in that order. The gradient is forward differences, and zero at the volume's far
// faces, where the flow therefore stays zero.
// Threads: one for each voxel. blockIdx.y counts the slices from `first` on.

extern "C" __global__ void image_of_flow(
    float* image, const float* flow, int first, int height, int breadth, const float* noisy,
    float strength, float lowest) {
    const long long plane = (long long)height * breadth, slice = first + blockIdx.y;
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= plane) return;
    const float *z = flow + 3 * slice * plane + at, *y = z + plane, *x = y + plane;
    float divergence = *z + *y + *x;
    if (slice) divergence -= z[-3 * plane];
    if (at >= breadth) divergence -= y[-breadth];
    if (at % breadth) divergence -= x[-1];
    const float value = noisy[slice * plane + at] + strength * divergence;
    // Unlike fmaxf, this lets a NaN through to be noticed.
    image[slice * plane + at] = value < lowest ? lowest : value;
}

// `last` is the volume's last slice, which may lie beyond those that are held.
extern "C" __global__ void steer_flow(
    const float* image, float* flow, int first, int height, int breadth, int last, float rate) {
    const long long plane = (long long)height * breadth, slice = first + blockIdx.y;
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= plane) return;
    const float* u = image + slice * plane + at;
    float *z = flow + 3 * slice * plane + at, *y = z + plane, *x = y + plane;
    const float new_z = slice < last ? *z + rate * (u[plane] - *u) : 0;
    const float new_y = at + breadth < plane ? *y + rate * (u[breadth] - *u) : 0;
    const float new_x = (at + 1) % breadth ? *x + rate * (u[1] - *u) : 0;
    const float scale = rsqrtf(fmaxf(new_z * new_z + new_y * new_y + new_x * new_x, 1));
    *z = scale * new_z;
    *y = scale * new_y;
    *x = scale * new_x;
}
