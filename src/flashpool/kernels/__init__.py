"""Kernels for every back end, written in the language of `flashpool.trace`."""
