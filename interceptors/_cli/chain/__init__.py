"""The call graph of several processes: its hops, where they are inconsistent, and a page that draws it."""
