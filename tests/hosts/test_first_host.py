"""The first host is lost, replaced and stopped, while another host serves clients."""

import re
import signal
import threading
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest
import yaml

from tests.cluster.harness import (
    DATA,
    DEADLINE_S,
    HASH_RUNNER,
    HTTP,
    ROOT,
    Answer,
    RequestFailed,
    Server,
    in_background,
    is_alive,
    paddock,
    prompt,
    varied_requests,
    wait_for,
)
from tests.hosts.network import TOKEN, Joined, can_isolate, machines
from tests.pictures import chat, noise, question, saved

pytestmark = pytest.mark.skipif(not can_isolate(), reason="moving an address needs network namespaces")
ADDRESS, JOIN_PORT, PORT = "10.77.0.100", 7000, 8000  # The address goes to whichever machine is the first host.
API_KEY, ADMIN_KEY = "a client's key", "the operator's key"
REQUESTS = varied_requests(4)
LONG_PROMPT = prompt(200, seed=99)


class Site:
    """Clients are on the bridge's machine, which is no host of the cluster."""

    def __init__(self, stack, count, **settings):
        self._stack = stack
        self._settings = {"runner": HASH_RUNNER, "spares": False, "block_size": 16, "host_timeout": 3} | settings
        self._clients, *self.machines = stack.enter_context(machines(1 + count))
        self.front = Server()  # It is never started: it steers all runners, and calls a joined host's front end.
        self._holder = None

    def give_address(self, machine):
        if self._holder:
            self._holder.run(f"ip addr del {ADDRESS}/24 dev eth0")
        machine.run(f"ip addr add {ADDRESS}/24 dev eth0")
        for each in (self._clients, *self.machines):
            each.run("ip neigh flush all")
        self._holder = machine

    def serve(self, machine, env=None, **settings):
        if machine is not self._holder:
            self.give_address(machine)
        env = TOKEN | {"PADDOCK_TEST_CONTROL": str(self.front.control), "PADDOCK_ADMIN_KEY": ADMIN_KEY} | (env or {})
        place = {"host": machine.ip, "listen": f"0.0.0.0:{JOIN_PORT}", "command": machine.paddock}
        return self._stack.enter_context(Server(wait=False, env=env, **place | self._settings | settings))

    def join(self, machine, name, *, serves=True, **settings):
        if serves:
            settings = {"host": "0.0.0.0", "port": PORT} | settings
            self.front.url = self.front.url or f"http://{machine.ip}:{PORT}"
        return self._stack.enter_context(Joined(machine, self.front, f"{ADDRESS}:{JOIN_PORT}", name=name, **settings))

    def pids(self, *nodes):
        status = self.front.status()
        processes = status["workers"] + status["cache_managers"] + status["front_ends"]
        return {each["name"]: each["pid"] for each in processes if each["node"] in nodes}

    def hold_stream(self, gate):
        """Starts a stream, which has had some tokens when a worker stops at the gate. Returns its future."""
        tokens, fields = REQUESTS[0]
        result = in_background(self.front.ask, tokens, into=(so_far := Answer()), **fields)
        gate()
        wait_for(lambda: so_far.choices, "the stream's first tokens")
        return result


@pytest.fixture
def site():
    with ExitStack() as stack:
        yield lambda count, **settings: Site(stack, count, **settings)


def await_clients(agent):
    wait_for(lambda: "serving clients at" in agent.log, "a joined host's front end")


def await_loss(agent, earlier):
    wait_for(lambda: "not joined" in agent.log[len(earlier) :], "the host to miss the first")


def kill_launcher(process):
    """Nothing is left on its host after 2 s."""
    children = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
    assert children
    process.kill()
    wait_for(lambda: not any(map(is_alive, children)), "its processes to end with it", timeout_s=2)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@contextmanager
def sending(key):
    HTTP.headers.update(bearer(key))
    try:
        yield
    finally:
        del HTTP.headers["Authorization"]


