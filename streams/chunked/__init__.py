"""Arrays that come in chunks: Dask, Zarr, HDF5 and xarray."""
