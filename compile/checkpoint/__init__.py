"""A model's name or path to its diffusers and transformers modules."""
