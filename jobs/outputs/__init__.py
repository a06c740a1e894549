"""A completion becomes a record, and records become the output file."""
