"""Plants mistakes in the demo's chain, and draws docs/images/status.png from the page that finds them.

Run `python -m benchmarks.status_picture`. It needs Chromium on PATH.
The tests of the page use the same mistakes.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc

from demo_chain.chain import Chain
from demo_chain.generated import shop_pb2 as shop
from demo_chain.generated.shop_pb2_grpc import GatewayStub
from demo_chain.plan import CHANNEL_OPTIONS, WORK, Guarded, Plan
from demo_chain.wiring import stub
from interceptors import ClientPolicy, Retry

from .results import ROOT

_RETRY = ClientPolicy(retry=Retry(codes=["UNAVAILABLE", "ABORTED"]))
# The client policies of A and of B that make each finding.
MISTAKES: dict[str, tuple[dict[str, ClientPolicy], dict[str, ClientPolicy]]] = {
    "A timeout is never met": ({}, {"demo.Inventory": ClientPolicy(timeout=WORK / 2)}),
    "A deadline is lost": ({}, {"demo.Payments": ClientPolicy(inherit=False)}),
    "Attempts multiply": ({"demo.Orders/Quote": _RETRY}, {"demo.Inventory/Check": _RETRY}),
    "A priority is not trusted": ({"demo.Orders/Pay": ClientPolicy(priority="critical")}, {}),
    "A timeout is never reached": ({"demo.Orders": ClientPolicy(timeout=60)}, {}),
}
_OFFLINE = ("quic", "background-networking", "component-update", "sync", "gpu")


def planted(kinds: Iterable[str]) -> Plan:
    a, b = Guarded(), Guarded()
    for kind in kinds:
        a.outbound.update(MISTAKES[kind][0])
        b.outbound.update(MISTAKES[kind][1])
    return Plan(Guarded(), a, b, Guarded(), live_status=True)


def send(gateway: str, requests: int, timeout: float, failure_rate: float = 0) -> None:
    with grpc.insecure_channel(gateway, CHANNEL_OPTIONS) as channel:
        shopper, trouble = stub(GatewayStub, channel), shop.Trouble(failure_rate=failure_rate)
        for number in range(requests):
            shopper.Pay(shop.Payment(id=number, cents=100), timeout=timeout)
            with contextlib.suppress(grpc.RpcError):
                shopper.Browse(shop.Item(id=number, trouble=trouble), timeout=timeout)


def in_browser(chromium: str, page: Path, *options: str) -> str:
    """Opens the page in a headless browser, and returns what that prints."""
    command = [chromium, "--headless", "--no-first-run", *(f"--disable-{each}" for each in _OFFLINE)]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # it does not start as root otherwise
    with TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command += [f"--user-data-dir={profile}", *options, page.as_uri()]
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=90).stdout


def _main() -> None:
    chromium = (
        shutil.which("chromium") or shutil.which("google-chrome") or sys.exit("chromium is not on PATH")
    )
    with Chain("CRITICAL") as chain, TemporaryDirectory() as folder:
        addresses = asyncio.run(chain.start(planted(MISTAKES)))
        send(addresses["A"], 40, timeout=0.5)
        page, picture = Path(folder, "chain.html"), ROOT / "docs" / "images" / "status.png"
        status = [sys.executable, "-m", "interceptors", "status", *addresses.values()]
        subprocess.run([*status, "--html", page], check=True)
        in_browser(chromium, page, f"--screenshot={picture}", "--window-size=1400,800", "--hide-scrollbars")


if __name__ == "__main__":
    _main()
