"""Asks NVIDIA's and AMD's drivers which GPUs this process may use, without torch."""

import errno
import json
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    architecture: str  # such as sm_90 or gfx90a. Empty if the driver does not say
    memory: int = 0  # all that it has, in bytes. 0 if the driver does not say

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture})" if self.architecture else self.name


class Driver(NamedTuple):
    """What a driver shows. One that is not installed shows nothing."""

    cards: tuple[Card, ...] = ()
    cuda: tuple[int, int] | None = None  # the newest version that it supports
    fault: str = ""  # why it does not start, and what to do about that
    has_cards: bool = False  # a driver with a fault lists none, but there may be other signs of them

    def __str__(self) -> str:
        cards = ", ".join(f"{count} x {card}" for card, count in Counter(map(str, self.cards)).items())
        supported = self.cuda and f"the driver supports CUDA {self.cuda[0]}.{self.cuda[1]}"
        return "; ".join(filter(None, [cards or "none", supported, self.fault]))


# CUDA's driver knows best which GPUs CUDA_VISIBLE_DEVICES, a container and MIG leave. A bare interpreter asks it,
# because a process that has initialised CUDA can no longer fork safely, and a faulty driver may hang.
_ASK_CUDA = """
import ctypes
ctypes.CDLL(None).prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL
cuda = ctypes.CDLL("libcuda.so.1")

def ask(function, *arguments, kind=ctypes.c_int):
    answer = kind()
    return 0 if not hasattr(cuda, function) or cuda[function](ctypes.byref(answer), *arguments) else answer.value

def describe(number):
    card, name = ask("cuDeviceGet", number), ctypes.create_string_buffer(256)
    if hasattr(cuda, "cuDeviceGetName"):
        cuda.cuDeviceGetName(name, len(name), card)
    major, minor = (ask("cuDeviceGetAttribute", attribute, card) for attribute in (75, 76))
    memory = ask("cuDeviceTotalMem_v2", card, kind=ctypes.c_size_t)
    return name.value.decode(errors="replace") or "NVIDIA GPU", f"sm_{major}{minor}" if major else "", memory

error = cuda.cuInit(0)
cards = [describe(number) for number in range(0 if error else ask("cuDeviceGetCount"))]
import json
print(json.dumps([error, ask("cuDriverGetVersion"), cards]))
"""
_ANSWER_WITHIN = 60  # seconds
_NO_CARDS = (0, 34, 100, 101)  # cuInit's success, a stub library, no device, and a bad CUDA_VISIBLE_DEVICES
_FAULTS = {  # each comes from a loaded kernel module, so there are cards
    802: "the machine is not ready. On one with NVSwitch, start nvidia-fabricmanager, of the driver's own version",
    803: "libcuda and the kernel module are of different versions. Reboot if the driver has been updated, and keep "
    "any other libcuda out of LD_LIBRARY_PATH",
    804: "libcuda is newer than the kernel module, which these GPUs do not allow. Reboot if the driver has been "
    "updated, or take CUDA's compat folder out of LD_LIBRARY_PATH",
}
_OTHER_FAULT = "see what `nvidia-smi` says, and reload the nvidia_uvm module or reboot"
_OWN_MEMORY = (1, 2)  # the values of an AMD memory bank's heap_type that mean the card's own
_BORROWING = ("gfx1103", "gfx115")  # graphics in a processor, which can use more of the host's memory than they list
ROOT = Path("/")


def nvidia_driver() -> Driver:
    if _hides_all("CUDA_VISIBLE_DEVICES"):
        return Driver()
    try:
        command = [sys.executable, "-I", "-S", "-c", _ASK_CUDA]
        asked = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_WITHIN)
        error, version, cards = json.loads(asked.stdout.splitlines()[-1])  # a wrapper of libcuda may print too
    except (OSError, LookupError, ValueError, subprocess.SubprocessError):
        return Driver()
    cuda = (version // 1000, version % 1000 // 10) if version else None
    if error in _NO_CARDS:
        return Driver(tuple(Card(*card) for card in cards), cuda, has_cards=bool(cards))
    # On a machine that has the library and no card, cuInit may fail with any error.
    has_cards = error in _FAULTS or any(ROOT.glob("dev/nvidia[0-9]*"))
    fault = f"NVIDIA's driver does not start (CUDA error {error}): {_FAULTS.get(error, _OTHER_FAULT)}"
    return Driver((), cuda, fault, has_cards)


def amd_driver() -> Driver:
    """From the kernel's own list, since ROCm's libraries may come only with torch."""
    found: list[tuple[str, Card]] = []
    fault, nodes = "", ROOT.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    for node in sorted(nodes, key=lambda node: int(node.name)):
        with suppress(OSError, LookupError, ValueError):  # it is a CPU, or lies outside this container or cgroup
            facts = _properties(node)
            if target := facts["gfx_target_version"]:
                fault = _denied(ROOT / "dev/kfd", ROOT / f"dev/dri/renderD{facts['drm_render_minor']}") or fault
                architecture = f"gfx{target // 10000}{target // 100 % 100}{target % 100:x}"
                memory = 0 if architecture.startswith(_BORROWING) else _memory_of(node)
                found.append((f"GPU-{facts.get('unique_id', 0):016x}", Card("AMD GPU", architecture, memory)))
    for variable in ("ROCR_VISIBLE_DEVICES", visibility_variable()):  # the second counts among what the first leaves
        if variable in os.environ:
            named = {name: each for number, each in enumerate(found) for name in (str(number), each[0])}
            found = [] if _hides_all(variable) else [named[name] for name in _names_in(variable) if name in named]
    return Driver(tuple(card for _, card in found), None, fault, True) if found else Driver()


def _properties(folder: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, (folder / "properties").read_text().splitlines())}


def _memory_of(node: Path) -> int:
    banks = map(_properties, node.glob("mem_banks/[0-9]*"))
    return sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _OWN_MEMORY)


def _denied(*devices: Path) -> str:
    """Only a file's own permissions are a fault. A cgroup's ban raises, as a missing file does."""
    for device in devices:
        try:
            os.close(os.open(device, os.O_RDWR))
        except PermissionError as error:
            if error.errno != errno.EACCES:
                raise
            return f"this user may not open {device}. Add the user to the groups render and video"
    return ""


def visibility_variable() -> str:
    """ROCm heeds CUDA's variable too, unless its own is set."""
    return "HIP_VISIBLE_DEVICES" if os.environ.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"


def chosen_gpus() -> list[str]:
    """The GPUs that the environment names, whether or not they are there."""
    return [] if _hides_all(visibility_variable()) else _names_in(visibility_variable())


def _names_in(variable: str) -> list[str]:
    return [name.strip() for name in os.environ[variable].split(",")] if variable in os.environ else []


def _hides_all(variable: str) -> bool:
    """On purpose. A list that is miswritten, such as `all` or `cuda:0`, hides them too, but was meant to name some."""
    return any(re.fullmatch(r"(?i)|-\d+|none|void|NoDevFiles", name) for name in _names_in(variable)[:1])
