"""Dask arrays: graphs whose tasks call the library on chunks, of whatever library those are."""

from lsq_xp._dask.linear import lstsq, predict_rows, summarize
from lsq_xp._dask.series import predict_series, series

__all__ = ["lstsq", "predict_rows", "predict_series", "series", "summarize"]
