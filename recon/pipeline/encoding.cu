// Converts float32 slices to the output's type, and counts the values that are lost on the way.
//
// Memory: `slices` and `encoded` are (slices, pixels). An element of `encoded` has `size` bytes. It is
// an integer from 0 to `top`, or a float if `top` is 0; float32 is not written. `counts` is (2, slices):
// the values outside `low` to `high`, and those that are not finite.
//
// Threads: blockIdx.x is the slice. The threads of all blockIdx.y step through its pixels together.

extern "C" __global__ void encode(
    const float* slices, unsigned char* encoded, unsigned* counts, long long pixels, float low,
    float high, float top, float scale, long long size) {
    const long long first = blockIdx.x * pixels;
    unsigned clipped = 0, not_finite = 0;
    for (long long n = blockIdx.y * blockDim.x + threadIdx.x; n < pixels; n += gridDim.y * blockDim.x) {
        const float value = slices[first + n], kept = fminf(fmaxf(value, low), high);
        clipped += value < low || value > high;
        not_finite += !isfinite(value);
        unsigned short word = fminf(rintf((kept - low) * scale), top);
        if (top == 0) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(word) : "f"(kept));
        if (size == 1) encoded[first + n] = word;
        if (size == 2) ((unsigned short*)encoded)[first + n] = word;
    }
    if (clipped) atomicAdd(counts + blockIdx.x, clipped);
    if (not_finite) atomicAdd(counts + gridDim.x + blockIdx.x, not_finite);
}
