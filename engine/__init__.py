"""Requests in, completions out: the scheduler, the KV cache, models and sampling. Start with engine.py."""
