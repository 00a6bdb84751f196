"""Gets a model's files, checks them, and reads what the launcher must know of them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ipc.errors import Refused
from ipc.fingerprint import fingerprint
from ipc.messages import DraftSettings, SpeculationSettings, WorkerSettings
from launcher.devices.machine import free_memory
from launcher.log.console import printable
from launcher.model.draft_files import DraftFiles
from launcher.model.hashes import weights_digest
from launcher.model.source import ModelSource
from launcher.planning.sizing import kv_shapes, size_pools
from launcher.settings.config import BUILT_IN_RUNNER, Config
from launcher.settings.rules import Resolved, has_other_hosts, resolve_for_model
from worker.models.checkpoint import check_checkpoint
from worker.models.findings import with_findings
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
        """The name by which an operator knows the weights: their commit, or their folder."""
        return self.commit or printable(str(self.folder))


def prepare_model(
    config: Config,
    *,
    weights: bool = True,
    check_room: Callable[[Resolved, dict[str, Any]], None] | None = None,
    draft_revision: str | None = None,
) -> ModelFiles:
    """Make every check that needs no weights, and only then download the weights. Raises `Refused`.

    For a built-in model, `check_room` is called with the settings and the model's config, and may refuse them. It is
    called again if the checkpoint adds findings to that config.
    """
    source = ModelSource(config.model, config.revision, weights=weights, custom_runner=config.runner != BUILT_IN_RUNNER)
    folder, commit, described = source.folder, source.commit, source.config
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
    draft = DraftFiles(config, draft_revision, folder, vocab_size, weights=weights) if config.draft_model else None
    found = {"max_model_len": max_model_len, "revision": commit, "draft": draft.settings() if draft else None}
    settings = config.model_copy(update=found)
    if spec:
        shapes = kv_shapes(config, spec)  # It refuses a number of ranks that the model cannot have.
        if check_room:
            check_room(settings, described)
        if config.device == "cpu" and not has_other_hosts(config):  # Other pools are sized only once workers report.
            size_pools(settings, shapes, free_memory())
    if draft:
        draft.complete()
        completed = _with_content(draft.settings()) if weights and has_other_hosts(config) else draft.settings()
        settings = settings.model_copy(update={"draft": completed})
    if source.complete() and spec:
        check_checkpoint(folder, spec)
        assumed, described = described, with_findings(folder, described)
        if check_room and described != assumed:
            check_room(settings, described)
    quantization = spec.quantization.name if spec and spec.quantization else None
    return ModelFiles(folder, described, vocab_size, max_model_len, settings, fingerprint(folder), commit, quantization)


def worker_settings(files: ModelFiles) -> WorkerSettings:
    config = files.settings
    assert config.max_num_batched_tokens
    return WorkerSettings(
        model_path=str(files.folder),
        config=files.config,
        fingerprint=files.fingerprint,
        block_size=config.block_size,
        max_model_len=files.max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        use_cudagraph=bool(config.use_cudagraph),
        graphs_optional=config.is_default("use_cudagraph"),
        speculation=speculation_settings(files),
    )


def speculation_settings(files: ModelFiles) -> SpeculationSettings | None:
    wanted = files.settings.speculative_config
    if not (wanted and wanted.num_speculative_tokens):
        return None
    is_optional = files.settings.is_default("speculative_config")
    return SpeculationSettings(wanted.method, wanted.num_speculative_tokens, is_optional, files.settings.draft)


def content_digest(files: ModelFiles) -> bytes:
    """Binds stored blocks to the weights' content."""
    return weights_digest(files.folder, files.config, files.fingerprint)


def _with_content(draft: DraftSettings) -> DraftSettings:
    return replace(draft, content=weights_digest(Path(draft.model_path), draft.config, draft.fingerprint))
