"""Triton kernels for the fused ops. The autotuner times each against the libraries' kernel for its op."""

# Each op that has kernels of ours, and the module that they are in. Importing those needs Triton.
TUNED_OPS = {
    "attention": "attention",
    "conv": "gemm",
    "group_norm": "group_norm",
    "layer_norm": "layer_norm",
    "linear": "gemm",
    "upsample_conv": "gemm",
}
