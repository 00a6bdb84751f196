"""Each script in benchmarks/ still runs to its end, and prints its figures. No test here judges a figure.

Each cluster takes seconds of CPU time to start, so CI runs each script once, and the heavy tests run their other parts.
"""

import re
import subprocess
import sys

import pytest

from tests.cluster.harness import DEADLINE_S, ROOT

NUMBER = r"-?[\d,]*\d(\.\d+)?(e-\d+)?"
# The words after `python benchmarks/`, and lines that the script must print. A # stands for a number.
RUNS = {
    "autoscale_costs.py --quick": ["prompt_context_s: # (# to #)", "a change of roles: # s (# to #)"],
    "ceilings.py tests/data/models/tiny-llama": ['"bytes_per_s": #', '"shared": #'],
    "chaos.py --quick --split": ["'equal': #", "'scaled': 1", "after:  {'processes': #"],
    "chaos_everything.py --quick": ["updates: {'done': 2}", "requests: {'equal': #}"],
    "control_plane.py --quick": ["kill of the controller, s: # (# to #)", "a new request's token, s: # (# to #)"],
    "disaggregation.py --quick": ["99th percentile, ms # (# to #) # (# to #)", "`batch`, tokens/s # (# to #)"],
    "first_question.py --quick": ["Paddock # s (# to #)"],
    "growth.py --quick --only store": ["store files # -> #: # -> # us a request, #x"],
    "host_work.py --quick": ["# steps of 4 sequences: median # ms"],
    "hostile.py --quick": ["the cluster's memory: # MiB before", "tokens each, 0 changed"],
    "images.py --quick --only question": ["# ms (# to #) for a second question: #x"],
    "kernels.py --quick": ["decode 1, context 100 # (# to #) # #%", "prefill 4 x 128 # (# to #) # #%"],
    "launcher_scale.py --quick": ["8 workers, controller, tokens/s through a core: # (# to #)"],
    "monitoring.py --quick": ["idle: the whole cluster uses #% of a core", "by CPU time it takes #%"],
    "peers.py --model toy --workloads single --requests 1 --rounds 1": ["`single`, output tokens/s | # | #"],
    "perplexity.py --quick": ["Paddock, wint4 # +0.00% # MiB"],
    "restart_pause.py --quick": ["100 tokens: pause # ms (# to #)"],
    "soak.py --quick": ["6 requests; resident MB: launcher #"],
    "speculation.py --quick --tasks code": ["code ngram #x (# to #) of # tokens/s; kept # of #"],
    "steps.py --quick --only worker": ["single: outside the kernels #% (#% to #%)", "sampled batch: sampling #%"],
    "structured.py --quick": ["a schema on each # tokens/s (# to #): #x"],
    "tiers.py --quick --only host": ["host pool # ms (# to #) against # ms"],
    "transfer.py --quick": ["by zmq: # MB/s (# to #)", "the hand-off adds # ms (# to #)"],
}
# These repeat a script with its other parts.
HEAVY_RUNS = {
    "chaos.py --quick": ["requests: {'equal': #}"],
    "growth.py --quick": ["# us a token, #x", "# us a prompt token, #x", "store files # -> #"],
    "images.py --quick --only memory": ["6 against 4: #x"],
    "speculation.py --quick": ["prose draft_model #x (# to #)", "32 streams ngram #x (# to #)"],
    "steps.py --quick --only ranks": ["two ranks against one # (# to #)"],
    "tiers.py --quick": ["sibling # ms", "file # ms", "writing through: #% less"],
}
CARD_SCRIPTS = {"card_attention", "card_copies", "card_model", "card_sampling"}  # `python -m tests.gpu.run` runs them.
SCRIPTS = {path.stem for path in (ROOT / "benchmarks").glob("*.py") if '"__main__"' in path.read_text()}


def run_python(*words):
    """A script that takes too long gets SIGTERM, on which it stops its servers."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *words], cwd=ROOT, **options) as process:
        try:
            output, _ = process.communicate(timeout=2 * DEADLINE_S)
        finally:
            process.terminate()
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize(
    "command", [*RUNS, *(pytest.param(command, marks=pytest.mark.heavy) for command in HEAVY_RUNS)]
)
def test_a_script_prints_its_figures(command):
    output = run_python(*f"benchmarks/{command}".split())
    for line in (RUNS | HEAVY_RUNS)[command]:
        pattern = r"\s+".join(re.escape(word).replace(r"\#", NUMBER) for word in line.split())
        assert re.search(pattern, output), f"{line!r} is not in:\n{output}"


def test_the_autoscalers_simulation_prints_its_figures():
    assert re.search(r"of \d+ requests, \d+ with \d+ move", run_python("-m", "benchmarks.autoscale", "--quick"))


def test_the_cards_scripts_can_be_imported():
    imports = "; ".join(f"from benchmarks.{name} import main" for name in CARD_SCRIPTS)
    run_python("-c", f"import sys; sys.path.append('benchmarks'); {imports}")


def test_no_script_is_left_out():
    assert {command.partition(".py")[0] for command in RUNS} | CARD_SCRIPTS | {"autoscale"} == SCRIPTS
