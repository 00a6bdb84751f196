import inspect
import textwrap

import pytest

from cache_manager.ledger import Ledger
from launcher.control.routing.orphans import Orphans
from launcher.control.routing.placement import Placement
from launcher.control.supervision.supervisor import Supervisor
from launcher.frontend.journals import Journals
from tests.simulation import test_takeover
from tests.simulation.world import simulate

SEEDS = range(50)


def plant(monkeypatch, owner, method, right, wrong):
    function = getattr(owner, method)
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source
    namespace = dict(function.__globals__)
    exec(source.replace(right, wrong), namespace)
    monkeypatch.setattr(owner, method, namespace[method])


def test_drafts_change_no_answer_and_leave_no_wrong_kv():
    seen = simulate(range(100, 115), drafts=True)
    assert all(seen[name] for name in ("kept draft", "rejected draft", "crash", "copy from prefill to decode"))


def test_a_job_that_loses_its_leases_while_it_gives_way_is_still_owed_a_block():
    assert simulate([1421])["gave a slot to a priority"] > 1


def test_every_request_finishes_whatever_fails():
    seen = simulate(SEEDS)
    faults = ["crash", "hang", "abort", "poison", "nan", "restart", "scale", "failed copy", "stuck copy", "store hit"]
    faults += ["host", "leave", "lent prefix", "broken runner", "hung allocation", "failed allocation", "full card"]
    faults += ["jam", "given up", "controller killed", "controller killed in recovery", "front end killed"]
    faults += ["first host replaced", "host back with its processes", "drain", "undrain"]
    faults += ["update done", "update failed", "prepared again", "autoscaled"]
    faults += ["gave a slot to a tenant", "gave a slot to a priority", "gave a slot to a request", "refused"]
    faults += ["kept a partly filled block"]
    routes = [("mixed", "host"), ("host", "mixed"), ("mixed", "mixed"), ("prefill", "decode"), ("decode", "prefill")]
    assert [name for name in faults + [f"copy from {a} to {b}" for a, b in routes] if not seen[name]] == []


@pytest.mark.parametrize(
    ("owner", "method", "right", "wrong", "caught_as"),
    [
        (Placement, "_advance", "if any(lease.has_writer for lease in journal.leases):", "if False:", "writer"),
        (Ledger, "_end", "reversed(lease.blocks)", "reversed(lease.blocks[1:])", "leaked"),
        (Journals, "_take", "journal.output.append(output.token.id)", "pass", "never finished|twice"),
        (Ledger, "_place", "self._hold(move, place)", "pass", "two writers|wrong KV"),
        (
            Placement,
            "_feed_home",
            "donor.count - donor.count % self._state.config.block_size",
            "donor.count + 1",
            "wrong KV",
        ),
        (Supervisor, "_has_devices", "busy.isdisjoint(replica.wanted.places)", "not replica.alive", "still open"),
        (Orphans, "_usable_tokens", "found.orphan.computed)", "found.orphan.computed) + 1", "wrong KV"),
    ],
    ids=[
        "lease ended under its worker",
        "leak",
        "token missing from the journal",
        "block reused under a copy",
        "early hand-off",
        "busy card",
        "old lease trusted too far",
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, right, wrong, caught_as):
    plant(monkeypatch, owner, method, right, wrong)
    with pytest.raises(AssertionError, match=rf"seed \d+: .*({caught_as})"):
        simulate(SEEDS)


def test_an_old_lease_that_is_ended_under_its_worker_is_caught(monkeypatch):
    """Few seeds have so late a worker, so this one is planted in a story."""
    plant(monkeypatch, Orphans, "end_unclaimed", "[] if replica.writes_orphans else ", "")
    with pytest.raises(AssertionError, match="writer"):
        test_takeover.test_an_unclaimed_lease_outlasts_the_step_that_writes_to_it()