def refuses_connections(url):
    with suppress(httpx.ConnectError):
        HTTP.get(f"{url}/ping")
        return False
    return True


def test_streams_go_on_after_the_first_host_is_killed_cut_off_or_asked_to_leave(site):
    site = site(3, prefill=1, decode=1, device_ids=0, nnodes=2, min_remote_prefill_tokens=0)
    front, (a, b, c) = site.front, site.machines
    first, agent = site.serve(a), site.join(b, "b", splitwise_role="decode")
    await_clients(agent)
    answers, long_answer = front.ask_all(REQUESTS)(), front.ask(LONG_PROMPT)
    kept = site.pids("b")
    assert set(kept) == {"decode-0.0", "cache-decode@b", "frontend-0@b"}

    def assert_adopted(server, stream, prompt_tokens=0):
        assert stream.result(DEADLINE_S) == answers[0]
        server.wait_started()
        server.wait_state("ready")
        assert site.pids("b") == kept
        assert {each["name"] for each in server.status()["workers"]} == {"prefill-0.0", "decode-0.0"}
        assert server.total("computed_prompt_tokens") <= prompt_tokens + 16  # a block of the stream, at most
        again = server.ask(LONG_PROMPT)
        assert again == long_answer and again.cached_tokens == 192  # Only the decode host can still have them.
        server.wait_idle()

    with front.gate(130) as gate:
        stream, earlier = site.hold_stream(gate), agent.log
        kill_launcher(first.process)
        await_loss(agent, earlier)
    newcomers = front.ask_all(REQUESTS[1:])
    assert HTTP.get(f"{front.url}/health").status_code == 200 and not stream.done()
    second = site.serve(a)
    assert newcomers() == answers[1:]
    assert_adopted(second, stream, sum(len(tokens) * fields.get("n", 1) for tokens, fields in REQUESTS[1:]))

    with ExitStack() as cut:
        with front.gate(130) as gate:
            stream = site.hold_stream(gate)
            cut.enter_context(a.cut_off())
        third = site.serve(c)
        assert_adopted(third, stream)

    # The old one is back at the address, and the new one has left. Not even the old one's stop reaches the host.
    with front.gate(130) as gate:
        stream = site.hold_stream(gate)
        site.give_address(a)
        third.process.terminate()
        assert third.wait_exit() == 0 and "the other hosts wait for a new first host" in third.log
    wait_for(lambda: "was replaced by another" in agent.log, "the host to turn the old first host down")
    assert len(second.status()["hosts"]) == 1
    second.process.send_signal(signal.SIGINT)
    assert second.wait_exit() == 0
    assert_adopted(last := site.serve(a), stream)

    last.process.send_signal(signal.SIGINT)
    assert (last.wait_exit(), agent.wait_exit()) == (0, 0)
    assert not any(map(is_alive, kept.values()))


