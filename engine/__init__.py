"""Requests in, completions out: the plan, the scheduler, the KV cache, models and sampling."""
