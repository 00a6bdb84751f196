"""What drafts gain on real text. One cluster for each method stays up, and they take turns."""

import inspect
import json
import shlex
import statistics
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from common import TOY, make_parser, model_folder, serve, spread, start
from perplexity import language_reference

CODE = "Rename the variable `text` to `body` in this code. Give the whole code, and nothing else.\n\n```python\n{}```"
DOCUMENT = 'Copy this text word for word, but write "item" wherever it says "object".\n\n{}'
PROSE = "Explain in a few paragraphs how {} works."
SUBJECTS = [f"{kind} {thing}" for kind in ("a small", "an old", "a modern", "a large") for thing in
            ("harbour", "library", "bakery", "railway", "orchestra", "hospital", "farm", "newspaper")]  # fmt: skip
TASKS = {  # Each has its prompts, which run at once, and the methods that it compares with no speculation.
    "code": ([CODE.format(inspect.getsource(textwrap.indent).replace('"""', "'''"))], ["ngram"]),
    "document": ([DOCUMENT.format("\n\n".join(language_reference().split("\n\n")[1:3]))], ["ngram"]),
    "prose": ([PROSE.format(SUBJECTS[0])], ["ngram", "draft_model"]),
    "32 streams": ([PROSE.format(subject) for subject in SUBJECTS], ["ngram"]),
}


def chat(server, prompt, tokens):
    """The answer, and when each of its tokens came."""
    body = {"model": "peer", "messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    text, times = "", []
    with server.request("/v1/chat/completions", body | {"stream": True}) as response:
        for line in filter(lambda line: line.startswith(b"data: {"), response):
            if piece := json.loads(line[6:])["choices"][0]["delta"].get("content"):
                text += piece
                times.append(time.perf_counter())
    return text, times


def decode_rate(server, prompts, tokens):
    """The answers, and their tokens a second once all have begun."""
    with ThreadPoolExecutor(len(prompts)) as threads:
        texts, times = zip(*threads.map(lambda prompt: chat(server, prompt, tokens), prompts), strict=True)
    began, ended = max(each[0] for each in times), max(each[-1] for each in times)
    return texts, sum(moment > began for each in times for moment in each) / (ended - began)


def drafts(server):
    counts = server.status()["requests"]
    return counts["draft_tokens"], counts["kept_draft_tokens"]


def main():
    parser = make_parser(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tokens", type=int, default=96, help="in an answer; with 32 streams, an eighth of it")
    parser.add_argument("--rounds", type=int, default=3)
    args = start(parser, draft_model=TOY, tokens=32, rounds=1)

    def cluster(method):
        config = {"method": method} | (
            {"model": str(model_folder(args.draft_model))} if method == "draft_model" else {}
        )
        flags = "--no-spares --max-model-len 2048 --num-gpu-blocks-override 128 --speculative-config"
        return serve(args, f"{flags} {shlex.quote(json.dumps(config))}")

    with ExitStack() as stack:
        methods = dict.fromkeys(["none", *(method for task in args.tasks for method in TASKS[task][1])])
        servers = {method: stack.enter_context(cluster(method)) for method in methods}
        for task in args.tasks:
            prompts, compared = TASKS[task]
            tokens = args.tokens if len(prompts) == 1 else args.tokens // 8
            before, rates = {method: drafts(servers[method]) for method in compared}, []
            for _ in range(args.rounds):
                runs = {method: decode_rate(servers[method], prompts, tokens) for method in ["none", *compared]}
                if len({texts for texts, _ in runs.values()}) > 1:
                    raise RuntimeError(f"the answers differ: {runs}")
                rates.append({method: rate for method, (_, rate) in runs.items()})
            for method in compared:
                ratios = [each[method] / each["none"] for each in rates]
                drafted, kept = (now - then for now, then in zip(drafts(servers[method]), before[method], strict=True))
                print(
                    f"{task:<12}{method:<13}{spread(ratios, '.2f', 'x')} of "
                    f"{statistics.median(each['none'] for each in rates):.1f} tokens/s; kept {kept} of {drafted}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
