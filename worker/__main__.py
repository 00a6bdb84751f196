"""A worker's process. It starts as a spare, which has done its imports, and learns its device by message."""

import gc
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cache_manager.client import claim_pools, free_bytes
from ipc.channel import Line
from ipc.child import Child, run_child, set_title
from ipc.errors import Refused
from ipc.group import Alone, SharedGroup
from ipc.imports import import_named
from ipc.messages import Assign, Attach, DraftSettings, Loaded, Ready, SpeculationSettings
from worker.draft_model import ModelDrafter
from worker.embedding_cache import MAX_CACHED_EMBEDDING_BYTES
from worker.grammar import Grammars
from worker.loop import Leader, follow
from worker.models.fields import section
from worker.ngram import NgramDrafter
from worker.runner import Encoder, Group, Runner, RunnerContext
from worker.scheduler import MAX_HELD_PICTURES, Scheduler
from worker.speculation import Drafter, Speculation
from worker.stepping import MOST_SPECULATING_ROWS, HostSampling, Stepper
from worker.weights import SharedWeights
from worker.window import Window

_DRAFT_RUNNER = "worker.paddle_runner:PaddleRunner"


def pin(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def load(runner_class: type[Runner], child: Child, task: Assign, group: Group) -> Runner:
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
    return runner.working_bytes + copies * MAX_HELD_PICTURES * runner.picture_bytes + MAX_CACHED_EMBEDDING_BYTES


def load_draft_model(draft: DraftSettings, child: Child, task: Assign) -> Runner:
    """The draft model is not divided among ranks. It runs on this worker's device and cores."""
    assert task.draft_weights
    settings = replace(
        task.settings,
        model_path=draft.model_path,
        config=draft.config,
        fingerprint=draft.fingerprint,
        max_model_len=min(task.settings.max_model_len, draft.positions),
        max_num_seqs=min(task.settings.max_num_seqs, MOST_SPECULATING_ROWS // 2),
    )
    own_task = replace(task, weights=task.draft_weights, settings=settings)
    try:
        return load(import_named(_DRAFT_RUNNER), child, own_task, Alone())
    except Refused as error:
        raise Refused(f"The draft model {draft.name} cannot be used. {error}") from None


def speculation_in_effect(task: Assign, stepper: Stepper) -> tuple[SpeculationSettings | None, str]:
    """The speculation that this worker runs, and a few words for the log, unless it leaves drafting to others."""
    wanted = task.settings.speculation
    if task.rank or (wanted and wanted.draft and not task.draft_weights):
        return None, ""
    if not wanted:
        return None, "none"
    if wanted.is_optional and not stepper.is_exact:
        return None, "none, as drafts could change an answer on these kernels"
    source = f"the draft model {wanted.draft.name}" if wanted.draft else wanted.method
    caveat = "" if stepper.is_exact else "; on these kernels drafts may change which of two near ties wins"
    return wanted, f"{source}, up to {wanted.most_tokens} tokens in a draft{caveat}"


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
    settings = task.settings
    vocab_size = (settings.config | section(settings.config, "text_config"))["vocab_size"]
    stepper = runner if isinstance(runner, Stepper) else HostSampling(runner, vocab_size)
    wanted, words = speculation_in_effect(task, stepper)
    draft_runner = load_draft_model(wanted.draft, child, task) if wanted and wanted.draft else None
    free = free_bytes(task.device, in_one_piece=task.has_card_alone)  # The pool is one allocation.
    working = working_bytes(runner) + (draft_runner.working_bytes if draft_runner else 0)
    child.launcher.send(Loaded(runner.kv_shape, working, runner.description, free, free_before, task.device, words))

    manager = Line(child.expect(Attach).address, child.incarnation)
    pool, draft_pool = claim_pools(child, manager, task, runner.kv_shape)
    runner.attach(pool)
    drafter: Drafter = NgramDrafter()
    if wanted and wanted.draft and draft_runner:
        assert isinstance(draft_runner, Stepper) and draft_pool is not None
        draft_runner.attach(draft_pool)
        drafter = ModelDrafter(
            draft_runner,
            blocks=draft_pool.shape[2] - 1,
            block_size=settings.block_size,
            max_model_len=min(settings.max_model_len, wanted.draft.positions),
            max_num_batched_tokens=settings.max_num_batched_tokens,
            vocab_size=min(vocab_size, wanted.draft.vocab_size),
        )
    child.pulse.begin_watch()
    child.launcher.send(Ready())
    if task.rank:
        follow(stepper, group)
    scheduler = Scheduler(settings.block_size, settings.max_num_seqs, settings.max_num_batched_tokens)
    grammars = Grammars(Path(settings.model_path), vocab_size)
    limits = settings.block_size, settings.max_num_batched_tokens
    speculation = Speculation(drafter, wanted.most_tokens, *limits) if wanted else None
    window = Window(settings.block_size, wanted.most_tokens if wanted else 0)
    Leader(child, manager, scheduler, grammars, runner, stepper, speculation, group, vocab_size, window).run()


if __name__ == "__main__":
    run_child("spare worker", main)
