"""`Shed`: a limiter that finds each method's capacity. `limiter` has the rule."""
