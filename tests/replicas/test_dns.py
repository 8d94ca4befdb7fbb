"""A real DNS name whose addresses change, through the system's resolver.

The test runs this file as a program in namespaces of its own, where loopback is the only network and
/etc/resolv.conf names the program's own DNS server.
"""

import fcntl
import socket
import struct
import subprocess
import sys
import threading

import pytest

from interceptors._client.replicas import pool
from tests.replicas.fleet import Fleet
from tests.replicas.test_spread_channel import native_server
from tests.support.components import ROOT, eventually, program
from tests.support.rig import Rig

NAME, PORT = "stock.shop.test", 50051


@pytest.mark.parametrize("kind", ["sync", "aio"])
def test_a_names_addresses_are_followed_as_they_change(tmp_path, kind):
    alone = [program("unshare"), "--map-root-user", "--mount", "--net"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow user namespaces")
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    command = [*alone, sys.executable, "-m", __name__, kind, tmp_path / "resolv.conf"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr


class Dns(threading.Thread):
    """Answers every query for an A record with `addresses`, or with NXDOMAIN if there are none."""

    def __init__(self):
        super().__init__(daemon=True)
        self.addresses, self.denials = [], 0
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 53))

    def run(self):
        while True:
            query, asker = self._socket.recvfrom(512)
            question, known = query[12 : query.index(0, 12) + 5], self.addresses
            found = known if question[-4:-2] == b"\0\1" else []
            head = query[:2] + struct.pack("!5H", 0x8180 if known else 0x8183, 1, len(found), 0, 0)
            records = (struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(ip) for ip in found)
            self._socket.sendto(head + question + b"".join(records), asker)
            self.denials += not known


def main(kind, resolv_conf):
    subprocess.run(["mount", "--bind", resolv_conf, "/etc/resolv.conf"], check=True)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 0x1))  # SIOCSIFFLAGS, IFF_UP
    pool.LOOK_UP_EVERY, pool.LOOK_UP_GAP, pool.CHORES_EVERY = 0.05, 0.02, 0.02
    dns, pods = Dns(), [f"127.0.0.{n}" for n in (2, 3, 4)]
    dns.start()
    with Rig(kind) as rig:
        for pod in pods:
            native_server(rig, f"{pod}:{PORT}", handler=lambda request, context, pod=pod: pod.encode())
        client = Fleet(rig).open(f"{NAME}:{PORT}")
        assert NAME in client.call().details

        def served_by(*expected):
            eventually(lambda: set(client.replicas()) == {f"{pod}:{PORT}" for pod in expected})
            seen = set()
            eventually(lambda: seen.add(client.call().unwrap().decode()) or len(seen) >= len(expected))
            assert seen == set(expected)

        for current in (pods[:1], pods, pods[1:]):
            dns.addresses = current
            served_by(*dns.addresses)
        dns.addresses, dns.denials = [], 0
        eventually(lambda: dns.denials > 6)
        served_by(*pods[1:])


if __name__ == "__main__":
    main(*sys.argv[1:])
