"""Attention turns each patch by its row and column, and a small MLP makes each square of patches a token."""

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from worker.models.fields import Config
from worker.models.paddleocr_vl.plan import make_plan
from worker.models.paddleocr_vl.preprocess import read_settings
from worker.models.stored import Stored
from worker.models.tower import PatchTower, layer_norm_of
from worker.ops.interface import Ops
from worker.ops.upload import upload

CONNECTOR_EPSILON = 1e-5  # No config gives it.


class Tower(PatchTower):
    def __init__(self, config: Config, outputs: int) -> None:
        settings = read_settings(config)
        encoder, plan = settings.encoder, make_plan(config, outputs)
        super().__init__(encoder, settings.rules, plan, settings.merge, settings.most_tokens_on_request, outputs)
        pairs = encoder.head_dim // 4  # for each of the two axes
        self._frequencies = (settings.rope_theta ** (-np.arange(pairs) / pairs)).astype(np.float32)

    def rotation(self, places: NDArray[np.int32]) -> Tensor:
        angles = (places.T[:, :, None].astype(np.float32) * self._frequencies).reshape(places.shape[1], -1)
        return upload(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))

    def connect(self, patches: Tensor, stored: Stored, ops: Ops) -> Tensor:
        normalised = ops.layer_norm(patches, layer_norm_of(stored, "connector.norm", CONNECTOR_EPSILON))
        activated = ops.dense(self.merged(normalised), stored.linears["connector.up"], "erf")
        return ops.dense(activated, stored.linears["connector.down"])
