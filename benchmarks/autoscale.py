"""--autoscale against the best fixed split of 16 simulated devices. The time is virtual, and the controller is real.

It imports the tests' simulation, so run it as `python -m benchmarks.autoscale`.
"""

from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import make_parser
from tests.simulation.loads import BETWEEN_TOKENS_S, FIRST_TOKEN_S, LONG_ANSWERS, LONG_PROMPTS, STEADY, phase, serve

DEVICES, SEEDS = 16, (21, 22, 23)
SHIFTS = [LONG_PROMPTS, LONG_ANSWERS]
LOADS = {
    "phases of 300 s, 75% load": [phase(lengths, 300, 0.75) for lengths in SHIFTS * 2],
    "steady, 75% load": [phase(STEADY, 1200, 0.75)],
    "phases of 300 s, 50% load": [phase(lengths, 300, 0.5) for lengths in SHIFTS * 2],
    "phases of 60 s, 75% load": [phase(lengths, 60, 0.75) for lengths in SHIFTS * 5],
}
QUICK_LOADS = {"a trial": [phase(lengths, 2, 0.75) for lengths in SHIFTS]}


def run(load, seed, settings):
    cluster, served = serve(load, seed, **settings)
    return served, len(cluster.requests), len(cluster.moves)


def split(prefill, **more):
    return {"prefill": prefill, "decode": DEVICES - prefill, **more}


def compare(pool, load):
    def start(splits, seeds):
        return {(each, seed): pool.submit(run, load, seed, split(each)) for each in splits for seed in seeds}

    def ranked(runs):
        return sorted((each for each, _ in runs), key=lambda each: -runs[each, SEEDS[0]].result()[0])

    fixed = start(range(2, DEVICES, 2), SEEDS[:1])
    best = ranked(fixed)[0]
    fixed |= start((best - 1, best + 1), SEEDS[:1])
    fixed |= start(ranked(fixed)[:2], SEEDS[1:])
    # It starts from equal shares, and from a quarter for either role.
    starts = dict(zip(SEEDS, (8, 4, 12), strict=True))
    scaled = {seed: pool.submit(run, load, seed, split(starts[seed], autoscale=True)) for seed in SEEDS}
    mixed = pool.submit(run, load, SEEDS[0], {"data_parallel_size": DEVICES})
    for seed in SEEDS:
        served, offered, moves = scaled[seed].result()
        most, prefill = max((future.result()[0], each) for (each, its), future in fixed.items() if its == seed)
        print(
            f"  seed {seed}: of {offered} requests, {served} with {moves} move(s) from {starts[seed]} prefill; "
            f"{most} with {prefill}+{DEVICES - prefill}: {served / most:.2f} times"
        )
    print(f"  seed {SEEDS[0]}: {mixed.result()[0]} with {DEVICES} mixed replicas", flush=True)


def main():
    loads = QUICK_LOADS if make_parser(__doc__, model=None).parse_args().quick else LOADS
    print(f"The bound: a first token within {FIRST_TOKEN_S:.1f} s, then one every {1000 * BETWEEN_TOKENS_S:.0f} ms.")
    with ProcessPoolExecutor() as pool:
        for name, load in loads.items():
            print(name)
            compare(pool, load)


if __name__ == "__main__":
    main()
