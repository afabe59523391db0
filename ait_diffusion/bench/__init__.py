"""Timings of a bundle beside its peers, and of its kernels beside their floors."""
