"""Finds a model's folder, downloading it if need be, and reads what the launcher must know of it."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cache_manager.keys import digest
from ipc.errors import Refused
from ipc.fingerprint import fingerprint
from launcher.config import BUILT_IN_RUNNER, Config
from launcher.machine import free_memory
from launcher.plan import roles
from launcher.rules import Resolved, has_other_hosts, resolve_for_model
from launcher.sizing import size_pools
from worker.models.checkpoint import check_checkpoint, refuse_paddle_checkpoint
from worker.models.images import with_image_settings
from worker.models.spec import describe, vision_folder

log = logging.getLogger(__name__)
_SMALL_FILES = ["*.json", "*.jinja"]
_WEIGHTS = ["model*.safetensors"]


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: dict[str, Any]  # config.json
    vocab_size: int
    max_model_len: int
    settings: Resolved  # with all that depends on the model resolved
    fingerprint: dict[str, list[int]]


def prepare_model(config: Config, *, weights: bool = True) -> ModelFiles:
    """Refuse what can be refused before the weights are downloaded, then get them."""
    refuse_paddle_checkpoint(config.model, {})
    folder = _locate(config, _SMALL_FILES, lambda cached: (cached / "tokenizer.json").is_file())
    described = _read_config(folder)
    refuse_paddle_checkpoint(config.model, described)
    described = with_image_settings(folder, described)
    config = resolve_for_model(config, vision_folder(described))
    for choice in config.choices:
        log.log(choice.level, "chose %s", choice)
    spec = describe(described) if config.runner == BUILT_IN_RUNNER else None
    text = described | (described["text_config"] if isinstance(described.get("text_config"), dict) else {})
    longest = spec.max_position_embeddings if spec else text.get("max_position_embeddings", config.max_model_len)
    vocab_size = spec.vocab_size if spec else text.get("vocab_size")
    if not (isinstance(longest, int) and isinstance(vocab_size, int)):
        raise Refused(f"{folder / 'config.json'} must give vocab_size and max_position_embeddings as numbers.")
    max_model_len = config.max_model_len or longest
    if max_model_len > longest:
        raise Refused(f"--max-model-len {max_model_len} is past the model's {longest} positions: lower it.")
    settings = config.model_copy(update={"max_model_len": max_model_len})
    if spec:
        shapes = {}
        for role, (_, ranks) in roles(config).items():
            spec.check_tensor_parallel(ranks)
            shapes[role] = [spec.kv_shape(rank, ranks) for rank in range(ranks)]
        if config.device == "cpu" and not has_other_hosts(config):  # Other memory is known only once workers report.
            size_pools(settings, shapes, free_memory())
    if weights:
        folder = _locate(config, _SMALL_FILES + _WEIGHTS, _has_all_weights)
    if spec and (weights or Path(config.model).is_dir()):
        check_checkpoint(folder, spec)
    return ModelFiles(folder, described, vocab_size, max_model_len, settings, fingerprint(folder))


def content_digest(files: ModelFiles) -> bytes:
    """Binds stored blocks to the weights' content. A file is read once: its hash is kept under its fingerprint."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddock" / "weight-hashes-v1"
    hashes = []
    for name, marks in files.fingerprint.items():
        path = (files.folder / name).resolve()
        entry = cache / digest(bytes(path), repr(marks).encode()).hex()
        known = entry.read_bytes() if os.access(entry, os.R_OK) else b""
        if len(known) != hashlib.sha256().digest_size:
            known = _hash_file(path)
            with suppress(OSError):  # Without a cache, the next start is only slower.
                cache.mkdir(parents=True, exist_ok=True)
                entry.write_bytes(known)
        hashes.append(known)
    return digest(json.dumps(files.config, sort_keys=True).encode(), *hashes)


def _hash_file(path: Path) -> bytes:
    content = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            content.update(piece)
    return content.digest()


def _has_all_weights(folder: Path) -> bool:
    shards = list(folder.glob(_WEIGHTS[0]))
    count = shards[0].stem.partition("-of-")[2] if shards else ""
    return len(shards) >= (int(count) if count.isdigit() else 1)


def _locate(config: Config, patterns: list[str], is_complete: Callable[[Path], bool]) -> Path:
    path = Path(config.model).expanduser()
    if path.is_dir():
        if config.revision:
            raise Refused(f"--revision is for hub models, but {config.model} is a folder: drop it.")
        return path.resolve()
    if path.is_file():
        raise Refused(f"{config.model} is a file: name a model's folder, with config.json and safetensors weights.")
    if config.model.startswith((".", "/", "~")):
        raise Refused(f"There is no model folder {config.model}: check the path.")
    from huggingface_hub import snapshot_download, try_to_load_from_cache  # Slow to import, and folders do without.

    try:
        cached = try_to_load_from_cache(config.model, "config.json", revision=config.revision)
        if isinstance(cached, str) and is_complete(Path(cached).parent):
            return Path(cached).parent
        return Path(snapshot_download(config.model, revision=config.revision, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises its own, its HTTP library's and the disk's.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Refused(
            f"The model {config.model} is not a folder and could not be downloaded ({cause}): "
            "check the name and the network, and set HF_TOKEN if it is gated."
        ) from None


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        described = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Refused(f"{folder} has no config.json: name the folder of a Hugging Face checkpoint.") from None
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot read {path} ({error}): mend it, or download it again.") from None
    if not isinstance(described, dict):
        raise Refused(f"{path} must hold a JSON object: mend it, or download it again.")
    return described
