"""Each suite has `measure`, which gives plain records, and `tables`, which judges them."""

NAMES = ("overload", "shed", "priority", "spike", "retries", "throttle", "harm_client", "cost", "scaling")
