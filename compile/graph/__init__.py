"""Export of the stock modules, and exact rewrites into a few fused ops."""
