"""The folder `OUT.job`, whose format docs/checkpoint.md describes."""
