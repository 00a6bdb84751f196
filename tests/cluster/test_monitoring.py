"""The snapshot, the logs, the metrics and the commands that show them, on one cluster with two front ends."""

import json
import os
import pty
import re
import select
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ipc.version import VERSION
from launcher.protocol.jobs import MAX_OPEN_JOBS
from tests.cluster.harness import (
    DEADLINE_S,
    HASH_RUNNER,
    HTTP,
    PADDOCK,
    ROOT,
    TINY,
    Server,
    children,
    in_background,
    paddock,
    prompt,
    varied_requests,
    wait_for,
)
from tests.cluster.runners import CRASH_TOKEN

EXAMPLES = ROOT / "examples/monitoring"
FRONT_ENDS = ["frontend-0", "frontend-1"]
PRIVATE = "a prompt that is nobody's business"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    settings = {"prefill": 1, "decode": 1, "num_gpu_blocks_override": 128, "num_cpu_blocks": 32, "max_restarts": 50}
    settings |= {"kvcache_storage_backend": "file", "kvcache_storage_url": folder / "store", "api_server_count": 2}
    with Server(runner=HASH_RUNNER, log_dir=folder, hang_timeout=4, device_ids="0,1,2", **settings) as server:
        server.log_file = folder / "paddock.log"
        yield server


def get(server, route, **query):
    return HTTP.get(server.url + route, params=query).raise_for_status().json()


def scrape(server):
    return samples_in(HTTP.get(f"{server.url}/metrics").raise_for_status().text)


def samples_in(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.items()): each.value for family in families for each in family.samples}


def total(samples, name):
    return sum(value for key, value in samples.items() if key[0] == f"paddock:{name}")


def increases(before, after, *counters):
    return [total(after, f"{name}_total") - total(before, f"{name}_total") for name in counters]


def assert_never_back(before, after):
    counters = [key for key in before if key[0].endswith(("_total", "_bucket", "_count", "_sum"))]
    assert counters and [key for key in counters if after.get(key, -1) < before[key]] == []


def events_since(server, snapshot):
    return [event for event in server.status()["events"] if event["id"] > snapshot["events"][-1]["id"]]


@pytest.fixture(scope="module")
def crash(server):
    """Requests of every kind, with a kill of the decode worker in their midst."""
    [whole] = server.ask(prompt(100), max_tokens=60).choices.values()
    stopped = (prompt(100), {"max_tokens": 60, "stop": [re.findall(r"[!-~]{3}", whole["text"])[-2]]})
    before, snapshot = scrape(server), server.status()
    with server.gate(130) as held:
        finish = server.ask_all([*varied_requests(4), stopped])
        pid = held()
        during = scrape(server)
        os.kill(pid, signal.SIGKILL)
        server.wait_restarts("decode-0.0", 1)
    answers = finish()
    assert answers[-1].choices[0]["finish_reason"] == "stop"
    server.wait_idle()
    events = events_since(server, snapshot)
    return SimpleNamespace(before=before, during=during, after=scrape(server), answers=answers, events=events)


def test_token_counters_equal_the_clients_sums_across_a_kill(crash):
    def growth(name):
        return total(crash.after, name) - total(crash.before, name)

    generated = sum(answer.usage["completion_tokens"] for answer in crash.answers)
    choices = sum(len(answer.choices) for answer in crash.answers)
    assert growth("generation_tokens_total") == generated
    assert growth("prompt_tokens_total") == sum(answer.usage["prompt_tokens"] for answer in crash.answers)
    assert growth("cached_prompt_tokens_total") == sum(answer.cached_tokens for answer in crash.answers) > 0
    assert growth("time_to_first_token_seconds_count") == choices
    assert growth("time_per_output_token_seconds_count") == generated - choices
    assert growth("e2e_request_latency_seconds_count") == growth("requests_total") == len(crash.answers)
    assert growth("restarts_total") == 1 and growth("resumed_requests_total") >= 1 and growth("hand_offs_total") >= 4
    assert total(crash.during, "num_requests_running") >= 1 and total(crash.during, "gpu_cache_usage_perc") > 0
    assert total(crash.after, "num_requests_running") == total(crash.after, "gpu_cache_usage_perc") == 0
    assert_never_back(crash.before, crash.during)
    assert_never_back(crash.during, crash.after)


