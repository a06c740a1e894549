"""Structured outputs: grammars that constrain an answer, and a reasoning model's block of thinking."""
