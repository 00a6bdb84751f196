"""What a front end makes of a model's folder."""

import json
from functools import cache

from launcher.frontend.model import load_model
from launcher.frontend.vocabulary import Vocabulary
from launcher.model.texts import read_texts
from launcher.settings.config import Config
from worker.models.images import load_preprocessor, with_image_settings


def served_model(folder, *, name="m", vocab_size=384, max_model_len=64, config=None, **flags):
    """`config` is config.json."""
    settings = Config(model=str(folder), served_model_name=[name], max_model_len=max_model_len, **flags)
    return load_model(read_texts(settings, folder, config or {}, vocab_size))


@cache
def _vocabulary(folder):
    return Vocabulary((folder / "tokenizer.json").read_text(encoding="utf-8"))


def preprocessor_of(folder, config=None):
    """Only a model that needs its tokenizer for images must have one."""

    def tokenize(text):
        return _vocabulary(folder).encode(text, add_special_tokens=False).ids

    config = json.loads((folder / "config.json").read_text()) if config is None else config
    return load_preprocessor(with_image_settings(folder, config), tokenize)
