"""Each square of patches becomes a token through one matrix."""

from paddle import Tensor

from worker.models.fields import Config, require, section
from worker.models.smolvlm.plan import make_plan
from worker.models.smolvlm.preprocess import read_settings
from worker.models.stored import Stored
from worker.models.tower import PatchTower
from worker.ops.interface import Ops


class Tower(PatchTower):
    def __init__(self, config: Config, outputs: int) -> None:
        require(section(config, "text_config"), "model_type", "llama", "text_config")
        settings, plan = read_settings(config), make_plan(config, outputs)
        super().__init__(settings.encoder, settings.rules, plan, settings.merge, settings.tile_tokens, outputs)

    def connect(self, patches: Tensor, stored: Stored, ops: Ops) -> Tensor:
        return ops.dense(self.merged(patches), stored.linears["connector"])
