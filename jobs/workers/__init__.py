"""Engines in child processes, and what is done when one fails."""
