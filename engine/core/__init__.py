"""Plain types that every other folder shares: requests, sampling parameters, sequences and batches. No torch."""
