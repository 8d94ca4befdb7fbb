"""An inbound call: its deadline, its admission and its outcome. Nothing here waits."""
