"""A CUDA build of torch against a GPU that runs nothing. `make test-torch` runs these."""
