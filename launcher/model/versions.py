"""Makes the `ModelSpec` of a model that the first host has found, and gets that same model on any host."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cache_manager.keys import digest
from ipc.codec import encode
from ipc.errors import Refused
from ipc.fingerprint import fingerprint
from ipc.messages import WorkerSettings
from ipc.version import VERSION
from launcher.model.files import ModelFiles, content_digest, prepare_model, worker_settings
from launcher.model.texts import read_texts
from launcher.protocol.front_ends import ModelTexts
from launcher.protocol.models import FIRST_MODEL, ModelSpec
from launcher.settings.config import Config
from launcher.settings.rules import has_other_hosts
from launcher.settings.updates import LIVE_SETTINGS, with_live_settings


@dataclass(frozen=True)
class LocalModel:
    """A model as one host has it."""

    settings: WorkerSettings
    texts: ModelTexts


def describe_model(
    files: ModelFiles, number: int = FIRST_MODEL, serial: int = 1, given: dict[str, Any] | None = None
) -> tuple[ModelSpec, LocalModel]:
    """Blocks. Raises `Refused`."""
    config = files.settings
    texts = read_texts(config, files.folder, files.config, files.vocab_size)
    texts = replace(texts, number=number, system_fingerprint=_system_fingerprint(files, texts))
    settings = config.model_dump(include=LIVE_SETTINGS)
    if config.chat_template:  # It may name a file that only this host has.
        settings["chat_template"] = texts.templates["default"][1]
    is_shared = config.kvcache_storage_backend or has_other_hosts(config)
    spec = ModelSpec(
        number=number,
        serial=serial,
        given=given or {},
        settings=settings,
        may_shorten=config.may_shorten,
        worker=worker_settings(files),
        vocab_size=files.vocab_size,
        content=content_digest(files) if is_shared else b"",
        texts=texts_digest(texts),
        system_fingerprint=texts.system_fingerprint,
        weights=files.weights,
        quantization=files.quantization,
    )
    return spec, LocalModel(spec.worker, texts)


def fetch_model(spec: ModelSpec, cluster: Config, own_copies: dict[str, str]) -> LocalModel:
    """Blocks. `own_copies` maps a model's name to the folder that this host uses in its place. Raises `Refused`."""
    config = with_live_settings(cluster, spec.settings)
    if own := own_copies.get(config.model):
        config = config.model_copy(update={"model": own, "revision": None})
    draft = spec.worker.speculation.draft if spec.worker.speculation else None
    if config.speculative_config and (own_draft := own_copies.get(config.draft_model or "")):
        wanted = config.speculative_config.model_copy(update={"model": own_draft})
        config = config.model_copy(update={"speculative_config": wanted})
        draft = replace(draft, commit=None) if draft else None
    files = prepare_model(
        config.model_copy(update={"max_model_len": None}), draft_revision=draft.commit if draft else None
    )
    texts = read_texts(config, files.folder, files.config, files.vocab_size, spec.system_fingerprint)
    if spec.content and content_digest(files) != spec.content:
        raise Refused(f"The weights in {files.folder} are not those that the first host found: give both the same.")
    if draft and files.settings.draft and files.settings.draft.content != draft.content:
        raise Refused("Its draft model is not the one that the first host found: give both the same.")
    if texts_digest(texts) != spec.texts:
        raise Refused(f"The tokenizer or the settings in {files.folder} are not those that the first host found.")
    return LocalModel(with_own_files(spec.worker, files), replace(texts, number=spec.number))


def with_own_files(settings: WorkerSettings, files: ModelFiles) -> WorkerSettings:
    speculation = replace(settings.speculation, draft=files.settings.draft) if settings.speculation else None
    return replace(settings, model_path=str(files.folder), fingerprint=files.fingerprint, speculation=speculation)


def texts_digest(texts: ModelTexts) -> bytes:
    return digest(encode(replace(texts, folder="", system_fingerprint="", number=FIRST_MODEL)))


def _system_fingerprint(files: ModelFiles, texts: ModelTexts) -> str:
    """Changes with the version, the kind of device, the weights, their bits and the templates. It shows no path."""
    sizes_and_times = [] if files.commit else [marks[1:3] for marks in files.fingerprint.values()]
    backend = [files.settings.device, files.weights, sizes_and_times, files.settings.quantization, texts.templates]
    return f"paddock-{VERSION}-{digest(encode(backend)).hex()[:8]}"


def has_changed_on_disk(model: ModelSpec) -> bool:
    """Whether the model's name leads to other weights by now. The hub is not asked."""
    folder = Path(model.worker.model_path if model.settings["revision"] else model.settings["model"]).expanduser()
    return fingerprint(folder) != model.worker.fingerprint
