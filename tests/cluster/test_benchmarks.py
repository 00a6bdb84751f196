"""Each script in benchmarks/ still runs to its end, and prints its figures. No test here judges a figure.

Each cluster takes seconds of CPU time to start, so the runs that start many processes are among the heavy tests.
"""

import re
import subprocess
import sys

import pytest

from tests.cluster.harness import DEADLINE_S, ROOT

NUMBER = r"-?[\d,]*\d(\.\d+)?(e-\d+)?"
# The words after `python benchmarks/`, and lines that the script must print. A # stands for a number.
RUNS = {
    "ceilings.py tests/data/models/tiny-llama": ['"bytes_per_s": #', '"shared": #'],
    "chaos.py --quick --split": ["'equal': #", "'scaled': 1", "after:  {'processes': #"],
    "control_plane.py --quick": ["kill of the controller, s: # (# to #)", "a new request's token, s: # (# to #)"],
    "disaggregation.py --quick": ["99th percentile, ms # (# to #) # (# to #)", "`batch`, tokens/s # (# to #)"],
    "host_work.py --quick": ["# steps of 4 sequences: median # ms"],
    "hostile.py --quick": ["the cluster's memory: # MiB before", "tokens each, 0 changed"],
    "images.py --quick --only question": ["# ms (# to #) for a second question: #x"],
    "kernels.py --quick": ["decode 1, context 100 # (# to #) # #%", "prefill 4 x 128 # (# to #) # #%"],
    "launcher_scale.py --quick": ["8 workers, controller, tokens/s through a core: # (# to #)"],
    "perplexity.py --quick": ["Paddock, wint4 # +0.00% # MiB"],
    "restart_pause.py --quick": ["100 tokens: pause # ms (# to #)"],
    "soak.py --quick": ["6 requests; resident MB: launcher #"],
    "steps.py --quick --only worker": ["single: outside the kernels #% (#% to #%)", "sampled batch: sampling #%"],
    "structured.py --quick": ["a schema on each # tokens/s (# to #): #x"],
    "tiers.py --quick --only host": ["host pool # ms (# to #) against # ms"],
    "transfer.py --quick": ["by zmq: # MB/s (# to #)", "the hand-off adds # ms (# to #)"],
}
# These would cost CI nearly as much again as all of those above.
COSTLY_RUNS = {
    "autoscale_costs.py --quick": ["prompt_context_s: # (# to #)", "a change of roles: # s (# to #)"],
    "chaos_everything.py --quick": ["updates: {'done': 2}", "requests: {'equal': #}"],
    "growth.py --quick --only store": ["store files # -> #: # -> # us a request, #x"],
    "monitoring.py --quick": ["idle: the whole cluster uses #% of a core", "by CPU time it takes #%"],
    "speculation.py --quick --tasks code": ["code ngram #x (# to #) of # tokens/s; kept # of #"],
}
# These repeat a script with its other parts, or run one without the peer that it is for.
FURTHER_RUNS = {
    "peers.py --model toy --workloads single --requests 1 --rounds 1": ["`single`, output tokens/s | # | #"],
    "first_question.py --quick": ["Paddock # s (# to #)"],
    "chaos.py --quick": ["requests: {'equal': #}"],
    "growth.py --quick": ["# us a token, #x", "# us a prompt token, #x", "store files # -> #"],
    "images.py --quick --only memory": ["6 against 4: #x"],
    "speculation.py --quick": ["prose draft_model #x (# to #)", "32 streams ngram #x (# to #)"],
    "steps.py --quick --only ranks": ["two ranks against one # (# to #)"],
    "tiers.py --quick": ["sibling # ms", "file # ms", "writing through: #% less"],
}
HEAVY_RUNS = COSTLY_RUNS | FURTHER_RUNS
# `python -m tests.gpu.run` runs the cards' scripts, and autoscale.py takes minutes.
NEVER_RUN = {"autoscale", "card_attention", "card_copies", "card_model", "card_sampling"}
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


def test_every_script_can_be_imported():
    imports = "; ".join(f"from benchmarks.{name} import main" for name in SCRIPTS)
    run_python("-c", f"import sys; sys.path.append('benchmarks'); {imports}")


def test_no_script_is_left_out():
    assert {command.partition(".py")[0] for command in RUNS | HEAVY_RUNS} | NEVER_RUN == SCRIPTS
