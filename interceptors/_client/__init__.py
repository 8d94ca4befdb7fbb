"""An outgoing call and its attempts. These decide; `_sync` and `_aio` send, wait and cancel."""
