"""The parts that the fused decoder builds its layers from, written in terms of the kernel interface."""
