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
from ipc.messages import SpeculationSettings
from ipc.version import VERSION
from launcher.config import BUILT_IN_RUNNER, Config
from launcher.console import printable
from launcher.machine import free_memory
from launcher.rules import Resolved, has_other_hosts, resolve_for_model
from launcher.sizing import kv_shapes, size_pools
from worker.models.checkpoint import FINDINGS, check_checkpoint, refuse_adapter, refuse_paddle_checkpoint, with_findings
from worker.models.images import with_image_settings
from worker.models.schemes import with_quantization
from worker.models.spec import describe, vision_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: dict[str, Any]  # config.json
    vocab_size: int
    max_model_len: int
    settings: Resolved  # with all that depends on the model resolved
    fingerprint: dict[str, list[int]]
    commit: str | None = None  # of a hub model. It is also `settings.revision`, so other hosts fetch the same.
    quantization: str | None = None  # the value of --quantization, or a published checkpoint's method

    @property
    def weights(self) -> str:
        """What an operator knows them by."""
        return self.commit or printable(str(self.folder))

    @property
    def system_fingerprint(self) -> str:
        """Changes with the version, the kind of device, the weights and their bits. It shows clients no path."""
        sizes_and_times = [] if self.commit else [marks[1:3] for marks in self.fingerprint.values()]
        backend = json.dumps([self.settings.device, self.weights, sizes_and_times, self.settings.quantization])
        return f"paddock-{VERSION}-{digest(backend.encode()).hex()[:8]}"


def prepare_model(
    config: Config, *, weights: bool = True, check_room: Callable[[Resolved, dict[str, Any]], None] | None = None
) -> ModelFiles:
    """Refuse what can be refused before the weights are downloaded, then get them.

    `check_room` gets the settings and a built-in model's config, and again if the checkpoint adds to that.
    """
    refuse_paddle_checkpoint(config.model, {})
    hub, commit = None, None
    if (folder := _own_folder(config)) is None:
        from launcher.hub import HubModel  # Slow to import, and folders do without.

        hub = HubModel(config.model, config.revision, custom_runner=config.runner != BUILT_IN_RUNNER)
        folder = hub.find_snapshot(weights=weights)
        commit = folder.name
        log.info("%s is at commit %s", config.model, commit)
    else:
        log.info("the weights are in %s", folder)
    refuse_adapter(folder)
    described = _read_config(folder)
    refuse_paddle_checkpoint(config.model, described)
    described = with_image_settings(folder, described)
    config = resolve_for_model(config, vision_folder(described))
    for choice in config.choices:
        log.log(choice.level, "chose %s", choice)
    spec = None
    if config.runner == BUILT_IN_RUNNER:
        described = with_quantization(folder, described, config.quantization)
        spec = describe(described)
    text = described | (described["text_config"] if isinstance(described.get("text_config"), dict) else {})
    longest = spec.max_position_embeddings if spec else text.get("max_position_embeddings", config.max_model_len)
    vocab_size = spec.vocab_size if spec else text.get("vocab_size")
    if not (isinstance(longest, int) and isinstance(vocab_size, int)):
        raise Refused(f"{folder / 'config.json'} must give vocab_size and max_position_embeddings as numbers.")
    max_model_len = config.max_model_len or longest
    if max_model_len > longest:
        raise Refused(f"--max-model-len {max_model_len} is past the model's {longest} positions: lower it.")
    settings = config.model_copy(update={"max_model_len": max_model_len, "revision": commit})
    if spec:
        shapes = kv_shapes(config, spec)  # It refuses a number of ranks that the model cannot have.
        if check_room:
            check_room(settings, described)
        if config.device == "cpu" and not has_other_hosts(config):  # Other memory is known only once workers report.
            size_pools(settings, shapes, free_memory())
    if hub:
        hub.complete(folder)
    if spec and (weights or (not hub and any(folder.glob("*.safetensors")))):
        check_checkpoint(folder, spec)
        assumed, described = described, with_findings(folder, described)
        if check_room and described != assumed:
            check_room(settings, described)
    quantization = spec.quantization.name if spec and spec.quantization else None
    return ModelFiles(folder, described, vocab_size, max_model_len, settings, fingerprint(folder), commit, quantization)


def speculation_settings(files: ModelFiles) -> SpeculationSettings | None:
    wanted = files.settings.speculative_config
    if not (wanted and wanted.num_speculative_tokens):
        return None
    is_optional = files.settings.is_default("speculative_config")
    return SpeculationSettings(wanted.method, wanted.num_speculative_tokens, is_optional)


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
    saved = {key: value for key, value in files.config.items() if key not in FINDINGS}  # which the weights imply
    return digest(json.dumps(saved, sort_keys=True).encode(), *hashes)


def _hash_file(path: Path) -> bytes:
    content = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            content.update(piece)
    return content.digest()


def _own_folder(config: Config) -> Path | None:
    """None for a model of the hub."""
    path = Path(config.model).expanduser()
    if path.is_dir():
        if config.revision:
            raise Refused(f"--revision is for hub models, but {config.model} is a folder: drop it.")
        return path.resolve()
    if path.is_file():
        raise Refused(f"{config.model} is a file: name a model's folder, with config.json and safetensors weights.")
    if config.model.startswith((".", "/", "~")):
        raise Refused(f"There is no model folder {config.model}: check the path.")
    return None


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
