"""The transformers back end: transformers' own modules, run over our paged KV cache."""
