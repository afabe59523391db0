"""The AOTInductor back end, for CUDA and the CPU."""
