"""A runner that says what a test tells it to."""

import numpy as np

from tests.cluster.runners import Gated, Hash, read_control

END, QUOTE = 2, 8


class Scripted(Hash):
    """The control `script` is a prompt's length and the tokens to follow it. Without one, this is `Hash`."""

    def forward(self, batch):
        logits = super().forward(batch)
        logits[:, [END, QUOTE]] = 4  # `Hash` never says these.
        if script := read_control("script"):
            for row, position in zip(logits, batch.positions[batch.logit_rows], strict=True):
                row[script["tokens"][position + 1 - script["prompt_len"]]] = 100
        return logits


class ScriptedRunner(Gated, Scripted):
    pass


class Conversing(Hash):
    """The control `turns` has the tokens that open an answer, and those of each answer of a conversation, in order."""

    def forward(self, batch):
        logits, size = super().forward(batch), self.context.block_size
        if not (turns := read_control("turns")):
            return logits
        opening = "".join(map(chr, turns["opening"]))
        for scores, row in zip(logits, batch.logit_rows, strict=True):
            table = batch.block_tables[np.searchsorted(batch.starts, row, side="right") - 1]
            every = np.arange(batch.positions[row] + 1)
            tokens = self.pool[0, 0, table[every // size], 0, every % size] - self.salts[0, 0, 0] - 1000 * every
            *earlier, begun = "".join(map(chr, tokens)).split(opening)
            answer = turns["answers"][min(len(earlier), len(turns["answers"])) - 1]
            scores[answer[min(len(begun), len(answer) - 1)]] = 100
        return logits


class ConversingRunner(Gated, Conversing):
    pass
