"""Moving bytes between files and staging buffers: the queue and its engines."""
