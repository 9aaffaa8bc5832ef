import os

# The test workers already fill the cores, and idle BLAS threads spin. NumPy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
