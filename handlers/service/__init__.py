"""The request service that every server wraps: continuous batching on one device."""
