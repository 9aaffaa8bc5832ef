"""Reading arrays.

A key (what goes in `array[key]`) becomes a slab, which is cut into boxes. A window of slabs is
planned together: `coalesce` merges its requests into transfers, `fetcher` reads them into staging
buffers in batches, and `delivery` decodes them and copies the boxes into the results.
"""
