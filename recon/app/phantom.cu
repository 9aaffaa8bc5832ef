// Exact line integrals through ellipsoids, for parallel or cone beam.
//
// Layout: `out` is (views, rows, columns). `rays` is (views, 2, 3, 3): two matrices that take a pixel's
// (column, row, 1) to the origin and the direction of its ray. `shapes` is (count, 13): an
// ellipsoid's centre, a 3 x 3 matrix that maps it to the unit ball, and its density.
// Threads: a thread has one pixel. blockIdx.y is the row and blockIdx.z the view.

extern "C" __global__ void project(
    float* out, const double* rays, const double* shapes, long long count, long long columns) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y, view = blockIdx.z;
    if (column >= columns) return;
    double ray[6];
    for (int n = 0; n < 6; ++n) {
        const double* terms = rays + 18 * view + 3 * n;
        ray[n] = terms[0] * column + terms[1] * row + terms[2];
    }
    double total = 0;
    for (const double* shape = shapes; shape < shapes + 13 * count; shape += 13) {
        double a = 0, b = 0, c = -1;
        for (int i = 0; i < 3; ++i) {
            double origin = 0, direction = 0;
            for (int j = 0; j < 3; ++j) {
                origin += shape[3 + 3 * i + j] * (ray[j] - shape[j]);
                direction += shape[3 + 3 * i + j] * ray[3 + j];
            }
            a += direction * direction, b += direction * origin, c += origin * origin;
        }
        if (b * b > a * c) total += shape[12] * 2 * sqrt(b * b - a * c) / a;
    }
    out[(view * (long long)gridDim.y + row) * columns + column] = total * norm3d(ray[3], ray[4], ray[5]);
}
