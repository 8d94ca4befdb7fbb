"""A compartment: slots, and a queue for them.

`limiter` says how many calls may run, `waiting` says who is next, and `slots` joins the two under a lock.
How a call waits is its adapter's business.
"""
