"""Tensor parallelism: one fused decoder split over several processes, which from outside are one runner."""
