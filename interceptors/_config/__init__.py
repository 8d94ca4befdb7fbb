"""Policies as users write them: checked values, keys and files."""
