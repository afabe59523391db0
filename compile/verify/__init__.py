"""A build against diffusers in fp32: each module alone, then whole images."""
