"""Takes jobs from the front ends. A job that an earlier controller had comes in as a new one does, with its tokens."""

from collections.abc import Iterable

from cache_manager.keys import chain, digest
from ipc.pictures import Pixels
from launcher.control.effects import Effects
from launcher.control.journal import Journal, LeaseState
from launcher.control.routing.orphans import Orphans
from launcher.control.routing.placement import Placement
from launcher.control.state import State
from launcher.protocol.jobs import (
    MAX_OPEN_JOBS,
    QUEUE_FULL,
    Accepted,
    Cancel,
    Failure,
    JobEvent,
    Resubmit,
    Resubmitted,
    Submit,
)
from launcher.protocol.mail import Address


class Intake:
    def __init__(self, state: State, effects: Effects, placement: Placement, orphans: Orphans) -> None:
        self._state, self._effects, self._placement, self._orphans = state, effects, placement, orphans
        self._last_ready_at = state.now

    def hear(self, front_end: Address, message: object) -> None:
        state = self._state
        if isinstance(message, Resubmit) and message.epoch == state.epoch:
            self._desert_all(front_end)
            state.front_ends[front_end] = {}
        if (jobs := state.front_ends.get(front_end)) is None:
            return  # It speaks to an earlier controller.
        match message:
            case Submit():
                self._submit(front_end, message)
            case Resubmitted():
                state.awaited.discard(front_end)
            case Cancel() if journal := jobs.get(message.job_id):
                self._desert(journal)
            case Pixels() if (lease := state.leases.get(message.lease)) and lease.state is LeaseState.RUNNING:
                self._placement.leases.tell_worker(lease, message)

    def lose(self, front_end: Address) -> None:
        self._state.awaited.discard(front_end)
        self._desert_all(front_end)

    def unpark(self) -> None:
        """Start the jobs that have learnt all that they can of their old leases."""
        state, last = self._state, None
        if not state.parked or state.is_recovering or not state.sizing.model_identity:
            return
        by_job = self._orphans.by_job()
        for journal in list(state.parked.values()):
            own = by_job.get(journal.job_id, [])
            if self._orphans.are_settled(own):
                self._placement.suspects.suspect = journal.job_id
                del state.parked[journal.id]
                self._find_keys(journal, last)
                self._orphans.claim(journal, own)
                self._placement.advance(journal)
                self._placement.dispatch()
                last = journal

    def check_deadline(self) -> None:
        state, timeout_s = self._state, self._state.config.startup_timeout
        if self._placement.fleet.ready_roles:
            self._last_ready_at = state.now
        elif state.now - self._last_ready_at > timeout_s:
            for journal in state.journals.values():
                self._placement.conclude(journal, Failure(503, f"No replica has been ready for {timeout_s:g} s."))
            self._placement.advance_all()

    def _submit(self, front_end: Address, request: Submit) -> None:
        state, first = self._state, request.prompts[0].entries[0].job_id
        if not request.was_accepted:
            is_full = len(state.journals) + sum(len(each.entries) for each in request.prompts) > MAX_OPEN_JOBS
            verdict = Failure(429, QUEUE_FULL, "queue_full") if is_full else Accepted()
            self._effects.tell_front_end(front_end, JobEvent(first, verdict))
            if is_full:
                return
        for journal in self._journals(front_end, request):
            state.tally("cluster", "")["jobs"] += 1
            state.journals[journal.id] = state.parked[journal.id] = journal
            state.front_ends[front_end][journal.job_id] = journal

    def _journals(self, front_end: Address, request: Submit) -> Iterable[Journal]:
        for choices in request.prompts:
            for entry in choices.entries:
                job, notes = choices.job.for_choice(entry.choice), entry.notes
                journal = Journal(self._state.new_id(), front_end, entry.job_id, job, job.prompt + entry.output)
                journal.strikes, journal.convictions = notes.strikes, notes.convictions
                journal.cached_tokens = notes.cached_tokens
                if entry.output:
                    journal.note_earlier_progress()
                yield journal

    def _find_keys(self, journal: Journal, last: Journal | None) -> None:
        state, job = self._state, journal.job
        # A cached block has no scores.
        journal.private = state.config.enable_prefix_caching is False or job.sampling.score_prompt
        journal.keep_blocks = not journal.private
        own = [b"%d" % journal.job_id] if journal.private else []
        journal.root = digest(state.sizing.model_identity, job.cache_salt.encode(), *own)
        if journal.private or len(state.replicas) == 1:
            return
        if last and last.job.prompt is job.prompt and last.root == journal.root:  # a choice of the same prompt
            journal.keys = last.keys
        else:
            journal.keys = list(chain(journal.root, job.prompt, state.config.block_size, job.pictures))

    def _desert_all(self, front_end: Address) -> None:
        for journal in self._state.front_ends.pop(front_end, {}).values():
            journal.lacks_pixels = bool(journal.job.pictures)
            self._desert(journal)

    def _desert(self, journal: Journal) -> None:
        journal.deserted = True
        if not journal.may_be_poison:
            journal.ended = journal.releasing = True
        self._placement.advance(journal)
