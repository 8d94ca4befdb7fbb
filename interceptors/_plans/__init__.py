"""What applies to each method, resolved once, and the state that outlives a change of policies."""
