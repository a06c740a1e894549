"""The job loop, and what feeds it, saves its work and watches it."""
