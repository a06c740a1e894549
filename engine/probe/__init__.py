"""The probe: runs a model on fake weights, to find out whether the transformers back end gives its true results."""
