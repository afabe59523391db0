"""Triton Inference Server: the models, and the repository that holds them."""