def test_the_snapshot_tells_what_died_and_why(server, crash):
    kinds = [event["kind"] for event in crash.events]
    assert kinds[0] == "died" and {"resumed", "ready"} <= set(kinds)
    assert crash.events[0]["subject"].startswith("decode-0") and "SIGKILL" in crash.events[0]["text"]
    assert all(event["text"] in server.log for event in crash.events)
    assert server.child("decode-0.0")["last_exit"]["cause"] == "was killed by SIGKILL"
    assert server.child("prefill-0.0")["last_exit"] is None
    assert server.child("decode-0.0")["uptime_s"] < server.child("prefill-0.0")["uptime_s"]

    def is_measured():
        status = server.status()
        processes = [status["launcher"], *children(status)]
        return all(each["memory_bytes"] and each["cpu_percent"] is not None for each in processes)

    wait_for(is_measured, "every process's vitals")
    shown = server.run("status")
    assert shown.returncode == 0 and "decode-0.0 was killed by SIGKILL" in shown.stdout
    assert max(map(len, shown.stdout.splitlines())) <= 80
    assert json.loads(server.run("status", "--json").stdout).keys() == server.status().keys()


def test_rates_latency_and_tiers_are_in_the_snapshot_and_the_history(server, crash):
    def busy():
        server.ask(prompt(200))
        status = server.status()
        decode = next(replica for replica in status["replicas"] if replica["role"] == "decode")
        return decode["tokens_per_s"] and decode["step_s"] and status

    status = wait_for(busy, "a rate")
    assert 0 < status["latency"]["between_tokens_s"]["p50"] <= status["latency"]["between_tokens_s"]["p99"]
    tiers = {tier["tier"]: tier for tier in status["tiers"]}
    assert list(tiers) == ["device", "host", "peer", "store"]
    assert 0 < tiers["device"]["hit_rate"] < 1 and 0 < tiers["device"]["fill"] < 1 and tiers["peer"]["read_bytes"]
    points = get(server, "/v1/cluster/history")["points"]
    assert any(point["tokens_per_s"] and point["longest_gap_s"] and point["fill"]["device"] for point in points)
    assert get(server, "/v1/cluster/history", after=points[-2]["time"])["points"][0] == points[-1]


def promtool(*words, text=None):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, which comes with Prometheus")
    return subprocess.run(["promtool", *words], input=text, capture_output=True, text=True, timeout=DEADLINE_S)


def test_promtool_accepts_the_metrics_and_the_alerts(server):
    metrics = HTTP.get(f"{server.url}/metrics").text
    # Its linter keeps colons for recording rules, and says so of every name. It must have no other objection.
    checked = promtool("check", "metrics", text=metrics.replace("paddock:", "paddock_"))
    assert (checked.returncode, checked.stderr) == (0, "")
    remarks = promtool("check", "metrics", text=metrics).stderr.splitlines()
    assert all(remark.endswith("should not contain ':'") for remark in remarks)
    assert promtool("check", "rules", "--lint-fatal", EXAMPLES / "alerts.yml").returncode == 0


def test_the_alerts_fire_when_they_should(tmp_path):
    def case(alert, fires, series):
        given = [{"series": f'paddock:{name}instance="a"}}', "values": values} for name, values in series.items()]
        query = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
        check = {"expr": query, "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": 1}] * fires}
        return {"name": str(series), "interval": "1m", "input_series": given, "promql_expr_test": [check]}

    def hosts(fires, count, lost="0x4 1x9", missing="0x14"):
        series = {"hosts{": count, 'events_total{kind="lost",': lost, "missing_replicas{": missing}
        return case("PaddockExtraHostLost", fires, series)

    def replies(fires, route, status, each_minute=50):
        name = 'http_responses_total{{route="{}", status="{}",'
        series = {name.format("/v1/completions", 200): "0+1000x14", name.format(route, status): f"0+{each_minute}x14"}
        return case("PaddockLowAvailability", fires, series)

    cases = [
        case("PaddockFrontEndRestarted", True, {"frontend_restarts_total{": "0x4 1x9"}),
        case("PaddockFrontEndRestarted", False, {"frontend_restarts_total{": "1x14"}),
        case("PaddockControllerKeepsRestarting", True, {"controller_restarts_total{": "0x3 1 2 3x8"}),
        case("PaddockControllerKeepsRestarting", False, {"controller_restarts_total{": "0x4 1x9"}),
        hosts(True, "1 2x3 1x9"),
        hosts(False, "1 2x3 1 2x8"),  # It came back.
        hosts(False, "1 2x3 1x9", lost="0x14"),  # It was asked to leave.
        hosts(False, "2x4 1x9", missing="0x4 1x9"),  # That is PaddockHostLost.
        replies(True, "/v1/chat/completions", 429),
        replies(True, "other", 503),
        replies(False, "/v1/completions", 500, each_minute=5),
        replies(False, "/v1/completions", 400),
        replies(False, "/health", 503),
    ]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(EXAMPLES / "alerts.yml")], "tests": cases}))
    result = promtool("test", "rules", tmp_path / "cases.yml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_examples_and_the_manual_name_only_metrics_that_exist(server, tmp_path):
    metrics = HTTP.get(f"{server.url}/metrics").text
    families = set(re.findall(r"^# TYPE (\S+)", metrics, re.MULTILINE))
    existing = families | {key[0] for key in scrape(server)}
    for name in ("grafana.json", "alerts.yml"):
        named = set(re.findall(r"paddock:\w+", (EXAMPLES / name).read_text()))
        assert named and named <= existing
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    assert [name for name in families if f"`{name.removeprefix('paddock:')}`" not in manual] == []

    panels = json.loads((EXAMPLES / "grafana.json").read_text())["panels"]
    queries = [re.sub(r"\[\$\w+\]", "[1m]", target["expr"]) for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "grafana", "rules": rules}]}))
    assert promtool("check", "rules", tmp_path / "rules.yml").returncode == 0


