"""Finds a model's folder, which for a model of the hub is one commit in the cache."""

import json
import logging
from pathlib import Path
from typing import Any

from ipc.errors import Refused
from worker.models.checkpoint import refuse_adapter, refuse_paddle_checkpoint
from worker.models.images import with_image_settings

log = logging.getLogger(__name__)


class ModelSource:
    """The constructor gets the small files. `weights` says whether `complete` is to get the weights."""

    def __init__(self, name: str, revision: str | None, *, weights: bool, custom_runner: bool = False) -> None:
        refuse_paddle_checkpoint(name, {})
        self._hub, self._wants_weights = None, weights
        self.commit: str | None = None
        if (folder := _own_folder(name, revision)) is None:
            from launcher.model.hub import HubModel  # Slow to import, and folders do without.

            self._hub = HubModel(name, revision, custom_runner=custom_runner)
            folder = self._hub.find_snapshot(weights=weights)
            self.commit = folder.name
            log.info("%s is at commit %s", name, self.commit)
        else:
            log.info("the weights are in %s", folder)
        refuse_adapter(folder)
        described = _read_config(folder)
        refuse_paddle_checkpoint(name, described)
        self.folder, self.config = folder, with_image_settings(folder, described)

    def complete(self) -> bool:
        """Returns whether there are weights to check."""
        if self._hub:
            self._hub.complete(self.folder)
        return self._wants_weights or (not self._hub and any(self.folder.glob("*.safetensors")))


def _own_folder(name: str, revision: str | None) -> Path | None:
    """None for a model of the hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise Refused(f"--revision is for hub models, but {name} is a folder: drop it.")
        return path.resolve()
    if path.is_file():
        raise Refused(f"{name} is a file: name a model's folder, with config.json and safetensors weights.")
    if name.startswith((".", "/", "~")):
        raise Refused(f"There is no model folder {name}: check the path.")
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
