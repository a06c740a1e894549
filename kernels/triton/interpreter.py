"""Runs a kernel under Triton's interpreter, however and whenever Triton was imported.

TRITON_INTERPRET takes effect as each `@triton.jit` is evaluated, and Triton's own `tl.max` and `tl.sum` are such
functions: once any library has imported Triton, setting it comes too late. But the interpreter works by swapping
the language's operations for numpy's during a launch, and undoing that after. We add our swaps to its list.
"""

from typing import Any
from unittest import mock

import triton.language as tl
from triton.language import core  # noqa: F401 (see _swap_language)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_tritons_swaps = interpreter._patch_lang


def interpret(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
    """Run the programs one after another. The swaps are process-wide, so only one thread may be in here."""
    with mock.patch.object(interpreter, "_patch_lang", _swap_language):
        interpreter.InterpretedFunction(kernel.fn)[(programs,)](**arguments)


def _swap_language(_kernel: Any) -> Any:
    # Triton swaps within the modules that it finds among a function's globals. Kernels use `tl` and Triton's own
    # functions use `core`, so we show it a function that has both.
    swaps = _tritons_swaps(_swap_language)
    swaps.set_attr(JITFunction, "__call__", _call_as_python)
    swaps.set_attr(interpreter.InterpretedFunction, "__call__", _call_as_python)
    # A loop's bound is an array of one element. Triton 3.6 gives that to int(), which recent numpy refuses.
    swaps.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())
    return swaps


def _call_as_python(function: Any, *arguments: Any, **named: Any) -> Any:
    return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **named)
