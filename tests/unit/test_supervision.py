"""What real processes cannot be made to do on demand: starve, or wait for each other."""

from launcher.control.budget import WINDOW_S, RestartBudget
from launcher.host.watchdog import Signs, Watchdog


def test_the_first_restart_is_immediate_then_they_back_off_and_end():
    budget = RestartBudget(4)
    assert [budget.spend(now) for now in range(5)] == [0, 0.1, 0.2, 0.4, None]
    assert [budget.spend(WINDOW_S + now) for now in (5, 6, 30)] == [0, 0.1, 0]


def blamed_after(seconds, signs_at):
    watchdog = Watchdog(10)
    return [watchdog.check([signs_at(now)], 1) for now in range(seconds + 1)][-1]


def test_the_rank_that_does_not_wait_is_blamed():
    def signs(now):
        return {1: Signs(5, now, False, 0), 2: Signs(5, 0, False, 0)}

    assert blamed_after(9, signs) == {}
    assert list(blamed_after(10, signs)) == [2]


def test_ranks_that_all_wait_for_each_other_are_found():
    assert blamed_after(10, lambda now: dict.fromkeys([1, 2], Signs(5, now, False, 0))) == {
        1: "every rank waited for another"
    }


def test_time_without_a_core_is_not_a_hang():
    assert blamed_after(90, lambda now: {1: Signs(5, 0, False, 0.9 * now)}) == {}
    assert list(blamed_after(101, lambda now: {1: Signs(5, 0, False, 0.9 * now)})) == [1]
