"""A channel's replicas: finding their addresses, keeping a channel to each, and routing attempts to them."""
