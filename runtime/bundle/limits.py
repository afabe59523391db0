"""Limits that are compiled into a bundle's modules. Raising one takes a new format version."""

MAX_PROMPT_CHUNKS = 6  # CLIP reads a prompt in chunks of 75 tokens.
MAX_CLIP_SKIP = 4
MAX_TIMESTEPS = 4096  # Some schedulers call the UNet more than once per step.
MAX_CONTROLNETS = 8
SPARE_TOKENS = 512  # Rows at the end of each token embedding, for textual inversions.
