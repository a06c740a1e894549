"""The public Python API, which docs/python.md describes. Every name that is not in `__all__` is private."""

from infer.engine.core.errors import Refusal
from infer.jobs.api.functions import Summary, generate, run
from infer.jobs.api.llm import LLM
from infer.jobs.api.options import CallOptions, LLMOptions, Options, RunOptions
from infer.jobs.core.errors import Failure, Stopped

__all__ = [
    "LLM",
    "CallOptions",
    "Failure",
    "LLMOptions",
    "Options",
    "Refusal",
    "RunOptions",
    "Stopped",
    "Summary",
    "generate",
    "run",
]
