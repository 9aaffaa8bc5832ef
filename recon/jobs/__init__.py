"""Work that outlives a process: resuming, batches and clusters."""
