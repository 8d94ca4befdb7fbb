"""The commands of `python -m interceptors`. Each module adds its own to the parser."""
