"""Keeps credentials out of the messages that drivers and librdkafka write."""

from __future__ import annotations

import re
from collections.abc import Mapping

import sqlalchemy as sa

_SECRET_NAME = re.compile(r"pass|secret|token$|jaas|\.pem$|_key$|oauthbearer\.config|userinfo", re.IGNORECASE)


class Secrets:
    def __init__(self) -> None:
        self._values: set[str] = set()

    def learn(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            if value and isinstance(value, str) and _SECRET_NAME.search(name):
                self._values.add(value)
                if name == "sasl.oauthbearer.config":  # its errors quote single words
                    self._values.update(word.partition("=")[2] or word for word in value.split())

    def learn_url(self, url: sa.URL) -> None:
        self.learn({**url.query, "url password": url.password})

    def hide(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            text = text.replace(value, "***")
        return text

    def describe(self, error: BaseException) -> str:
        """One line. SQLAlchemy's own text is left out, since it quotes the statement's values."""
        cause = getattr(error, "orig", None) or error
        return " ".join(self.hide(f"{type(cause).__name__}: {cause}").split())
