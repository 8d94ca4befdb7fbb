"""Each suite has `measure`, which gives plain records, and `tables`, which judges them."""

NAMES = (
    "harm_server",
    "harm_client",
    "overload",
    "refusals",
    "shed",
    "streams",
    "priority",
    "fairness",
    "spike",
    "retries",
    "throttle",
    "replicas",
    "resuming",
    "cost",
    "scaling",
)
