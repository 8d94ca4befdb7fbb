import pytest
from google.protobuf.struct_pb2 import Struct
from google.protobuf.wrappers_pb2 import StringValue

from interceptors import Fallback
from interceptors._policies.fallback import LastGood
from interceptors.testing import ManualClock

USER = [("user", "a")]


def cache(clock=None, **settings):
    policy = Fallback(last_good=True, scope=lambda metadata: metadata.get("user"), **settings)
    return LastGood(policy, clock or ManualClock())


def kept(cache, requests):
    return bytes(byte for byte in requests if cache.get(cache.key(bytes([byte]), USER)) is not None)


def test_an_answer_is_a_copy_for_the_same_request_and_scope_until_it_is_too_old():
    clock, response = ManualClock(), StringValue(value="3 left")
    clock.advance(100)
    answers = cache(clock)
    key = answers.key(StringValue(value="shoes"), [("user", "a")])
    answers.put(key, response)
    response.value = "changed"
    assert answers.get(answers.key(StringValue(value="shoes"), [("user", "b")])) is None
    assert answers.get(answers.key(StringValue(value="socks"), [("user", "a")])) is None
    clock.advance(60)
    assert answers.get(key) == StringValue(value="3 left")
    clock.advance(0.5)
    assert answers.get(key) is None


def test_the_oldest_answers_make_room():
    answers = cache(max_entries=3, max_bytes=10)
    for request, size, left in zip(
        b"abcadefb",
        (1, 1, 1, 1, 1, 9, 11, 10),
        ["a", "ab", "abc", "abc", "acd", "de", "de", "b"],
        strict=True,
    ):
        answers.put(answers.key(bytes([request]), USER), bytes(size))
        assert kept(answers, b"abcdef") == left.encode()
    answers.forget(answers.key(b"b", USER))
    assert kept(answers, b"abcdef") == b""


def test_the_order_of_a_map_does_not_make_another_request():
    answers, forward, backward = cache(), Struct(), Struct()
    names = [f"field {number}" for number in range(200)]
    forward.update(dict.fromkeys(names, 1))
    backward.update(dict.fromkeys(reversed(names), 1))
    assert answers.key(forward, USER) == answers.key(backward, USER)


def test_a_scope_that_cannot_be_a_key_fails_before_anything_is_kept():
    with pytest.raises(TypeError, match="unhashable"):
        cache().key(b"", [("user", ["a"])])


def test_callers_that_repeat_a_key_share_only_if_both_its_ends_agree():
    def key(*users, hops=()):
        return cache().key(b"", [*(("user", user) for user in users), *(("via", hop) for hop in hops)])

    assert len({key("a"), key("b"), key("a", "b"), key("b", "a")}) == 4
    assert key("a") == key("a", "a") == key("a", hops="xy")
