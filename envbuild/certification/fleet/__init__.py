"""Run a plan on many machines with Dask. Only this package imports Dask, an optional extra."""
