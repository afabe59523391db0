"""A diffusers pipeline in memory as a checkpoint on disk. The pipeline is only read."""
