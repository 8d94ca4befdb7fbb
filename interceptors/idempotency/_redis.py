"""Records in Redis: a hash for each key, changed only by scripts."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .. import _checks as checks
from .. import _redis
from ._store import URL_HINT, VERSION, Claim, Record, Store

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

# A client may send a command again after a lost reply, so each script gives its owner the same answer twice.
_CLAIM = """
local version, fingerprint, owner, lease, keep = unpack(ARGV)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if redis.call('EXISTS', KEYS[1]) == 1 then
  local held = redis.call('HMGET', KEYS[1], 'version', 'fingerprint', 'outcome', 'owner', 'lease_until')
  if held[1] ~= version then return {tonumber(held[1]) or 0, '', ''} end
  if held[2] ~= fingerprint or held[3] or (held[4] ~= owner and now < tonumber(held[5])) then
    return {tonumber(version), held[2], held[3] or ''}
  end
end
redis.call('HSET', KEYS[1], 'version', version, 'fingerprint', fingerprint, 'owner', owner,
           'lease_until', string.format('%.0f', now + lease))
redis.call('PEXPIRE', KEYS[1], keep)
return {}
"""
_RENEW = """
local held = redis.call('HMGET', KEYS[1], 'owner', 'outcome')
if held[1] ~= ARGV[1] or held[2] then return 0 end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', KEYS[1], 'lease_until', string.format('%.0f', now + ARGV[2]))
return redis.call('PEXPIRE', KEYS[1], ARGV[3])
"""
_SAVE = """
if redis.call('HGET', KEYS[1], 'owner') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'outcome', ARGV[2])
return redis.call('PEXPIRE', KEYS[1], ARGV[3])
"""
_RELEASE = """
if redis.call('HGET', KEYS[1], 'owner') == ARGV[1] then redis.call('DEL', KEYS[1]) end
"""
_OWNER = "return redis.call('HGET', KEYS[1], 'owner')"
_TIMEOUT = 1.0


class RedisStore(Store):
    """`redis` is a URL, or a sync client. An aio server calls it on threads."""

    def __init__(
        self, redis: str | Redis | RedisCluster, *, prefix: str = "grpc-guards:idempotency:"
    ) -> None:
        try:
            from redis import Redis, RedisCluster
        except ImportError as error:
            raise ImportError(f"RedisStore {_redis.NEEDS_EXTRA}") from error
        if not isinstance(prefix, str):
            raise checks.wrong("RedisStore.prefix", prefix, "text")
        if isinstance(redis, str):
            try:
                redis = _redis.connect(redis, timeout=_TIMEOUT, retries=1)
            except ValueError:
                allowed = "a valid Redis URL such as redis://host:6379/0"
                raise checks.PolicyError(f"RedisStore.redis must be {allowed}{URL_HINT}") from None
        elif not isinstance(redis, Redis | RedisCluster):
            raise checks.wrong("RedisStore.redis", redis, "a URL or a sync client, on an aio server too")
        self._prefix = prefix
        (
            self._claim_script,
            self._renew_script,
            self._save_script,
            self._release_script,
            self._owner_script,
        ) = (_redis.Script(redis, source) for source in (_CLAIM, _RENEW, _SAVE, _RELEASE, _OWNER))

    def _claim(self, claim: Claim) -> Record | None:
        arguments = [VERSION, claim.fingerprint, claim.owner, *_times(claim)]
        if not (held := self._claim_script(self._prefix + claim.key, arguments)):
            return None
        return Record(held[0], _bytes(held[1]).decode(), _bytes(held[2]) or None)

    def _owner(self, key: str) -> str | None:
        owner = self._owner_script(self._prefix + key, [])
        return None if owner is None else _bytes(owner).decode()

    def _renew(self, claim: Claim) -> bool:
        return bool(self._renew_script(self._prefix + claim.key, [claim.owner, *_times(claim)]))

    def _save(self, claim: Claim, outcome: bytes) -> bool:
        arguments = [claim.owner, outcome, _milliseconds(claim.ttl)]
        return bool(self._save_script(self._prefix + claim.key, arguments))

    def _release(self, claim: Claim) -> None:
        self._release_script(self._prefix + claim.key, [claim.owner])


def _bytes(value: str | bytes) -> bytes:
    """A client made with decode_responses=True gives text."""
    return value.encode() if isinstance(value, str) else value


def _times(claim: Claim) -> tuple[int, int]:
    """In milliseconds: a running key's lease, and how long its record is kept."""
    return _milliseconds(claim.lease), _milliseconds(claim.lease + claim.ttl)


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)
