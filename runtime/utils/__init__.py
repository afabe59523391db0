"""Helpers that the compiler, the runtime and the handlers all use."""
