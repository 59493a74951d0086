"""Serves the models of a workspace over the Open Inference Protocol. It needs no torch or Dask."""
