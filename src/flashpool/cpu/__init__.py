"""The CPU back end: kernels compiled through llvmlite, run on torch's threads."""
