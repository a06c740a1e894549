"""Stand-ins for a machine's GPU drivers, and for what a build of torch would make of them."""

import subprocess
from types import SimpleNamespace

import torch

from infer.engine.core import gpu_driver
from infer.engine.core.torch_builds import Build

_LIBCUDA = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static const char *cards(void) { return getenv("STAND_IN_CARDS"); }  /* a capability in each four characters */
int cuInit(unsigned flags) { int error = atoi(getenv("STAND_IN_ERROR")); return error ? error : *cards() ? 0 : 100; }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("STAND_IN_CUDA")); return 0; }
int cuDeviceGetCount(int *count) { *count = strlen(cards()) / 4; return 0; }
int cuDeviceGet(int *card, int number) { *card = number; return 0; }
int cuDeviceGetName(char *name, int size, int card) { snprintf(name, size, "Stand-in"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int card) {  /* MiB in each eight characters */
    *bytes = (size_t)atoi(getenv("STAND_IN_MEMORY") + 8 * card) << 20;
    return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int card) {
    int capability = atoi(cards() + 4 * card);
    *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : -1;
    return 0;
}
"""
CPU = Build("2.13.0+cpu")
CU126, CU128, CU130 = Build("2.13.0+cu126", "12.6"), Build("2.11.0+cu128", "12.8"), Build("2.13.0+cu130", "13.0")
ROCM = Build("2.13.0+rocm7.2", None, "7.2.53211")
CODES = {  # as `torch.cuda.get_arch_list()` gives them, by PyTorch's release notes
    "cpu": "",
    "cu126": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "cu128": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    "cu130": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    "rocm7.1": "gfx90a gfx942",  # a lesser build than the real one
    "rocm7.2": "gfx900 gfx906 gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1150 gfx1200 gfx1201",
}


def compile_libcuda(folder):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=_LIBCUDA, text=True, check=True)
    return folder


class StandIns:
    """The machine begins with CUDA's library and no card. Child processes see NVIDIA's stand-in, but no other."""

    def __init__(self, monkeypatch, libcuda, root):
        self._patch, self.root = monkeypatch, root
        monkeypatch.setenv("LD_LIBRARY_PATH", str(libcuda))
        monkeypatch.setattr(gpu_driver, "ROOT", root)
        for vendor in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)
        self._targets = []
        self.nvidia([])

    def nvidia(self, capabilities, cuda=13000, error=0, gib=None):
        """`gib` has the memory of each card. Without it, the driver does not say."""
        sizes = gib or [0] * len(capabilities)
        self._patch.setenv("STAND_IN_MEMORY", "".join(f"{round(1024 * size):8}" for size in sizes))
        self._capabilities, self._cuda, self._error = capabilities, cuda, error
        self._patch.setenv("STAND_IN_CARDS", "".join(f"{capability:4}" for capability in capabilities))
        self._patch.setenv("STAND_IN_CUDA", str(cuda))
        self._patch.setenv("STAND_IN_ERROR", str(error))

    def amd(self, versions, targets=()):
        """`versions` are as the kernel has them, and `targets` as torch does. The first node is the CPU."""
        self._targets = targets
        for number, version in enumerate([0, *versions]):
            self.put(f"dev/dri/renderD{127 + number}")
            facts = f"simd_count 416\ngfx_target_version {version}\ndrm_render_minor {127 + number}\n"
            self.put(f"sys/class/kfd/kfd/topology/nodes/{number}/properties", f"{facts}unique_id {number}\n")
        self.put("dev/kfd")

    def put(self, name, text=""):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def torch(self, build, **others):
        """Installs a build, once the drivers are set. As in the real one, `device_count` does not ask CUDA."""
        count = len(self._targets if build.hip else self._capabilities) * build.is_for_gpus
        works = count and (build.hip or (not self._error and self._cuda // 1000 >= int(float(build.cuda))))

        def start(*_):
            if not works:
                raise RuntimeError("CUDA does not start. Here is much more.")

        fields = {"__version__": build.version, "cuda": build.cuda, "hip": build.hip}
        self.put("torch/version.py", "".join(f"{name}: Optional[str] = {value!r}\n" for name, value in fields.items()))
        found = SimpleNamespace(origin=str(self.root / "torch/__init__.py"))
        self._patch.setattr("infer.engine.core.torch_builds.find_spec", lambda name: found)
        for name, value in fields.items():
            self._patch.setattr(torch.version, name, value)
        functions = {
            "is_available": lambda: bool(works),
            "device_count": lambda: count,
            "init": start,
            "set_device": start,
            "Stream": object,
            "get_arch_list": CODES[build.version.partition("+")[2]].split,
            "get_device_name": lambda index: "Stand-in",
            "get_device_capability": lambda index: divmod(self._capabilities[index], 10),
            "get_device_properties": lambda index: SimpleNamespace(gcnArchName=self._targets[index]),
        }
        for name, function in (functions | others).items():
            self._patch.setattr(torch.cuda, name, function)
