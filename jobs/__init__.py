"""Files in, files out: rows, records, the checkpoint, signals and workers."""
