"""`Shed`: a limiter that finds each method's capacity.

A method gets a limit only on `evidence` of overload (`rule`), or when handlers fill the interpreter (`cpu`).
The limit moves by experiment (`limit`), and only makes calls wait (`queues`). `limiter` counts the calls, and
is all that a compartment sees. Response streams that last beyond their first message have a rule of their own
(`streams`), which goes by their messages (`progress`, `stream_limit`). Each special case has a simulated workload that fails without it.
"""
