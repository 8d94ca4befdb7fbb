"""Which of a backend's replicas gets an attempt.

`members` knows which replicas are in service, and holds the one lock. `picker` takes the one of two that has
less `load`. `ejection` takes out of service those that `evidence` shows to be worse than their peers.
"""
