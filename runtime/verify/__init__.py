"""Loaded modules against reference outputs. Builds use this, and so does the first load after `--arch`."""
