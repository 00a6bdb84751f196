"""A runner with no Paddle, whose answers depend on every pixel and rotary position, and which counts its encodings."""

import ctypes
import zlib
from dataclasses import replace

import numpy as np

from tests.cluster.runners import HashRunner, read_control, write_control

TOKEN_SIDE = 28  # in pixels, as tiny-paddleocr_vl has it
POISON = (6, 6, 6)


class PictureRunner(HashRunner):
    picture_bytes = 1 << 20

    def __init__(self, context):
        super().__init__(replace(context, config=context.config["text_config"]))

    def encode(self, pixels):
        assert self.context.group.rank == 0
        if (pixels == POISON).all():
            ctypes.string_at(0)
        write_control("encodings", (read_control("encodings") or 0) + 1)
        tokens = pixels.size // 3 // TOKEN_SIDE**2
        return np.random.default_rng(zlib.crc32(pixels)).integers(1000, 9000, (tokens, 2)).astype(np.float32)

    def forward(self, batch):
        tokens = batch.tokens.copy()
        if batch.embedded_rows is not None:
            tokens[batch.embedded_rows] = batch.embeddings.sum(axis=1)
        if batch.grid_positions is not None:
            tokens += np.array([1009, 2003, 4001], np.int32) @ (batch.positions - batch.grid_positions)
        return super().forward(replace(batch, tokens=tokens))
