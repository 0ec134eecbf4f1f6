"""Custom CPU kernels that replace some of ggml's operations. The server also works without this package."""
