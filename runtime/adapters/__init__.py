"""LoRAs and textual inversions, applied to the weights of loaded modules."""
