"""A worker's process. It starts as a spare, which has done its imports, and learns its device by message."""

import gc
import os
from contextlib import suppress
from pathlib import Path

from cache_manager.client import claim_pool, free_bytes
from ipc.channel import Line
from ipc.child import Child, run_child, set_title
from ipc.errors import Refused
from ipc.group import SharedGroup
from ipc.imports import import_named
from ipc.messages import Assign, Attach, Loaded, Ready, WorkerSettings
from worker.grammar import Grammars
from worker.loop import Leader, follow
from worker.ngram import NgramDrafter
from worker.runner import Encoder, Runner, RunnerContext
from worker.scheduler import MAX_HELD_PICTURES, Scheduler
from worker.speculation import Speculation
from worker.stepping import HostSampling, Stepper
from worker.tails import MAX_TAIL_BYTES
from worker.weights import SharedWeights


def pin(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def load(runner_class: type[Runner], child: Child, task: Assign, group: SharedGroup) -> Runner:
    settings = task.settings
    weights = SharedWeights(task.weights, settings)
    context = RunnerContext(
        model_path=Path(settings.model_path),
        config=settings.config,
        device=task.device,
        threads=task.threads,
        group=group,
        block_size=settings.block_size,
        max_model_len=settings.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        progress=child.pulse.note_work,
        shared_weights=weights.map,
        use_cudagraph=settings.use_cudagraph,
    )
    runner = runner_class(context)
    weights.check_source()
    return runner


def working_bytes(runner: Runner) -> int:
    if not isinstance(runner, Encoder):
        return runner.working_bytes
    copies = 4  # of a picture, at most: its message is unpacked in layers, and a step's plan holds its embeddings again
    return runner.working_bytes + copies * MAX_HELD_PICTURES * runner.picture_bytes + MAX_TAIL_BYTES


def speculate(settings: WorkerSettings, stepper: Stepper) -> Speculation | None:
    wanted = settings.speculation
    if not wanted or (wanted.is_optional and not stepper.is_exact):
        return None
    return Speculation(NgramDrafter(), wanted.most_tokens, settings.block_size, settings.max_num_batched_tokens)


def main(child: Child) -> None:
    (runner_name,) = child.arguments
    gc.disable()  # Collecting would take an eighth of the imports' time.
    runner_class = import_named(runner_name)
    gc.freeze()  # A full collection over all that was imported would pause a step.
    gc.enable()
    task = child.await_task(Assign)
    set_title(f"worker {task.name} on {task.device}")
    if task.settings.speculation and not issubclass(runner_class, Stepper):
        raise Refused(f"{runner_name} has only `forward`, so it can have no drafts: drop --speculative-config")
    pin(task.cores)
    group = SharedGroup(task.group, task.rank, task.ranks, child.pulse.note_wait)
    free_before = free_bytes(task.device)
    runner = load(runner_class, child, task, group)
    free = free_bytes(task.device, in_one_piece=task.has_card_alone)  # The pool is one allocation.
    child.launcher.send(
        Loaded(runner.kv_shape, working_bytes(runner), runner.description, free, free_before, task.device)
    )

    manager = Line(child.expect(Attach).address, child.incarnation)
    runner.attach(claim_pool(child, manager, task, runner.kv_shape))
    child.pulse.begin_watch()
    child.launcher.send(Ready())
    settings = task.settings
    vocab_size = (settings.config | settings.config.get("text_config", {}))["vocab_size"]
    stepper = runner if isinstance(runner, Stepper) else HostSampling(runner, vocab_size)
    if task.rank:
        follow(stepper, group)
    scheduler = Scheduler(settings.block_size, settings.max_num_seqs, settings.max_num_batched_tokens)
    grammars = Grammars(Path(settings.model_path, "tokenizer.json"), vocab_size)
    Leader(child, manager, scheduler, grammars, runner, stepper, speculate(settings, stepper), group, vocab_size).run()


if __name__ == "__main__":
    run_child("spare worker", main)
