"""Whether this process's torch can use the machine's GPUs, so that no job falls to the CPU unnoticed."""

import re

import torch

from infer.engine.core import dtypes
from infer.engine.core.gpu_driver import Card, Driver, chosen_gpus, nvidia_driver, visibility_variable
from infer.engine.core.torch_builds import Build, checked_driver, cure, driver_for, has_code_for, refusal, why_unusable
from infer.engine.core.wording import plural


def this_build() -> Build:
    return Build(torch.version.__version__, torch.version.cuda, torch.version.hip)


def refuse_unseen_gpus() -> None:
    """For when torch has no GPU to offer. It refuses if the driver has one."""
    build = this_build()
    driver = checked_driver(build)
    if driver.cards:
        raise refusal(f"{build}, cannot use the {driver.cards[0]}{_torchs_reason()}. {cure(build, driver)}")
    if count := torch.cuda.device_count():  # which asks NVML, as nvidia-smi does, and not CUDA
        raise refusal(driver.fault or _why_only_counted(build, driver, count))


def _why_only_counted(build: Build, driver: Driver, count: int) -> str:
    problem = f"{build}, counts {plural(count, 'GPU')} and can use none{_torchs_reason()}"
    if build.hip:
        return f"{problem}. Check that `rocminfo` lists them: a container needs /dev/kfd and /dev/dri"
    if driver.cuda:
        return f"{problem}. See what `nvidia-smi` says: a GPU in MIG mode needs an instance"
    return (
        f"{problem}. libcuda does not answer: install it, or in a container add compute to NVIDIA_DRIVER_CAPABILITIES. "
        f"Or the driver is too old. {cure(build, Driver((Card('', ''),)))}"
    )


def _torchs_reason() -> str:
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError) as error:
        cause = re.search(r"Error \d+: .*", str(error))  # torch puts CUDA's own words last, after a guess
        first_sentence = re.split(r"\n|\. ", cause[0] if cause else str(error).strip())[0]
        return f" ({first_sentence})"
    return ""


def warnings_of_the_cpu() -> tuple[str, ...]:
    """For a job that `--device auto` has put on the CPU: the signs that it was meant for a GPU."""
    build = this_build()
    driver = driver_for(build)
    why = why_unusable(build, driver) or driver.fault
    if not why and (chosen := chosen_gpus()):
        why = f"{visibility_variable()} is {','.join(chosen)}, but no driver shows such a GPU. See `infer doctor`"
    return (f"RUNNING ON THE CPU: {why}. If the CPU is what you want, add --device cpu",) if why else ()


def require_code_for(index: int) -> None:
    """Without it, the first operation would die with "no kernel image", whichever kernels were chosen."""
    if (codes := torch.cuda.get_arch_list()) and not has_code_for(architecture := architecture_of(index), codes):
        build, card = this_build(), Card(torch.cuda.get_device_name(index), architecture)
        driver = Driver((card,), None if build.hip else nvidia_driver().cuda)
        raise refusal(f"{build}, has no code for the {card}, only for {' '.join(codes)}. {cure(build, driver)}")


def architecture_of(device: torch.device | int) -> str:
    """Such as sm_90 or gfx90a. An AMD GPU's compute capability says nothing of what it can do."""
    if torch.version.hip:
        return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def has_bfloat16(device: torch.device) -> bool:
    return dtypes.has_bfloat16(architecture_of(device))
