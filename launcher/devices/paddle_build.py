"""Which build of Paddle is installed, learned without importing it."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_INDEX = "https://www.paddlepaddle.org.cn/packages/stable"
INSTALL = {
    "cpu": "pip install paddlepaddle",
    "gpu": f"pip uninstall -y paddlepaddle && pip install paddlepaddle-gpu -i {_INDEX}/cu126/",
    "xpu": f"pip uninstall -y paddlepaddle && pip install paddlepaddle-xpu -i {_INDEX}/xpu-p800/",
}


@dataclass(frozen=True)
class PaddleBuild:
    kind: str  # Each build also runs on the CPU.
    description: str


def find_paddle() -> PaddleBuild | None:
    """The builds install over one another, so their own version file is the truth, and no package's name is."""
    spec = find_spec("paddle")
    path = Path(spec.origin).parent / "version/__init__.py" if spec and spec.origin else None
    if not (path and path.is_file()):
        return None
    fields = dict(re.findall(r"^(\w+) *= '(.*)'$", path.read_text(encoding="utf-8"), re.MULTILINE))
    version = f"Paddle {fields.get('full_version')}"
    for kind, field, runtime in (("gpu", "cuda_version", "CUDA"), ("xpu", "xpu_xre_version", "XPU runtime")):
        if fields.get(field, "False") != "False":
            return PaddleBuild(kind, f"{version} for {runtime} {fields[field]}")
    return PaddleBuild("cpu", f"{version} for CPU only")
