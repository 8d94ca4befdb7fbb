"""`Shed`: a limiter that finds each method's capacity.

A method gets a limit only on `evidence` of overload (`rule`), or when handlers fill the interpreter (`cpu`).
The limit moves by experiment (`limit`), and only makes calls wait (`queues`). `limiter` counts the calls, and
is all that a compartment sees. Each special case has a simulated workload that fails without it.

That rule counts a stream until its first message. The work that follows is judged by its messages
(`progress`, `pile_up`), and gets a limit of its own (`streams`, `stream_limit`).
"""
