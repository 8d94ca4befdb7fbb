"""Scripted failures for the client's harm suite: each request tells the backend how to answer it.

So plain and guarded callers meet the same fates, and one backend serves many cells at once.
"""