def test_a_request_id_finds_its_path_and_no_log_holds_its_prompt(server):
    body = {"prompt": PRIVATE * 3, "max_tokens": 4, "ignore_eos": True}
    HTTP.post(f"{server.url}/v1/completions", json=body, headers={"X-Request-Id": "mine"}).raise_for_status()
    server.ask(prompt(5))
    lines = [json.loads(line) for line in server.run("logs", "--request", "mine", "--json").stdout.splitlines()]
    assert {line["request"] for line in lines} == {"mine"}
    front_end, *workers = dict.fromkeys(line["process"] for line in lines)
    assert front_end in FRONT_ENDS and workers == ["prefill-0.0", "decode-0.0"]
    everything = server.run("logs").stdout + server.log_file.read_text()
    assert everything.count("[prefill-0.0] request mine: ") >= 2 and "request mine" not in server.log
    assert PRIVATE not in everything + server.log
    for words, status in ((["--request", "other"], 1), (["decode-7"], 2)):
        refused = server.run("logs", *words)
        assert (refused.returncode, refused.stderr.count("\n"), words[-1] in refused.stderr) == (status, 1, True)


def test_a_request_is_found_by_its_id_as_the_client_wrote_it(server):
    given = "my id#1 é" + "x" * 200
    reply = HTTP.post(f"{server.url}/v1/completions", json={"prompt": "a"}, headers={"X-Request-Id": given.encode()})
    lines = server.run("logs", "--request", given, "--json").stdout.splitlines()
    assert {json.loads(line)["request"] for line in lines} == {reply.headers["x-request-id"]}


def test_a_replys_id_finds_its_request(server):
    reply = HTTP.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 2})
    lines = [
        json.loads(each) for each in server.run("logs", "--request", reply.json()["id"], "--json").stdout.splitlines()
    ]
    assert lines == get(server, "/v1/cluster/logs", request=reply.headers["x-request-id"])["lines"]
    assert lines[0]["text"].startswith("received") and lines[-1]["text"].startswith("200 for POST /v1/completions")


def test_the_version_and_the_weights_are_named_everywhere(server):
    weights, status = str(TINY.resolve()), server.status()
    assert (status["version"], status["weights"], status["dropped_log_lines"]) == (VERSION, weights, 0)
    for log in (server.log, server.run("logs", "launcher", "--no-requests").stdout):
        assert f"Paddock {VERSION}" in log and f"the weights are in {weights}" in log
    assert f"{VERSION},withtheweights{weights}" in "".join(server.run("status").stdout.split())
    assert scrape(server)["paddock:build_info", ("version", VERSION), ("weights", weights)] == 1
    whole = HTTP.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 2}).json()
    with server.stream(prompt(5)) as response:
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    [fingerprint] = {each["system_fingerprint"] for each in [whole, *chunks]}
    assert fingerprint.startswith(f"paddock-{VERSION}-")


