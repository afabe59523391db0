"""Triton kernels for the fused ops. Each is one candidate among the libraries' (see `tuning`)."""

# Each op that has kernels of ours, and the module that they are in. Importing those needs Triton.
TUNED_OPS = {
    "attention": "attention",
    "conv": "product",
    "group_norm": "group_norm",
    "layer_norm": "layer_norm",
    "linear": "product",
    "upsample_conv": "product",
}
