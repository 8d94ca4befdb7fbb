"""Which of a backend's replicas gets an attempt, and which are left out for a while."""
