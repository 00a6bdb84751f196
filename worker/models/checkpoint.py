"""A Hugging Face checkpoint on disk: whether it can be loaded, and its tensors. This needs no Paddle."""

import json
import mmap
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ipc.errors import Refused
from worker.models.fields import Config
from worker.models.spec import DecoderSpec
from worker.ops.bfloat16 import widen

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
OTHER_FORMATS = (".bin", ".gguf", ".pdparams", ".pdiparams", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx")
FLOATS = ("BF16", "F16", "F32")
DTYPES = {"BF16": "u2", "F16": "f2", "F32": "f4", "F8_E4M3": "u1", "I8": "i1", "I32": "i4", "I64": "i8"}  # numpy's
_BAND_ROWS = 256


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


def refuse_adapter(folder: Path) -> None:
    """Transformers would apply it, so to serve the base weights alone would give another model's answers."""
    if not (folder / "adapter_config.json").exists():
        return
    has_own_model = (folder / "config.json").exists() and not any(folder.glob("adapter_model.*"))
    if not has_own_model:  # Merging tools leave the adapter's config behind.
        raise Refused(
            f"{folder} holds a PEFT adapter such as LoRA, which is not implemented: "
            "merge it into its base model with merge_and_unload(), and save that to a new folder."
        )


def check_checkpoint(folder: Path, spec: DecoderSpec) -> None:
    """Refuse a folder that cannot hold the model, without opening any weights."""
    files = _weight_files(folder)
    widths = sum(3 * spec.dense_width(layer) + 2 * spec.query_heads * spec.head_dim for layer in range(spec.layers))
    if experts := spec.experts:
        widths += 3 * len(experts.layers) * experts.count * experts.width
    least_bits = 4 if spec.quantization and spec.quantization.schemes else 16
    needed, found = spec.hidden_size * widths * least_bits // 8, sum(file.stat().st_size for file in files)
    if found < needed:
        raise Refused(
            f"The weights in {folder} are {found:,} bytes, but its config.json needs over {needed:,}: "
            "they are cut short, are Git LFS pointers, or are quantized and the config does not say so. "
            "Download them again."
        )


def has_weights(folder: Path) -> bool:
    try:
        return bool(_weight_files(folder))
    except Refused:
        return False


def shard_names(folder: Path) -> list[str]:
    try:
        return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refused(f"{folder / INDEX} is not a safetensors index ({error!r}): download it again.") from error


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        others = sorted(file.name for file in folder.iterdir() if file.suffix in OTHER_FORMATS)
        if others:
            raise Refused(f"The format of {others[0]} in {folder} is not implemented: convert it to safetensors.")
        if misnamed := sorted(file.name for file in folder.glob("*.safetensors")):
            raise Refused(
                f"{folder} has {misnamed[0]}, but neither {WEIGHTS} nor {INDEX}: "
                "rename it if it holds all the weights, or else download the index."
            )
        raise Refused(f"{folder} has no safetensors weights: it needs {WEIGHTS}, or {INDEX} and its shards.")
    shards = [folder / name for name in shard_names(folder)]
    for shard in shards:
        if not shard.is_file():
            raise Refused(f"{INDEX} names the shard {shard.name}, which is not in {folder}: download it again.")
    return shards


class Checkpoint(ExitStack):
    """A folder's tensors by name, whichever shard holds each. Use it in a `with`. Threads may share it."""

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
            headers.pop("__metadata__", None)
            self._entries |= {name: (shard, shard.tell(), header) for name, header in headers.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def has_module(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._entries)

    def holds_floats(self, name: str) -> bool:
        return name in self._entries and self._entries[name][2]["dtype"] in FLOATS

    def float_matrices(self) -> list[str]:
        """Their modules' names."""
        weights = (name for name, (_, _, header) in self._entries.items() if len(header["shape"]) > 1)
        return [
            name.removesuffix(".weight") for name in weights if name.endswith(".weight") and self.holds_floats(name)
        ]

    def read(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> NDArray[Any]:
        """The tensor as it was saved, mapped from its file for as long as the array lasts."""
        if name not in self._entries:
            raise Refused(f"The checkpoint in {self._folder} has no tensor {name}, which its config.json needs.")
        _, _, header = self._entries[name]
        if header["dtype"] not in dtypes:
            raise Refused(f"The tensor {name} is {header['dtype']}, but config.json needs {' or '.join(dtypes)}.")
        if _without_ones(header["shape"]) != _without_ones(shape):  # Tools differ on those, as in a single scale.
            raise Refused(f"The tensor {name} has shape {header['shape']}, but config.json needs {list(shape)}.")
        return self.read_bytes(name).view(DTYPES[header["dtype"]]).reshape(shape)

    def read_bytes(self, name: str) -> NDArray[np.uint8]:
        shard, data_start, header = self._entries[name]
        start, end = (data_start + offset for offset in header["data_offsets"])
        skipped = start % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(shard.fileno(), skipped + end - start, prot=mmap.PROT_READ, offset=start - skipped)
        return np.frombuffer(mapping, np.uint8, offset=skipped)

    def are_equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        """By value, whatever their dtypes. Only a band of each is in memory at a time."""
        for start in range(0, shape[0], _BAND_ROWS):
            one, other = (widen(self.read(name, shape)[start : start + _BAND_ROWS]) for name in (first, second))
            if not np.array_equal(one, other):
                return False
        return True


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]
