class Permit:
    """Permission to send one attempt. Its outcome counts only within the `period` that issued it."""

    __slots__ = ("period", "probe", "shared")

    def __init__(self, period: object, *, probe: bool = False, shared: bool = False) -> None:
        self.period = period
        self.probe = probe
        self.shared = shared  # by all the calls that were sent while nothing was failing
