"""Threaded, vectorised C kernels, compiled at first use."""
