"""Task graphs over row blocks, and their execution on a cluster or on a local Dask scheduler."""
