import redis

from interceptors.idempotency import RedisStore
from tests.idempotency.test_every_store import claim
from tests.support.components import Redis


def test_a_store_made_from_a_url_sends_a_command_again_once(monkeypatch):
    send, scripts = redis.Connection.send_command, []

    def dropping_the_first(self, *words, **named):
        if words[0] == "EVALSHA":
            scripts.append(words)
            if len(scripts) == 1:
                raise redis.ConnectionError("closed by the server")
        send(self, *words, **named)

    monkeypatch.setattr(redis.Connection, "send_command", dropping_the_first)
    with Redis() as server:
        assert RedisStore(server.url)._claim(claim("first")) is None
    assert scripts[0] == scripts[1]