def test_a_late_host_serves_clients_under_the_clusters_keys_and_drains_as_it_leaves(site):
    model = {"model": DATA / "models/tiny-paddleocr_vl", "runner": "tests.cluster.picture_runner:PictureRunner"}
    site = site(2, **model, max_model_len=320)
    front, (a, b) = site.front, site.machines
    first, agent = site.serve(a), site.join(b, "b")
    first.wait_started()
    await_clients(agent)
    wait_for(lambda: "mixed-1.0" in site.pids("b"), "the late host's replica")
    front.wait_state("ready")
    picture = question(saved(noise(224, 224, 1)), "What is it?")
    answer, seen, kept = first.ask_all(REQUESTS[:1])()[0], chat(first, picture), site.pids("b")
    assert chat(front, picture, cache_salt="cold") == seen

    # Metrics and logs, from either host
    with front.stream(prompt(5)) as response:
        request, _ = response.headers["x-request-id"], response.read()
    for server in (first, front):
        wait_for(lambda server=server: server.status()["requests"]["finished"] == 4, "both hosts' requests to count")
        metrics = HTTP.get(f"{server.url}/metrics").text
        assert sum(map(float, re.findall(r"^paddock:requests_total\S* (\S+)$", metrics, re.M))) == 4
        logs = HTTP.get(f"{server.url}/v1/cluster/logs", params={"request": request}, headers=bearer(ADMIN_KEY))
        assert "frontend-0@b" in {line["process"] for line in logs.json()["lines"]}

    # A new first host, with new keys, adopts a host that it did not wait for.
    with front.gate(130) as gate:
        stream = site.hold_stream(gate)
        kill_launcher(first.process)
    waiting = in_background(chat, front, picture, cache_salt="meanwhile")
    second = site.serve(a, api_key=API_KEY)
    assert (stream.result(DEADLINE_S), waiting.result(DEADLINE_S)) == (answer, seen)
    assert HTTP.get(f"{front.url}/v1/models").status_code == 401
    assert HTTP.post(f"{front.url}/v1/cluster/stop", headers=bearer(API_KEY)).status_code == 403
    on_b = {"command": b.paddock, "env": {"PADDOCK_ADMIN_KEY": ""}}
    assert "PADDOCK_ADMIN_KEY" in paddock("stop", **on_b).stderr
    assert paddock("logs", **on_b | {"env": {"PADDOCK_ADMIN_KEY": ADMIN_KEY}}).returncode == 0
    with sending(API_KEY):
        front.wait_state("ready")
        assert site.pids("b") == kept and len(front.status()["workers"]) == 2

        with front.gate(130) as gate:
            stream = site.hold_stream(gate)
            agent.process.terminate()
            wait_for(lambda: HTTP.get(f"{front.url}/health").status_code == 503, "its front end to drain")
        assert stream.result(DEADLINE_S) == answer and agent.wait_exit() == 0
        second.wait_started()
        assert chat(second, picture) == seen


@pytest.mark.heavy
def test_a_host_ends_its_processes_for_other_flags_or_when_no_first_host_comes(site):
    site = site(2, device_ids="none")
    front, (a, b) = site.front, site.machines
    first, agent = site.serve(a, env={"PADDOCK_ADMIN_KEY": ""}), site.join(b, "b")
    await_clients(agent)
    assert "on the first host" in paddock("stop", command=b.paddock).stderr  # With no keys at all, too.

    def lose(server, replace, error):
        earlier = site.pids("b")
        with front.gate(130) as gate:
            stream = site.hold_stream(gate)
            server.process.kill()
            server.wait_exit()
        waiting = in_background(front.ask, prompt(5))
        successor = replace()
        for request in (stream, waiting):
            with pytest.raises(RequestFailed, match=error):
                request.result(DEADLINE_S)
        wait_for(lambda: not any(map(is_alive, earlier.values())), "the host's processes to end")
        return successor

    second = lose(first, lambda: site.serve(a, startup_timeout=8), "with another model or other flags")
    wait_for(lambda: agent.log.count("serving clients at") == 2, "the host to serve the new cluster")
    lose(second, lambda: None, "away for --startup-timeout")
    assert refuses_connections(front.url) and agent.process.poll() is None


@pytest.mark.heavy
def test_hosts_without_front_ends_are_adopted_too_and_sigterm_then_stops_them(site):
    site = site(3, device_ids="none", data_parallel_size=2, nnodes=3)
    front, (a, b, c) = site.front, site.machines
    first, serving, other = site.serve(a), site.join(b, "b"), site.join(c, "c", serves=False)
    await_clients(serving)
    HTTP.post(f"{front.url}/v1/cluster/scale", json={"data_parallel_size": 3}, headers=bearer(ADMIN_KEY))
    front.wait_state("ready")
    answers, kept = front.ask_all(REQUESTS)(), site.pids("c")
    assert len(front.status()["workers"]) == 3
    lost = sum(each["node"] == "b" for each in front.status()["workers"])

    # A host that dies meanwhile is not waited for long, and its replicas are missing.
    kill_launcher(first.process)
    kill_launcher(serving.process)
    second = site.serve(a)
    second.wait_started()
    front.url = second.url
    assert front.ask_all(REQUESTS)() == answers
    assert site.pids("c") == kept and front.status()["missing_replicas"] == lost  # of the three
    second.process.terminate()
    assert (second.wait_exit(), other.wait_exit()) == (0, 0)


