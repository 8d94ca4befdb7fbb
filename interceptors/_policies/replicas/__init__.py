"""Which of a backend's replicas gets an attempt.

`members` knows which replicas are in service, and holds the one lock. `picker` takes the one of two that has
less `load`, unless the call has a key, for which `affinity` follows the key's `ranking`. `ejection` takes
out of service those that `evidence` and `first_messages` show to be worse than their peers.
"""
