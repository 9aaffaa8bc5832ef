"""The path of a scan, the grid of a volume, and the weight of each ray."""
