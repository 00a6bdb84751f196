"""The tower's tensors. This needs no Paddle."""

from worker.models.fields import Config
from worker.models.paddleocr_vl.preprocess import read_settings
from worker.models.plan import Piece, Plan, with_bias
from worker.models.tower_plan import encoder_plan


def make_plan(config: Config, outputs: int) -> Plan:
    settings = read_settings(config)
    hidden, joined = settings.encoder.hidden_size, settings.merge**2 * settings.encoder.hidden_size
    plan = encoder_plan(settings.encoder, "visual.vision_model")
    plan |= with_bias("connector.norm", Piece.whole("mlp_AR.pre_norm.weight", hidden))
    plan |= with_bias("connector.up", Piece.whole("mlp_AR.linear_1.weight", joined, joined))
    return plan | with_bias("connector.down", Piece.whole("mlp_AR.linear_2.weight", outputs, joined))
