"""Which files a job reads, and which rows of them: folders, patterns, pipes, extents and Python iterables."""
