class Permit:
    """Permission to send one attempt. Its outcome counts only within the `period` that issued it."""

    __slots__ = ("period", "probe")

    def __init__(self, period: object, *, probe: bool = False) -> None:
        self.period = period
        self.probe = probe
