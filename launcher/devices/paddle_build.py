"""Which build of Paddle is installed, learned without importing it, and which one a host needs."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

SUPPORTED = "3.3"  # Paddock calls private functions of Paddle, which change between releases.
_INDEX = "https://www.paddlepaddle.org.cn/packages/stable"
_CUDA_BUILDS = [(12, 6), (12, 9), (13, 0)]  # on that index
_BLACKWELL, _FIRST_FOR_BLACKWELL = (10, 0), (12, 9)
_XPU_PYTHON = (3, 10)


@dataclass(frozen=True)
class Gpu:
    """What decides the build for a card."""

    capability: tuple[int, ...]  # major and minor
    driver_cuda: int  # the newest major version of CUDA that its driver runs


@dataclass(frozen=True)
class PaddleBuild:
    kind: str  # Each build also runs on the CPU.
    version: str
    description: str
    cuda: tuple[int, ...] = ()
    architectures: tuple[int, ...] = ()  # such as 86; empty if the build does not say

    def fault_on(self, gpu: Gpu) -> str | None:
        if self.cuda[0] > gpu.driver_cuda:
            fault = f"the driver runs only code for CUDA {gpu.driver_cuda}"
        elif not self.has_code_for(gpu):
            built_for = ", ".join(str(each / 10) for each in self.architectures)
            fault = f"it has code for compute capability {built_for}, not {'.'.join(map(str, gpu.capability))}"
        else:
            return None
        return f"this is {self.description}, and {fault}: {_way_out('gpu', self, [gpu])}"

    def has_code_for(self, gpu: Gpu) -> bool:
        """Compiled code also runs on the later minor versions of its architecture."""
        major, minor = gpu.capability
        return not self.architectures or any(10 * major <= each <= 10 * major + minor for each in self.architectures)


def find_paddle() -> PaddleBuild | None:
    """The builds install over one another, so their own version file is the truth, and no package's name is."""
    spec = find_spec("paddle")
    path = Path(spec.origin).parent / "version/__init__.py" if spec and spec.origin else None
    if not (path and path.is_file()):
        return None
    fields = dict(re.findall(r"^(\w+) *= '?(.*?)'?$", path.read_text(encoding="utf-8"), re.MULTILINE))
    version = fields.get("full_version", "of no version")
    if cuda := _numbers(fields.get("cuda_version", ""))[:2]:
        description = f"Paddle {version} for CUDA {fields['cuda_version']}"
        return PaddleBuild("gpu", version, description, cuda, _numbers(fields.get("compiled_cuda_archs", "")))
    if (runtime := fields.get("xpu_xre_version", "False")) != "False":
        return PaddleBuild("xpu", version, f"Paddle {version} for XPU runtime {runtime}")
    return PaddleBuild("cpu", version, f"Paddle {version} for CPU only")


def paddle_fault(kind: str, gpus: Sequence[Gpu] = ()) -> str | None:
    """Why the installed Paddle cannot run on this kind of device, and the way out. One card that suits it will do."""
    build = find_paddle()
    if not build:
        fault = "Paddle is not installed"
    elif kind not in ("cpu", build.kind):
        fault = f"this is {build.description}"
    elif not build.version.startswith(f"{SUPPORTED}."):
        fault = f"this is {build.description}, and Paddock supports only {SUPPORTED}.x"
    else:
        faults = [build.fault_on(gpu) for gpu in gpus]
        return faults[0] if faults and all(faults) else None
    return f"{fault}: {_way_out(kind, build, gpus)}"


def gpu_extra() -> str:
    """The one of Paddock's extras that can be installed beside this Paddle."""
    build = find_paddle()
    return _extra_for(build.cuda if build else ())


def _way_out(kind: str, build: PaddleBuild | None, gpus: Sequence[Gpu]) -> str:
    steps = [f"pip uninstall -y {_package(build.kind)}"] if build else []
    steps.append(f"pip install '{_package(kind)}=={SUPPORTED}.*'")
    if kind == "xpu":
        steps[-1] += f" -i {_INDEX}/xpu-p800/"
        if sys.version_info[:2] != _XPU_PYTHON:
            return f"its XPU build needs Python 3.10, so install Paddock on that, then run `{steps[-1]}`"
    elif kind == "gpu":
        if not (suitable := _cuda_builds(build, gpus)):
            return (
                "no published build suits this card and its driver, so update the driver, or build Paddle from source"
            )
        steps[-1] += " -i {}/cu{}{}/".format(_INDEX, *suitable[0])
        if (extra := _extra_for(suitable[0])) != gpu_extra():
            steps.append(f"pip install '.[{extra}]'")
            if extra == "gpu":  # The bindings would still load CUDA 13's compiler.
                steps[0] += " nvidia-cuda-nvrtc"
    return f"run `{' && '.join(steps)}`"


def _cuda_builds(installed: PaddleBuild | None, gpus: Sequence[Gpu]) -> list[tuple[int, int]]:
    """Oldest first, as an older one asks less of the driver."""
    builds = _CUDA_BUILDS
    for gpu in gpus:
        builds = [cuda for cuda in builds if cuda[0] <= gpu.driver_cuda]
        if gpu.capability >= _BLACKWELL:
            builds = [cuda for cuda in builds if cuda >= _FIRST_FOR_BLACKWELL]
        if installed and installed.version.startswith(f"{SUPPORTED}.") and not installed.has_code_for(gpu):
            builds = [cuda for cuda in builds if cuda != installed.cuda]
    return builds


def _extra_for(cuda: tuple[int, ...]) -> str:
    return "gpu-cuda13" if cuda >= (13,) else "gpu"


def _package(kind: str) -> str:
    return "paddlepaddle" if kind == "cpu" else f"paddlepaddle-{kind}"


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", text)))
