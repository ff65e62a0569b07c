"""The GPU back end: kernels compiled through Triton."""
