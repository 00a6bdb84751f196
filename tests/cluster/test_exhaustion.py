import os
import resource
import signal

from tests.cluster.harness import DEADLINE_S, HASH_RUNNER, Server, in_background, prompt, wait_for


def test_a_worker_that_cannot_be_spawned_is_tried_again():
    with Server(runner=HASH_RUNNER, spares=False, max_restarts=100) as server:
        expected, launcher = server.ask(prompt(20)), server.process.pid
        with server.gate(30) as held:
            answer = in_background(server.ask, prompt(20))
            worker = held()
            limits = resource.prlimit(launcher, resource.RLIMIT_NOFILE)
            resource.prlimit(launcher, resource.RLIMIT_NOFILE, (3, limits[1]))
            os.kill(worker, signal.SIGKILL)
            wait_for(lambda: "could not be started" in server.log, "the spawn to fail")
            resource.prlimit(launcher, resource.RLIMIT_NOFILE, limits)
        assert answer.result(DEADLINE_S) == expected