def test_a_refusal_is_counted_and_logged_and_a_poll_only_counted(server):
    before, cursor = scrape(server), get(server, "/v1/cluster/logs")["cursor"]
    HTTP.post(f"{server.url}/v1/completions", json={"prompt": "a", "n": 0}, headers={"X-Request-Id": "refused"})
    HTTP.get(f"{server.url}/health")
    after = scrape(server)
    for route, status in [("/v1/completions", "400"), ("/health", "200"), ("/metrics", "200")]:
        key = "paddock:http_responses_total", ("route", route), ("status", status)
        assert after[key] - before.get(key, 0) == 1
    lines = get(server, "/v1/cluster/logs", after=cursor)["lines"]
    assert [line["request"] for line in lines if line["request"]] == ["refused"]
    wait_for(lambda: "request refused: 400 for POST /v1/completions" in server.log)


def read_until(fd, wanted):
    shown = b""
    while wanted.encode() not in shown:
        data = select.select([fd], [], [], DEADLINE_S)[0] and os.read(fd, 1 << 16)
        assert data, shown[-2000:]
        shown += data
    return shown.decode(errors="replace")


def test_a_followed_log_gets_what_a_crash_in_native_code_printed(server):
    command = [*PADDOCK, "logs", "-f", "-n", "1", "--url", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as follower:
        try:
            read_until(follower.stdout.fileno(), "\n")
            failed = server.status()["requests"]["failed"]
            assert in_background(server.ask, [CRASH_TOKEN]).exception(DEADLINE_S)
            assert "[decode-0.0] Fatal Python error: Segmentation fault" in read_until(
                follower.stdout.fileno(), "SIGSEGV"
            )
        finally:
            follower.send_signal(signal.SIGINT)
        assert follower.stderr.read() == b""
    server.wait_idle()
    assert server.status()["requests"]["failed"] == failed + 1
    own = server.run("logs", "decode-0.0").stdout
    assert "Segmentation fault" in own and "SIGSEGV" in own and "[prefill-0.0]" not in own


@contextmanager
def running_top(server):
    """Yields its terminal. It must leave when it is told to."""
    terminal, child_end = pty.openpty()
    environment = os.environ | {"LINES": "50", "COLUMNS": "100"}
    with subprocess.Popen(
        [*PADDOCK, "top", "--url", server.url], stdin=child_end, stdout=child_end, env=environment
    ) as top:
        try:
            yield terminal
            os.write(terminal, b"q")
            read_until(terminal, "\x1b[?1049l")
            assert top.wait(DEADLINE_S) == 0
        finally:
            top.kill()
            os.close(terminal)
            os.close(child_end)


def test_top_shows_a_hang_as_it_happens(server):
    with running_top(server) as terminal:
        assert "hung" not in read_until(terminal, "q quits")
        server.kill("prefill-0.0", signal.SIGSTOP)
        wait_for(lambda: (server.child("prefill-0.0")["silent_s"] or 0) > 0.5, "the silence to show")
        read_until(terminal, "prefill-0.0 hung")
    assert "hung" in [event["kind"] for event in server.status()["events"]]
    server.wait_idle()


def test_a_prompt_counts_once_in_the_tiers_however_often_it_moves(server):
    def counted():
        tiers = server.status()["tiers"]
        return tiers[0]["asked_tokens"], sum(tier["hit_tokens"] for tier in tiers)

    (asked, found), tokens = counted(), prompt(1066, seed=5)
    spare = wait_for(lambda: [each for each in server.status()["spares"] if each["state"] == "ready"])[0]
    with server.gate(1070) as held:
        answer = in_background(server.ask, tokens)
        held()
        killed_at = time.monotonic()
        server.kill("decode-0.0")
        answer.result()
    server.wait_idle()
    worker = server.child("decode-0.0")
    assert worker["pid"] == spare["pid"] and worker["uptime_s"] <= time.monotonic() - killed_at + 0.05
    assert counted() == (asked + 1066, found)
    assert server.ask(tokens).cached_tokens == 1024
    assert counted() == (asked + 2 * 1066, found + 1024)


def test_counters_outlast_a_cache_manager_and_a_replica(server):
    HTTP.post(f"{server.url}/v1/cluster/scale", json={"decode": 2}).raise_for_status()
    server.ask_all(varied_requests(4, 300, 8))()
    server.wait_idle()
    server.kill("decode-1.0")
    server.wait_restarts("decode-1.0", 1)
    before, snapshot = scrape(server), server.status()
    assert total(before, "cache_asked_tokens_total") > 0
    HTTP.post(f"{server.url}/v1/cluster/scale", json={"decode": 1}).raise_for_status()
    status = server.status()
    of_those_here = sum(each["restarts"] for each in status["replicas"] + status["cache_managers"])
    assert status["restarts"] >= max(snapshot["restarts"], of_those_here + 1)
    server.kill("cache-decode")
    server.wait_restarts("cache-decode", 1)
    server.ask(prompt(300, seed=99))
    server.wait_idle()
    after = scrape(server)
    assert_never_back(before, after)
    asked = ("paddock:cache_asked_tokens_total", ("role", "decode"), ("tier", "device"))
    assert 200 < after[asked] - before[asked] <= 300
    assert total(after, "cache_manager_restarts_total") == 1
    assert "scaled" in [event["kind"] for event in events_since(server, snapshot)]


@contextmanager
def client_of_each(server, front_ends):
    """Yields a client for each front end, which keeps its connection. The others are stopped while it connects."""
    pids = [each["pid"] for each in front_ends]
    with ExitStack() as stack:
        clients = [stack.enter_context(httpx.Client(base_url=server.url, timeout=DEADLINE_S)) for _ in pids]
        for client, pid in zip(clients, pids, strict=True):
            with ExitStack() as stopped:
                for other in map(psutil.Process, set(pids) - {pid}):
                    other.suspend()
                    stopped.callback(other.resume)
                    wait_for(lambda other=other: other.status() == psutil.STATUS_STOPPED)
                client.get("/ping").raise_for_status()
        yield clients


def test_each_front_end_gives_the_metrics_and_the_logs_of_all(server):
    before, status = scrape(server), server.status()
    assert [(each["name"], each["state"]) for each in status["front_ends"]] == [(name, "ready") for name in FRONT_ENDS]
    body = {"prompt": prompt(10), "max_tokens": 5, "ignore_eos": True}
    with client_of_each(server, status["front_ends"]) as clients:
        for client, name in zip(clients, FRONT_ENDS, strict=True):
            client.post("/v1/completions", json=body, headers={"X-Request-Id": f"to-{name}"}).raise_for_status()
        for client, other in zip(clients, reversed(FRONT_ENDS), strict=True):
            after = samples_in(client.get("/metrics").text)
            assert increases(before, after, "requests", "generation_tokens") == [2, 10]
            lines = client.get("/v1/cluster/logs", params={"name": other, "request": f"to-{other}"}).json()["lines"]
            assert lines[-1]["process"] == other and lines[-1]["text"].startswith("200 for POST")


def test_the_limit_on_open_choices_is_for_all_front_ends_together(server):
    body = {"prompt": prompt(2), "n": 128, "max_tokens": 9, "stream": True}
    quarter = body | {"prompt": [prompt(2)] * (MAX_OPEN_JOBS // 4 // body["n"])}
    front_ends = server.status()["front_ends"]
    with client_of_each(server, front_ends * 3) as clients, server.gate(1), ExitStack() as streams:
        statuses = [
            streams.enter_context(client.stream("POST", "/v1/completions", json=each)).status_code
            for client, each in zip(clients, [quarter] * 4 + [body] * 2, strict=True)
        ]
        assert statuses == [200] * 4 + [429] * 2
    server.wait_idle()


def test_counters_outlast_a_controller_that_hangs(server):
    before = scrape(server)
    server.kill("controller", signal.SIGSTOP)
    during = scrape(server)
    server.wait_restarts("controller", 1)
    after = scrape(server)
    assert_never_back(before, during)
    assert_never_back(during, after)
    assert total(after, "controller_restarts_total") == 1
    assert "controller hung" in server.run("logs", "controller").stdout


@pytest.mark.parametrize(("name", "counter"), [("controller", "controller"), ("frontend-1", "frontend")])
def test_counters_go_on_from_where_they_were_after_a_kill(server, name, counter):
    server.ask_all(varied_requests(4, 20, 4))()
    server.wait_idle()
    before, restarts = scrape(server), server.child(name)["restarts"]
    server.kill(name)
    wait_for(lambda: f"{name} was killed by SIGKILL" in server.log)
    assert_never_back(before, scrape(server))
    server.wait_restarts(name, restarts + 1)
    server.ask(prompt(20, seed=len(name)), max_tokens=7)
    server.wait_idle()
    after = scrape(server)
    assert_never_back(before, after)
    wanted = {f"{counter}_restarts": 1, "restarts": 0, "requests": 1, "generation_tokens": 7, "hand_offs": 1}
    assert increases(before, after, *wanted) == list(wanted.values())
    assert f"{name} was killed by SIGKILL" in server.run("status").stdout.partition("REPLICA")[0]


def test_with_no_keys_a_foreign_page_cannot_read_the_logs(server):
    def status_of(route, **headers):
        return HTTP.get(server.url + route, headers=headers).status_code

    logs = "/v1/cluster/logs"
    assert status_of(logs) == status_of(logs, Origin=server.url) == 200
    assert status_of(logs, Origin="https://page.example") == status_of(logs, Host="rebound.example") == 403
    assert {status_of(f"{logs}?{query}") for query in ("after=x", "limit=-1", "limit=10001", "name=%1b")} == {400}
    assert {status_of(f"/static/{name}") for name in ("absent.js", "..%2Fviews.py", "%00")} == {404}


@pytest.fixture(scope="module")
def locked():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        refused = paddock("serve", "any", "--port=0", f"--metrics-port={port}")
        assert refused.returncode == 2 and "--metrics-port" in refused.stderr
    settings = {"api_key": "chat", "metrics_port": port, "log_format": "json", "log_prompts": True, "spares": False}
    settings |= {"api_server_count": 2, "hang_timeout": DEADLINE_S}
    with Server(runner=HASH_RUNNER, env={"PADDOCK_ADMIN_KEY": "admin"}, wait=False, **settings) as server:
        server.url = wait_for(lambda: re.search(r'ready: (http[^"]+)', server.log), "the cluster to start")[1]
        server.metrics_port = port
        yield server


def test_status_top_and_logs_answer_while_the_controller_hangs(locked):
    controller = psutil.Process(json.loads(locked.run("status", "--json").stdout)["controller"]["pid"])
    with running_top(locked) as terminal:
        assert re.search(r"(?s)controller .*frontend-0 .*frontend-1 ", read_until(terminal, "q quits"))
        controller.suspend()
        try:
            read_until(terminal, "the controller is silent")
            shown = locked.run("status")
            assert shown.returncode == 1 and re.search(
                r"(?s)degraded\nstale .*controller +silent.*mixed-0.0", shown.stdout
            )
            assert "mixed-0 is ready" in locked.run("logs").stdout
        finally:
            controller.resume()
    wait_for(lambda: locked.run("status").returncode == 0, "the cluster to be ready")


def test_keys_the_metrics_port_and_a_json_log_with_prompts(locked):
    server, port = locked, locked.metrics_port

    def statuses(route, client=HTTP):
        keys = [{}, {"Authorization": "Bearer chat"}, {"Authorization": "Bearer admin"}]
        return [client.get(server.url + route, headers=headers).status_code for headers in keys]

    assert statuses("/") == statuses("/static/index.html") == [200, 200, 200]
    assert statuses("/metrics") == statuses("/v1/cluster/history") == [401, 200, 200]
    assert statuses("/v1/cluster/logs") == [401, 403, 200]

    def ready_front_ends():
        listed = HTTP.get(f"{server.url}/v1/cluster", headers={"Authorization": "Bearer chat"}).json()["front_ends"]
        return all(each["state"] == "ready" for each in listed) and listed

    with client_of_each(server, wait_for(ready_front_ends)) as clients:
        assert [statuses("/v1/cluster/logs", client) for client in clients] == [[401, 403, 200]] * 2
        assert [statuses("/v1/models", client) for client in clients] == [[401, 200, 200]] * 2
    assert "default-src 'none'" in HTTP.get(server.url).headers["content-security-policy"]
    assert "paddock:cluster_state" in HTTP.get(f"http://127.0.0.1:{port}/metrics").text
    assert {HTTP.get(f"http://127.0.0.1:{port}{route}").status_code for route in ("/", "/v1/cluster")} == {404}

    body = {"prompt": PRIVATE, "max_tokens": 1, "n": 2}
    reply = HTTP.post(f"{server.url}/v1/completions", json=body, headers={"Authorization": "Bearer chat"})
    records = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    assert [each["request"] for each in records if PRIVATE in each["text"]] == [reply.headers["x-request-id"]]
    assert PRIVATE in server.run("logs").stdout, "its owner needs no key"


@pytest.mark.parametrize("words", [["top"], ["logs", "-f"]])
def test_with_no_cluster_a_view_says_so_in_one_line(words):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = paddock(*words, "--url", f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert (result.returncode, result.stderr.count("\n"), "No Paddock cluster" in result.stderr) == (1, 1, True)
