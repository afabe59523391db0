"""The AITemplate back end, for CUDA."""
