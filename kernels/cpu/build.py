"""Compiles the C kernels for this processor at first use, caches the library on disk, and binds it with ctypes."""

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from infer.kernels.cache_folder import cache_folder, publish
from infer.kernels.interface import KernelsUnavailable

SOURCES = Path(__file__).parent

_EXPORTED = re.compile(r"^EXPORT (\w+) (\w+)\((.*?)\)", re.MULTILINE | re.DOTALL)  # result type, name, parameters
_SCALAR_TYPES = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "void": None}

_FLAGS = (
    *("-O3", "-std=gnu11", "-fno-math-errno", "-fvisibility=hidden", "-pthread", "-fPIC", "-shared"),
    "-ffp-contract=off",  # vector.h says why
    "-falign-functions=64",  # or a change to one kernel shifts the others' loops, and their speed with them
    "-fno-schedule-insns",  # on Arm, gcc's early scheduler hoists loads until a tile no longer fits the registers
)
_NATIVE = ("-march=native",) if platform.machine().lower() in ("x86_64", "amd64") else ("-mcpu=native",)
_PROCESSOR_FIELDS = (
    *("vendor_id", "cpu family", "model", "flags"),  # x86
    *("Features", "CPU implementer", "CPU part"),  # Arm
    *("cpu", "isa"),  # POWER and RISC-V
)
_ADVICE = "install gcc or clang (on Debian or Ubuntu: apt install build-essential), or name a C compiler in $CC"


def load_kernels(target: Sequence[str] | None = None) -> ctypes.CDLL:
    """Builds all the C files as one unit, so that the compiler starts and parses the intrinsics headers only once."""
    paths = sorted(SOURCES.glob("*.c"))
    library = load_library("".join(f'#include "{path.name}"\n' for path in paths), target)
    for path in paths:
        _declare_types(library, path.read_text(encoding="utf-8"))
    return library


def _declare_types(library: ctypes.CDLL, source: str) -> None:
    """Gives ctypes the signature of each function that `source` exports. It would otherwise take all to be int."""
    for result, name, parameters in _EXPORTED.findall(source):
        function = getattr(library, name)
        function.restype = _SCALAR_TYPES[result]
        declared = [] if parameters == "void" else parameters.split(",")
        function.argtypes = [ctypes.c_void_p if "*" in each else _SCALAR_TYPES[each.split()[0]] for each in declared]


def load_library(code: str, target: Sequence[str] | None = None) -> ctypes.CDLL:
    """Load `code`, which may include this folder's files, compiling it unless it is cached.

    `target` is the compiler's flags for the instruction set; the default is all that this processor has.
    """
    command = [*_compiler(), *_FLAGS, *(_NATIVE if target is None else target)]
    name = f"cpu-{_fingerprint(code, command)}"
    folder = cache_folder()
    if folder and (cached := _load_cached(folder, name)):
        return cached
    try:
        with tempfile.TemporaryDirectory(prefix="infer-", ignore_cleanup_errors=True) as scratch:
            built = _compile(code, command, Path(scratch) / f"{name}.so")
            if folder:
                content = built.read_bytes()  # racing builders write the same bytes, or get different names
                with contextlib.suppress(OSError):  # read-only, full, or mounted noexec
                    return ctypes.CDLL(str(publish(folder / f"{name}-{_digest(content)}.so", content)))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise KernelsUnavailable(
            f"the cpu kernels could not be built and loaded ({error}): "
            "point $INFER_CACHE_DIR and $TMPDIR at folders that you may write to and run programs from"
        ) from error


def _compiler() -> list[str]:
    named = os.environ.get("CC", "").strip()
    if not named:
        if found := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
            return [found]
        raise KernelsUnavailable(f"the cpu kernels need a C compiler, and none is on the PATH: {_ADVICE}")
    with contextlib.suppress(ValueError):  # an unclosed quote
        program, *arguments = shlex.split(named)
        if found := shutil.which(program):
            return [found, *arguments]
    raise KernelsUnavailable(f"the cpu kernels need a C compiler, and $CC ({named}) is not a program: {_ADVICE}")


def _fingerprint(code: str, command: list[str]) -> str:
    """Hashes all that affects the library. The compiler's size and mtime stand in for its version, to save a run."""
    compiler = os.stat(command[0])
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    parts = (code, sources, command, compiler.st_size, compiler.st_mtime_ns, _processor(), platform.libc_ver())
    return _digest(repr(parts).encode())


def _processor() -> list[str]:
    """Identifies the processor, since the nodes of a cluster may differ and still share a cache folder."""
    try:
        with open("/proc/cpuinfo") as lines:
            first = list(iter(lambda: lines.readline().strip(), ""))
    except OSError:
        return [platform.machine(), platform.node()]
    return [platform.machine(), *(line for line in first if line.partition(":")[0].strip() in _PROCESSOR_FIELDS)]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _load_cached(folder: Path, name: str) -> ctypes.CDLL | None:
    """Verifies the content against the digest in the file's name, since loading a damaged library can crash."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{name}-*.so"):
            with contextlib.suppress(OSError):
                if path.name == f"{name}-{_digest(path.read_bytes())}.so":
                    return ctypes.CDLL(str(path))
    return None


def _compile(code: str, command: list[str], library: Path) -> Path:
    arguments = [*command, f"-I{SOURCES}", "-x", "c", "-", "-o", str(library), "-lm"]
    run = subprocess.run(arguments, input=code, capture_output=True, text=True, errors="replace")
    if run.returncode or not library.exists():
        lines = run.stderr.strip().splitlines() or [f"exit status {run.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise KernelsUnavailable(f"{command[0]} could not compile the cpu kernels ({reason}): {_ADVICE}")
    return library
