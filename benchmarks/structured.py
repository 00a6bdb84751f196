"""What a schema on every request costs the `batch` workload, and whether requests without one pay for the feature."""

import statistics

from common import ECHO, TINY_MODELS, make_parser, serve, spread, start

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 24}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "tags"],
    "additionalProperties": False,
}
# Too many to finish, so that every answer is as long as one without a schema.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}
CONSTRAINED = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}}


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=32)
    options = start(parser, model=TINY_MODELS / "tiny-llama", flags=ECHO, rounds=1, requests=1)
    with serve(options, "--no-spares") as server:

        def batch(fields=None):
            return server.run_workload("batch", fields, requests=options.requests)

        batch()  # touches the pool's pages
        before = [batch() for _ in range(options.rounds)]  # No process has loaded llguidance yet.
        constrained, after = zip(*[(batch(CONSTRAINED), batch()) for _ in range(options.rounds)], strict=True)
    for name, rates in [("no schema yet", before), ("a schema on each", constrained), ("no schema, after", after)]:
        ratio = statistics.median(rates) / statistics.median(before)
        print(f"{name:17} {spread(rates, '.0f', ' tokens/s')}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
