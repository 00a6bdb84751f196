"""Takes jobs from the front ends. A job that an earlier controller had comes in as a new one does, with its tokens."""

from collections.abc import Iterable

from cache_manager.keys import chain, digest
from ipc.pictures import Pixels
from launcher.control.effects import Effects
from launcher.control.journal import Journal, LeaseState
from launcher.control.routing.limits import find_refusal, has_limit, take_overdue, waited_too_long
from launcher.control.routing.orphans import CLAIMS_DEADLINE_S, Orphans
from launcher.control.routing.placement import Placement
from launcher.control.shares import Request
from launcher.control.state import State
from launcher.protocol.jobs import (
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
            return  # It has not answered `Recall` yet, so this was meant for an earlier controller.
        match message:
            case Submit() if self._cannot_judge(message):
                state.undecided.append((front_end, message))
            case Submit():
                self._submit(front_end, message)
            case Resubmitted():
                state.awaited.discard(front_end)
            case Cancel() if journal := jobs.get(message.job_id):
                self._desert(journal)
            case Cancel() if state.undecided:
                state.undecided.append((front_end, message))
            case Pixels() if (lease := state.leases.get(message.lease)) and lease.state is LeaseState.RUNNING:
                self._placement.leases.tell_worker(lease, message)

    def lose(self, front_end: Address) -> None:
        self._state.awaited.discard(front_end)
        self._desert_all(front_end)

    def unpark(self) -> None:
        """Start the parked jobs. Each job is parked until it is known whether an earlier controller left it a lease."""
        state, last = self._state, None
        if state.undecided and self._knows_all_jobs():
            undecided, state.undecided = state.undecided, []
            for front_end, message in undecided:
                self.hear(front_end, message)
        if not state.parked or state.is_recovering:
            return
        by_job = self._orphans.by_job()
        for journal in list(state.parked.values()):
            own = by_job.get(journal.job_id, [])
            model = state.models.get(journal.job.model)
            if model and model.sizing.model_identity and self._orphans.are_settled(own):
                self._placement.suspects.suspect = journal.job_id
                del state.parked[journal.id]
                self._find_keys(journal, last)
                self._orphans.claim(journal, own)
                self._placement.advance(journal)
                self._placement.dispatch()
                last = journal

    def check_deadline(self) -> None:
        """Fail the jobs that cannot be served, or that have not begun within --max-waiting-time.

        A job has no other deadline: while any replica is ready, it may wait for its turn for any length of time.
        """
        state, timeout_s = self._state, self._state.config.startup_timeout
        # An update has deadlines of its own.
        if state.is_updating or self._placement.fleets[state.serving].ready_roles:
            self._last_ready_at = state.now
        elif state.now - self._last_ready_at > timeout_s:
            for journal in state.journals.values():
                self._placement.conclude(journal, Failure(503, f"No replica has been ready for {timeout_s:g} s."))
            self._placement.advance_all()
        for request in take_overdue(state):
            for journal in list(request.jobs):
                self._placement.conclude(journal, waited_too_long(state))
                self._placement.advance(journal)

    def _knows_all_jobs(self) -> bool:
        state = self._state
        return state.is_assembled and (not state.awaited or state.now > state.assembled_at + CLAIMS_DEADLINE_S)

    def _cannot_judge(self, submit: Submit) -> bool:
        """Whether a new request must wait for its verdict, since a limit also counts those yet to be resubmitted."""
        if submit.was_accepted or self._knows_all_jobs():
            return False
        return has_limit(self._state, submit.prompts[0].job.tenant)

    def _submit(self, front_end: Address, submit: Submit) -> None:
        state, fairness, job = self._state, self._placement.fairness, submit.prompts[0].job
        may_wait_s = None if submit.was_accepted or state.config.max_waiting_time < 0 else state.config.max_waiting_time
        if not submit.was_accepted:
            refusal = find_refusal(state, job.tenant, sum(len(each.entries) for each in submit.prompts))
            verdict = JobEvent(submit.prompts[0].entries[0].job_id, refusal or Accepted(may_wait_s))
            self._effects.tell_front_end(front_end, verdict)
            if refusal:
                return
        request = fairness.open_request(job.tenant, job.priority)
        if may_wait_s is not None:
            state.queue.deadlines[request] = None
        for journal in self._journals(front_end, submit, request):
            fairness.add(journal)
            state.tally("cluster", "")["jobs"] += 1
            state.journals[journal.id] = state.parked[journal.id] = journal
            state.front_ends[front_end][journal.job_id] = journal

    def _journals(self, front_end: Address, submit: Submit, request: Request) -> Iterable[Journal]:
        for choices in submit.prompts:
            for entry in choices.entries:
                job, notes = choices.job.for_choice(entry.choice), entry.notes
                journal = Journal(
                    self._state.new_id(), front_end, entry.job_id, job, job.prompt + entry.output, request
                )
                journal.strikes, journal.convictions = notes.strikes, notes.convictions
                journal.cached_tokens, journal.is_resubmitted = notes.cached_tokens, submit.was_accepted
                if entry.output:
                    journal.note_earlier_progress()
                    journal.charged, request.has_begun = len(journal.tokens) - 1, True
                yield journal

    def _find_keys(self, journal: Journal, last: Journal | None) -> None:
        state, job, model = self._state, journal.job, self._state.models[journal.job.model]
        # A job that scores its prompt must compute all of it, since a cached block has no scores.
        journal.private = model.config.enable_prefix_caching is False or job.sampling.score_prompt
        journal.keep_blocks = not journal.private
        own = [b"%d" % journal.job_id] if journal.private else []
        if job.sampling.score_prompt and journal.is_resubmitted and not journal.has_output:
            own.append(b"%d" % state.epoch)  # The scores of its earlier blocks were lost with the last controller.
        journal.root = digest(model.sizing.model_identity, job.cache_salt.encode(), *own)
        if journal.private or len(state.replicas) == 1:
            return
        if last and last.job.prompt is job.prompt and last.root == journal.root:  # a choice of the same prompt
            journal.keys = last.keys
        else:
            journal.keys = list(chain(journal.root, job.prompt, state.config.block_size, job.pictures))

    def _desert_all(self, front_end: Address) -> None:
        self._state.undecided = [each for each in self._state.undecided if each[0] != front_end]
        for journal in self._state.front_ends.pop(front_end, {}).values():
            journal.lacks_pixels = bool(journal.job.pictures)
            self._desert(journal)

    def _desert(self, journal: Journal) -> None:
        journal.deserted = True
        if not journal.may_be_poison:
            journal.ended = journal.releasing = True
        self._placement.advance(journal)