@pytest.mark.heavy
def test_stop_through_a_joined_host_drains_every_host_even_while_the_first_is_leaving(site):
    site = site(2, device_ids="none")
    front, (a, b) = site.front, site.machines
    first, agent = site.serve(a), site.join(b, "b")
    await_clients(agent)
    first.wait_started()
    answers = front.ask_all(REQUESTS)()
    with front.gate(130) as gate:
        own = first.ask_all(REQUESTS[:1])
        gate()
        stream = front.ask_all(REQUESTS[1:2])
        wait_for(lambda: sum(front.status()["requests"][each] for each in ("running", "waiting")) == 2, "both")
        first.process.terminate()
        wait_for(lambda: "leaving" in first.log, "the first host to begin leaving")
        assert HTTP.get(f"{front.url}/health").status_code == 200
        HTTP.post(f"{front.url}/v1/cluster/stop", headers=bearer(ADMIN_KEY)).raise_for_status()
        assert HTTP.get(f"{front.url}/health").status_code == 503
    assert own() + stream() == answers[:2]
    assert (first.wait_exit(), agent.wait_exit()) == (0, 0)


@pytest.mark.heavy
def test_the_kubernetes_examples_first_pod_is_replaced_with_no_failed_request_on_the_others(site):
    manifests = list(yaml.safe_load_all((ROOT / "examples/deploy/kubernetes.yaml").read_text()))
    pods = [each["spec"]["template"] for each in manifests if each["kind"] == "Deployment"]
    service = next(each["spec"] for each in manifests if each["metadata"]["name"] == "paddock")
    assert all(service["selector"].items() <= pod["metadata"]["labels"].items() for pod in pods)
    serve, join = (dict(word[2:].split("=") for word in pod["spec"]["containers"][0]["args"][2:]) for pod in pods)
    serve = {name.replace("-", "_"): value for name, value in serve.items() if name not in ("revision", "host")}

    site = site(4, **serve, spares=None, host_timeout=None)
    first, done, fronts = site.serve(site.machines[0]), threading.Event(), [Server(), Server()]
    for front, machine in zip(fronts, site.machines[2:], strict=True):
        front.url, front.agent = f"http://{machine.ip}:{join['port']}", site.join(machine, machine.ip, **join)
    for front in fronts:
        await_clients(front.agent)
    wait_for(lambda: len(site.front.status()["workers"]) == 2, "a replica on each agent")
    site.front.wait_state("ready")
    answers, agents = site.front.ask_all(REQUESTS)(), [machine.ip for machine in site.machines[2:]]
    kept = site.pids(*agents)

    def keep_asking(front):
        while not done.is_set():
            assert front.ask_all(REQUESTS)() == answers
            assert HTTP.get(f"{front.url}/health").status_code == 200

    clients = [in_background(keep_asking, front) for front in fronts]
    try:
        for turn, number in enumerate((signal.SIGTERM, signal.SIGKILL) * 3, 1):
            first.process.send_signal(number)
            first.wait_exit()
            (first := site.serve(site.machines[turn % 2])).wait_started()
            wait_for(lambda first=first: first.status()["requests"]["finished"] > 20, "requests to go on")
    finally:
        done.set()
    assert [client.result(DEADLINE_S) for client in clients] == [None, None]
    assert site.pids(*agents) == kept
