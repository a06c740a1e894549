"""A row becomes an engine request: parsing, sampling parameters, templates, tokenizing and truncation."""
