"""Reasoning and tool-call parsers, learnt from a model's own files and not kept in a table by family."""
