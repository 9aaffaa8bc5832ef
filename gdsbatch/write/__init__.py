"""Writing volumes: slices become aligned writes to a temporary output, which is then renamed."""
