"""A Hugging Face checkpoint on disk: whether it can be loaded, and its tensors. This needs no Paddle."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ipc.errors import Refused
from worker.models.fields import Config
from worker.models.spec import DecoderSpec

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
OTHER_FORMATS = (".bin", ".gguf", ".pdparams", ".pdiparams", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx")
DTYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}  # See worker/ops/bfloat16.py.


def refuse_paddle_checkpoint(name: str, config: Config) -> None:
    """Refuse ERNIE's `-Paddle` checkpoints, whose tensors are renamed and transposed. `name` is what was typed."""
    stem = Path(name).name
    is_ernie = "ernie" in f"{stem} {config.get('model_type')}".lower()
    saved_by_paddle = "paddleformers_version" in config or "paddlenlp_version" in config
    twin, renamed = re.subn(r"-paddle/*$", "-PT", name, flags=re.IGNORECASE)
    if is_ernie and (renamed or saved_by_paddle):
        raise Refused(
            f"{name} is in Paddle's checkpoint format, which is not implemented: "
            f"serve its -PT twin{f', {twin},' if renamed else ''} which has the same weights."
        )


def check_checkpoint(folder: Path, spec: DecoderSpec) -> None:
    """Refuse a folder that cannot hold the model, without opening any weights."""
    files = _weight_files(folder)
    values_per_layer = spec.hidden_size * (3 * spec.intermediate_size + 2 * spec.query_heads * spec.head_dim)
    needed, found = 2 * spec.layers * values_per_layer, sum(file.stat().st_size for file in files)
    if found < needed:
        raise Refused(
            f"The weights in {folder} are {found:,} bytes, but its config.json needs over {needed:,}: "
            "they are cut short, quantized or Git LFS pointers, so download the 16-bit or 32-bit weights again."
        )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        others = sorted(file.name for file in folder.iterdir() if file.suffix in OTHER_FORMATS)
        if others:
            raise Refused(f"The format of {others[0]} in {folder} is not implemented: convert it to safetensors.")
        raise Refused(f"{folder} has no safetensors weights: it needs {WEIGHTS}, or {INDEX} and its shards.")
    try:
        shards = [
            folder / name for name in sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refused(f"{folder / INDEX} is not a safetensors index ({error!r}): download it again.") from error
    for shard in shards:
        if not shard.is_file():
            raise Refused(f"{INDEX} names the shard {shard.name}, which is not in {folder}: download it again.")
    return shards


class Checkpoint(ExitStack):
    """A folder's tensors by name, whichever shard holds each. Use it in a `with`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._entries: dict[str, tuple[BinaryIO, int, Config]] = {}  # the shard, where its data starts, and the header
        for path in _weight_files(folder):
            try:  # The library checks the header, but cannot hand bfloat16 to numpy.
                safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise Refused(f"{path} is corrupt ({error}): download it again.") from error
            shard = self.enter_context(path.open("rb"))
            headers = json.loads(shard.read(int.from_bytes(shard.read(8), "little")))
            self._entries |= {name: (shard, shard.tell(), header) for name, header in headers.items()}

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """The tensor, in the dtype that it was saved in."""
        if name not in self._entries:
            raise Refused(f"The checkpoint in {self._folder} has no tensor {name}, which its config.json needs.")
        shard, data_start, header = self._entries[name]
        if header["dtype"] not in DTYPES:
            raise Refused(f"The tensor {name} is {header['dtype']}; only {', '.join(DTYPES)} are implemented.")
        if tuple(header["shape"]) != shape:
            raise Refused(f"The tensor {name} has shape {header['shape']}, but config.json needs {list(shape)}.")
        start, end = header["data_offsets"]
        shard.seek(data_start + start)
        return np.frombuffer(shard.read(end - start), DTYPES[header["dtype"]]).reshape(shape)
