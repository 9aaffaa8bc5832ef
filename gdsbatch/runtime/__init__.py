"""What every other folder needs: devices, kernels, errors, sizes, files and locks."""
