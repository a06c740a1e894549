"""What each step computes: continuous batching, the waiting queue and preemption. No torch."""
