"""A worker's device: its stream, static buffers and CUDA graphs."""
