"""The vision tower that the models share, over any op set: SigLIP's transformer, between patches and a connector."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from itertools import product

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from worker.models.encoder_spec import EncoderSpec
from worker.models.fields import Config
from worker.models.images import PixelRules
from worker.models.plan import Plan
from worker.models.stored import Stored
from worker.ops.interface import LayerNorm, Ops
from worker.ops.upload import upload


class PatchTower(ABC):
    """Each model's tower.py has a subclass named `Tower`, made from the config and the decoder's hidden size."""

    def __init__(
        self, spec: EncoderSpec, rules: PixelRules, plan: Plan, merge: int, most_tokens: int, outputs: int
    ) -> None:
        self._spec, self._merge = spec, merge
        self._most_patches = most_tokens * merge**2
        self._scale, self._shift = (np.array(rgb, np.float32).reshape(3, 1, 1) for rgb in (rules.scale, rules.shift))
        self.plan = plan
        self.picture_bytes = max(self._most_patches * 3 * spec.patch_size**2, most_tokens * outputs * 4)

    @abstractmethod
    def connect(self, patches: Tensor, stored: Stored, ops: Ops) -> Tensor:
        """From the transformer's output to tokens. A token's patches are neighbouring rows, which `merged` joins."""

    def rotation(self, places: NDArray[np.int32]) -> Tensor | None:
        """For patches at these `[2, patches]` rows and columns, as `Ops.store_kv` takes it. None turns nothing."""
        return None

    def merged(self, patches: Tensor) -> Tensor:
        return patches.reshape([-1, self._merge**2 * self._spec.hidden_size])

    def working_bytes(self, ops: Ops) -> int:
        """For the largest picture."""
        spec, patches = self._spec, self._most_patches
        pixels, widest = 3 * spec.patch_size**2, max(3 * spec.hidden_size, spec.intermediate_size)
        # Of the hidden size: the stream, its norm, attention's result, and three while positions are blended.
        activations = patches * (2 * pixels + 6 * spec.hidden_size + widest) + spec.trained_side**2 * spec.hidden_size
        scratch = ops.encoder_scratch_bytes(patches, max(widest, pixels), spec.heads, spec.head_dim)
        matrices = (sum(math.prod(piece.shape) for piece in entry.pieces) for entry in self.plan.values())
        return 4 * (activations + max(matrices)) + 2 * self.picture_bytes + scratch  # `dense` may convert its matrix.

    def encode(
        self, pixels: NDArray[np.uint8], stored: Stored, ops: Ops, progress: Callable[[], None]
    ) -> NDArray[np.float32]:
        spec, linears = self._spec, stored.linears
        rows, columns = (side // spec.patch_size for side in pixels.shape[:2])
        if not 0 < rows * columns <= self._most_patches or rows % self._merge or columns % self._merge:
            raise ValueError(f"this model's preprocessing makes no picture of shape {pixels.shape}")
        # Attention does not care about the patches' order, so they take the one that the connector needs.
        squares = np.indices((rows, columns), np.int32).reshape(2, -1, self._merge, columns // self._merge, self._merge)
        places = squares.swapaxes(2, 3).reshape(2, -1)

        def norm(name: str) -> LayerNorm:
            return layer_norm_of(stored, name, spec.norm_epsilon)

        rotation, hidden = self.rotation(places), self._positions(places, stored, ops)
        hidden = ops.dense(self._patches(pixels, places), linears["vision.patches"], onto=hidden)
        for layer in (f"vision.{index}" for index in range(spec.layers)):
            qkv = ops.dense(ops.layer_norm(hidden, norm(f"{layer}.attention_norm")), linears[f"{layer}.qkv"])
            ops.then(progress)
            attended = ops.attend_all(qkv, spec.heads, rotation, progress)
            hidden = ops.dense(attended, linears[f"{layer}.output"], onto=hidden)
            activated = ops.dense(ops.layer_norm(hidden, norm(f"{layer}.mlp_norm")), linears[f"{layer}.up"], "tanh")
            ops.then(progress)
            hidden = ops.dense(activated, linears[f"{layer}.down"], onto=hidden)
            ops.then(progress)
        tokens = self.connect(ops.layer_norm(hidden, norm("vision.final_norm")), stored, ops)
        ops.wait()
        return np.array(tokens.astype("float32").numpy(), np.float32)

    def _patches(self, pixels: NDArray[np.uint8], places: NDArray[np.int32]) -> Tensor:
        size, (rows, columns) = self._spec.patch_size, places.max(axis=1) + 1
        cut = pixels[: rows * size, : columns * size].reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3)
        patches = np.ascontiguousarray(cut[places[0], places[1]], np.float32)
        patches *= self._scale
        patches += self._shift
        return upload(patches.reshape(len(patches), -1))

    def _positions(self, places: NDArray[np.int32], stored: Stored, ops: Ops) -> Tensor:
        """The trained table of positions, stretched bilinearly over the picture and sampled at its patches' centres."""
        side = self._spec.trained_side
        table = ops.embed(stored.linears["vision.positions"], upload(np.arange(side**2, dtype=np.int32)))
        ops.wait()
        exact = ((places + 0.5) * side / (places.max(axis=1, keepdims=True) + 1) - 0.5).clip(0, side - 1)
        before = np.floor(exact)
        blend = paddle.zeros([1], "float32")
        for step in product((0, 1), repeat=2):
            corner = before + np.array(step)[:, None]
            weights = (1 - np.abs(exact - corner)).prod(axis=0).astype(np.float32)
            if weights.any():
                row, column = corner.clip(max=side - 1).astype(np.int32)
                blend = blend + paddle.gather(table, upload(row * side + column)) * upload(weights[:, None])
        return blend


def make_tower(folder: str, outputs: int, config: Config) -> PatchTower:
    tower: PatchTower = import_module(f"worker.models.{folder}.tower").Tower(config, outputs)
    return tower


def layer_norm_of(stored: Stored, name: str, epsilon: float) -> LayerNorm:
    return LayerNorm(stored.vectors[name], stored.vectors[f"{name}.bias"], epsilon)
