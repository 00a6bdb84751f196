"""The tower's tensors. This needs no Paddle."""

from worker.models.fields import Config
from worker.models.plan import Piece, Plan, unquantized
from worker.models.smolvlm.preprocess import read_settings
from worker.models.tower_plan import encoder_plan


def make_plan(config: Config, outputs: int) -> Plan:
    settings = read_settings(config)
    joined = settings.merge**2 * settings.encoder.hidden_size
    connector = Piece.whole("model.connector.modality_projection.proj.weight", outputs, joined)
    return encoder_plan(settings.encoder, "model.vision_model") | {"connector": unquantized(connector)}
