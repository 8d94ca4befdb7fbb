"""A timeout says nothing about calls that have more time.

So each failure has a *reach*: the time that the call had if it ran out of that, and otherwise infinity. A
breaker or a throttle refuses only the calls within the reach of the failures that it goes by.
"""

_SAME_TIME = 1.05  # calls that inherit one deadline differ by a little


def has_more_time(timeout: float, reach: float) -> bool:
    return timeout > _SAME_TIME * reach
