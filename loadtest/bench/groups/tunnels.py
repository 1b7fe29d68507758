"""Tunnels, compared with spiped and stunnel, and over a long round trip."""

import os
import platform
from collections.abc import Iterator
from unittest.mock import patch

from distant_tunnel import measure_bits_per_second
from measurements import find_row, run_load, run_load_cached
from released import PAIR_COUNT, Comparison
from results import TargetResult, Targets, check_min_ratio


def measure_small_requests() -> Iterator[TargetResult]:
    result = run_load_cached("compare tunnel --size 40 --only spiped")
    ours, theirs = (find_row(result, name=name)["requests_per_second"] for name in ("throng", "spiped"))
    yield check_min_ratio("tunnel, requests a second at 40 B", ours / theirs, 1.5, f"{ours:,.0f}; spiped {theirs:,.0f}")


def compare_with_stunnel(kernel: str) -> TargetResult:
    pairs = []
    with patch.dict(os.environ, THRONG_KERNEL=kernel, THRONGD_RELAY_KERNEL=kernel):
        for _ in range(PAIR_COUNT):
            result = run_load("compare tunnel --size 1000000 --only stunnel --repeat 1")
            ours, theirs = (find_row(result, name=name)["requests_per_second"] for name in ("throng", "stunnel"))
            pairs.append((ours, theirs))
    compared = Comparison(pairs)
    return check_min_ratio(
        f"tunnel at 1 MB, kernel {kernel}", compared.ratio, 1.2, compared.describe("MB/s", "stunnel")
    )


def measure_large_responses() -> Iterator[TargetResult]:
    yield compare_with_stunnel("auto")
    if platform.machine() == "x86_64":
        yield compare_with_stunnel("aesni-avx2")


def measure_distant_tunnel() -> Iterator[TargetResult]:
    rate = measure_bits_per_second() / 1e6
    details = "on default settings, with the delay added on loopback"
    yield TargetResult(
        "one stream over a 100 ms round trip", ">= 100 Mbit/s", f"{rate:,.0f} Mbit/s", details, rate >= 100
    )


TARGETS: Targets = {
    "tunnel": measure_small_requests,
    "bulk-tunnel": measure_large_responses,
    "distant-tunnel": measure_distant_tunnel,
}
