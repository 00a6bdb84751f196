"""A runner that says what a test tells it to."""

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
