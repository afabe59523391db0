"""Back ends turn a Program into a `.so`."""
