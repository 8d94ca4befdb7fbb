"""Seeded random call graphs and crowds of tenants. They know nothing of the rule that they test."""

import random

from tests.simulator.chain_model import Graph, Tenant


def requests(seed, load):
    """2 to 16 calls in a row, at once or in stages, to one backend or two, with one replica or three."""
    draw = random.Random(f"requests {seed}")
    backends, replicas = draw.choice([1, 1, 2]), draw.choice([1, 1, 3])
    calls = draw.randrange(2, 17, backends)
    cuts = sorted(draw.sample(range(1, calls), min(calls - 1, draw.choice([1, 2, 3]))))
    staged = tuple(end - start for start, end in zip([0, *cuts], [*cuts, calls], strict=True))
    stages = draw.choice([(1,) * calls, (calls,), staged])
    seconds, size = draw.choice([0.02, 0.04, 0.04, 0.1]), draw.choice([4, 4, 8])
    deadline = seconds * draw.uniform(37, 60)
    rate = load * size * backends * replicas / calls / seconds
    lasts = 3 * deadline + max(3 * deadline, 100 * load / rate)
    shape = draw.choice(["sync", "aio"]), backends, replicas, size, draw.choice([size, 16, 64])
    return Graph(
        stages, (Tenant(None, rate, seconds),), deadline, lasts, *shape, draw.choice([0, 0, 0.25, 0.5])
    )


def tenants(seed):
    """The first wants 80% of an equal share. The others want several shares each, at any cost for a call."""
    draw = random.Random(f"tenants {seed}")
    noisy, size = draw.choice([1, 1, 2, 3, 8, 20]), draw.choice([4, 4, 8])
    share, deadline = size / (noisy + 1), draw.uniform(1.5, 3)
    costs = [0.04, *(draw.choice([0.01, 0.02, 0.04, 0.04, 0.1, 0.2]) for _ in range(noisy))]
    wants = [0.8, *(draw.uniform(2, 5) for _ in range(noisy))]
    crowd = tuple(
        Tenant(f"{number:016x}", want * share / cost, cost)
        for number, (want, cost) in enumerate(zip(wants, costs, strict=True))
    )
    shape = draw.choice(["sync", "aio"]), 1, 1, size, draw.choice([size, 16, 64])
    return Graph(
        draw.choice([(), (1,)]), crowd, deadline, 3 * deadline + 20, *shape, draw.choice([0, 0, 0.25])
    )
