"""The worker: one process per device, holding nothing that cannot be thrown away.

`__main__.py` loads the model and maps the pool. On rank 0, `loop.py` then repeats these steps:

1. `scheduler.py` chooses the chunks to compute, and `speculation.py` may add guessed tokens to them.
2. `choosing.py` says how each token is to be drawn, and `batch.py` packs the step for all ranks.
3. The runner computes it and draws the tokens, as `stepping.py` asks. The built-in one is `paddle_runner.py`: it runs
   `models/decoder.py` on the kernels of an op set in `ops/`.
4. The scheduler takes the tokens, and the loop reports them to the controller.
"""
