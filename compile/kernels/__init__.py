"""Triton kernels for the fused ops. Each is one candidate among the libraries' (see `tuning`)."""
