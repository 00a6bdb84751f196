import random

import msgpack

from ipc.codec import decode, encode
from ipc.leases import Open, Progress, Report, Source
from ipc.pictures import Picture
from ipc.sampling import Token

SAMPLES = [
    encode(Report([Progress(1, 5, [7], Token(3, -0.1, [3], [-0.1]), False)] * 2, 0.5)),
    encode(Open(1, "a", 1, b"k", False, [1, 2], 9, Source(1, "b", [4], 1), [Picture(b"d", 0, 1, 8, 8, 0)])),
    *(msgpack.packb({b"": odd}) for odd in (None, [], [[]], ["Report"], ["object"], {"a": 1})),
    b"\x91" * 5000,
    b"\xdd\xff\xff\xff\xff",
]


def test_damaged_bytes_give_a_value_or_a_value_error():
    rng, outcomes = random.Random(0), set()
    for _ in range(20_000):
        data = bytearray(rng.choice(SAMPLES))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randrange(3)] = rng.choice([rng.randbytes(rng.randrange(3)), rng.choice(SAMPLES)])
        try:
            outcomes.add(type(decode(bytes(data))))
        except ValueError:
            outcomes.add(ValueError)
    assert {Report, Open, ValueError} <= outcomes
