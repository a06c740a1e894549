"""Runs a kernel under Triton's interpreter, however and whenever Triton was imported.

TRITON_INTERPRET takes effect as each `@triton.jit` is evaluated, and Triton's own `tl.max` and `tl.sum` are such
functions: once any library has imported Triton, setting it comes too late. But the interpreter works by swapping
the language's operations for numpy's during a launch, and undoing that after. We add our swaps to its list.
"""

from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.language import core  # noqa: F401 (see _swap_language)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_tritons_swaps = interpreter._patch_lang
_tritons_cast = interpreter.InterpreterBuilder.cast_impl
_tritons_dot = interpreter.InterpreterBuilder.create_dot


def interpret(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
    """Run the programs one after another. The swaps are process-wide, so only one thread may be in here."""
    with mock.patch.object(interpreter, "_patch_lang", _swap_language), np.errstate(all="ignore"):
        interpreter.InterpretedFunction(kernel.fn)[(programs,)](**arguments)


def _swap_language(_kernel: Any) -> Any:
    # Triton swaps within the modules that it finds among a function's globals. Kernels use `tl` and Triton's own
    # functions use `core`, so we show it a function that has both.
    swaps = _tritons_swaps(_swap_language)
    swaps.set_attr(JITFunction, "__call__", _call_as_python)
    swaps.set_attr(interpreter.InterpretedFunction, "__call__", _call_as_python)
    # A loop's bound is an array of one element. Triton 3.6 gives that to int(), which recent numpy refuses.
    swaps.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())
    swaps.set_attr(interpreter.InterpreterBuilder, "cast_impl", _cast)
    swaps.set_attr(interpreter.InterpreterBuilder, "create_dot", _dot)
    return swaps


def _cast(builder: Any, source: Any, target: Any) -> Any:
    """numpy has no bfloat16. Triton keeps its bits as integers, and cuts off where a GPU would round."""
    if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
        bits = np.ascontiguousarray(source.data, np.float32).view(np.uint32)
        rounded = np.where(np.isnan(source.data), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)
    return _tritons_cast(builder, source, target)


def _dot(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    """Triton would multiply those integers."""
    return _tritons_dot(builder, _cast(builder, left, tl.float32), _cast(builder, right, tl.float32), *rest)


def _call_as_python(function: Any, *arguments: Any, **named: Any) -> Any:
    return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **named)
