"""Each square of patches becomes a token through one matrix."""

from paddle import Tensor

from worker.models.fields import Config, require, section
from worker.models.plan import Piece, unquantized
from worker.models.smolvlm.preprocess import read_settings
from worker.models.stored import Stored
from worker.models.tower import PatchTower
from worker.ops.interface import Ops


class Tower(PatchTower):
    def __init__(self, config: Config, outputs: int) -> None:
        require(section(config, "text_config"), "model_type", "llama", "text_config")
        settings = read_settings(config)
        encoder, merge = settings.encoder, settings.merge
        super().__init__(encoder, settings.rules, "model.vision_model", merge, settings.tile_tokens, outputs)
        name = "model.connector.modality_projection.proj.weight"
        self.plan["connector"] = unquantized(Piece.whole(name, outputs, merge**2 * encoder.hidden_size))

    def connect(self, patches: Tensor, stored: Stored, ops: Ops) -> Tensor:
        return ops.dense(self.merged(patches), stored.linears["connector"])
