"""Hot loops, as `name.cu` for the GPU and its Numba twin `name.py`. See `gdsbatch.kernels`."""
