"""Runs a batch on a device: input tensors, CUDA graphs, swaps, the memory profile and the self-check."""
