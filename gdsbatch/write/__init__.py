"""From slices to aligned writes to a published file."""
