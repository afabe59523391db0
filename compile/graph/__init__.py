"""Export of the reference modules, and exact rewrites into a few fused ops."""
