"""Decides from a configuration alone, on fake weights, whether the transformers back end runs a model rightly."""
