"""Finds and checks the draft model, as files.py does the model that is served."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ipc.errors import Refused
from ipc.fingerprint import fingerprint
from ipc.messages import DraftSettings
from launcher.model.source import ModelSource
from launcher.settings.config import Config
from worker.models.checkpoint import check_checkpoint
from worker.models.findings import with_findings
from worker.models.schemes import with_quantization
from worker.models.spec import describe
from worker.models.tokenizer_files import read_tokenizer


class DraftFiles:
    """The constructor makes every check that needs no weights, and `complete` then downloads and checks those.

    `served` and `vocab_size` are the folder and the vocabulary's size of the model that is served.
    """

    def __init__(self, config: Config, revision: str | None, served: Path, vocab_size: int, *, weights: bool) -> None:
        assert config.draft_model
        self._name = config.draft_model
        with self._blamed():
            source = self._source = ModelSource(self._name, revision, weights=weights)
            self._config = with_quantization(source.folder, source.config, None)
            if not describe(self._config).quantization:  # It must stay much faster than the model that it drafts for.
                self._config = with_quantization(source.folder, source.config, config.quantization)
            self._spec = describe(self._config)
        if weights or all((folder / "tokenizer.json").exists() for folder in (served, source.folder)):
            wanted = _read_vocabulary(served, vocab_size)
            with self._blamed():
                _compare(_read_vocabulary(source.folder, self._spec.vocab_size), wanted)

    def complete(self) -> None:
        with self._blamed():
            if self._source.complete():
                check_checkpoint(self._source.folder, self._spec)
                self._config = with_findings(self._source.folder, self._config)

    def settings(self) -> DraftSettings:
        source, spec = self._source, self._spec
        return DraftSettings(
            name=self._name,
            model_path=str(source.folder),
            commit=source.commit,
            config=self._config,
            fingerprint=fingerprint(source.folder),
            shape=spec.kv_shape(0, 1),
            vocab_size=spec.vocab_size,
            positions=spec.max_position_embeddings,
        )

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            raise DraftRefused(f"The draft model {self._name} cannot be used. {error}") from None


class DraftRefused(Refused):
    pass


def _read_vocabulary(folder: Path, vocab_size: int) -> dict[int, str]:
    """By id. A model's embeddings may have more rows than this has tokens."""
    text = read_tokenizer(folder, vocab_size)
    try:
        tokenizer = json.loads(text)
        vocab = tokenizer["model"]["vocab"]
        pairs = vocab.items() if isinstance(vocab, dict) else ((piece, index) for index, (piece, _) in enumerate(vocab))
        added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", [])}
        return {int(index): piece for piece, index in pairs} | added
    except (ValueError, KeyError, TypeError) as error:
        raise Refused(f"{folder / 'tokenizer.json'} is not a usable tokenizer: {error!r}.") from None


def _compare(own: dict[int, str], wanted: dict[int, str]) -> None:
    if own != wanted:
        index = min(index for index in own | wanted if own.get(index) != wanted.get(index))
        ours, theirs = (repr(each[index]) if index in each else "missing" for each in (own, wanted))
        raise Refused(
            f"It has another vocabulary, in which token {index} is {ours} and not {theirs}: "
            "choose a smaller model with the same tokenizer, or use the method ngram."
        )
