"""Runners that a test can stop at an exact place, or make fail. `Server.gate` and `Server.set` steer them."""

import ctypes
import hashlib
import json
import os
import time
from pathlib import Path

import numpy as np

from worker.runner import KVShape

CRASH_TOKEN, RAISE_TOKEN, NAN_TOKEN = 383, 382, 381
HEADS = 4


def control(name):
    return Path(os.environ["PADDOCK_TEST_CONTROL"]) / name


def read_control(name):
    try:
        return json.loads(control(name).read_text())
    except FileNotFoundError:
        return None


def wait_at_gate(context, place, position=0):
    """A gate holds the first process that reaches it, until the test opens it or ends the process."""
    gate = read_control("gate")
    if not gate or gate["place"] != place or position < gate["position"] or gate["rank"] != context.group.rank:
        return
    try:
        os.symlink(str(os.getpid()), control("held"))
    except FileExistsError:
        return
    if gate["manner"] == "spinning":
        while True:
            pass
    if gate["manner"] == "deadlocked":
        ctypes.PyDLL(None).pause()  # with the GIL held
    while control("gate").exists():
        context.progress()
        time.sleep(0.005)


class Gated:
    def __init__(self, context):
        self.gated_context = context
        wait_at_gate(context, "load")
        if error := read_control("load_error"):
            raise MemoryError(error)
        super().__init__(context)

    def forward(self, batch):
        manner = (read_control("broken") or {}).get(self.gated_context.device)
        if manner == "raises":
            raise RuntimeError("the card has failed")
        logits = super().forward(batch)
        if manner == "nan":
            logits[:] = np.nan
        if manner == "narrow":
            logits = logits[:, :-1]
        self.after_step(int(batch.positions.max()), len(batch.block_tables))
        return logits

    def after_step(self, position, width):
        wait_at_gate(self.gated_context, "step", position)  # written, but not reported
        if width > (read_control("widest_step") or 0):
            write_control("widest_step", width)


def write_control(name, value):
    draft = control(f"{name}.{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(control(name))


class Hash:
    """A model with no Paddle, whose logits depend on every byte of a sequence's KV, at any tensor-parallel size."""

    description = "a hash of the KV"
    working_bytes = 1 << 20

    def __init__(self, context):
        self.context, group = context, context.group
        first, end = (HEADS * rank // group.size for rank in (group.rank, group.rank + 1))
        self.kv_shape = KVShape(2, HEADS, first, end - first, 4, "test")
        self.salts = (np.arange(4 * HEADS).reshape(2, 2, HEADS)[:, :, first:end, None] + 1) * 1_000_003
        self.salts += context.config.get("test_weights", 0)  # So that another folder is another model.
        if error := context.config.get("test_load_error"):
            raise MemoryError(error)

    def attach(self, pool):
        self.pool = pool.view(np.int32)

    def forward(self, batch):
        size, checks, poisoned = self.context.block_size, [], []
        for table, start, end in zip(batch.block_tables, batch.starts, batch.starts[1:], strict=False):
            tokens, positions = batch.tokens[start:end], batch.positions[start:end]
            if CRASH_TOKEN in tokens:
                ctypes.string_at(0)
            if RAISE_TOKEN in tokens:
                raise ValueError("a token that this model cannot bear")
            values = self.salts + tokens + 1000 * positions
            self.pool[:, :, table[positions // size], :, positions % size] = np.moveaxis(values, -1, 0)
            for row in batch.logit_rows[(start <= batch.logit_rows) & (batch.logit_rows < end)]:
                every = np.arange(batch.positions[row] + 1)
                kv = self.pool[:, :, table[every // size], :, every % size].astype(np.int64)
                checks.append(int((kv * kv % 65_521).sum()) % 65_521)
                poisoned.append(NAN_TOKEN in tokens)
            self.context.progress()
        totals = np.array(checks, np.float32)
        self.context.group.all_reduce(totals)
        logits = np.full((len(checks), self.context.config["vocab_size"]), -1e4, np.float32)
        for row, total, is_poisoned in zip(logits, totals, poisoned, strict=True):
            noise = hashlib.shake_128(b"%d" % (int(total) % 65_521)).digest(370)
            row[10:380] = np.nan if is_poisoned else np.frombuffer(noise, np.uint8) / 32
        return logits


class HashRunner(Gated, Hash):
    pass


class CostlyHashRunner(HashRunner):
    """Its steps take a time that grows with their tokens, as a model's do, but leave the cores free."""

    def forward(self, batch):
        time.sleep(0.004 + 0.002 * len(batch.tokens))
        return super().forward(batch)
