"""The wrappers of llama.cpp, mtmd and numba, and the host's resources."""
