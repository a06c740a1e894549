"""`python -m infer.cli`."""

from infer.cli.main import console

console()
