"""How CPU, memory and latency scale with workers and clients."""

import statistics
from collections.abc import Iterator

from measurements import BYTES, SPEED, format_speed, run_load, run_one_in_flight, run_pinned_cached
from results import TargetResult, Targets, check_at_most


def measure_two_workers() -> Iterator[TargetResult]:
    flags = "run --clients 100K --warmup 300ms --duration 1s --workers"
    rounds = [(run_load(f"{flags} 1")[SPEED], run_load(f"{flags} 2")[SPEED]) for _ in range(3)]
    one, two = (statistics.mean(speeds) for speeds in zip(*rounds, strict=True))
    yield check_at_most(
        "CPU a message, two workers over one", one / two, 1.3, "x", f"a CPU-second: {two:,.0f}; {one:,.0f}"
    )


def measure_tenfold_clients() -> Iterator[TargetResult]:
    pairs = {
        "1M gateway clients over 100K": [
            run_pinned_cached(f"--clients {n} --duration 1s --repeat 3") for n in ("1M", "100K")
        ],
        "200K UDP clients over 20K": [run_one_in_flight("udp", n) for n in ("200K", "20K")],
    }
    for description, (many, few) in pairs.items():
        details = f"a CPU-second: {format_speed(many)}; {format_speed(few)}"
        yield check_at_most(f"CPU a message, {description}", few[SPEED] / many[SPEED], 1.5, "x", details)
        details = f"{many[BYTES]:,.1f} B; {few[BYTES]:,.1f} B"
        yield check_at_most(f"memory a client, {description}", many[BYTES] / few[BYTES], 1.5, "x", details)


def measure_latency() -> Iterator[TargetResult]:
    baseline_p99 = run_pinned_cached("--clients 1K --rate 100K --duration 10s")["latency_us"][
        "p99"
    ]  # mostly the machine's own pauses
    for description, flags in (
        ("steady", "--duration 10s"),
        ("growing and renewing", "--duration 20s --grow 1200K --set keys.lifetime=40s"),
    ):
        result = run_pinned_cached(f"--clients 1M --rate 100K {flags}")
        details = f"p50 {result['latency_us']['p50']:,.0f} us; {result['clients_added']:,} clients added, "
        details += f"{result['renewals']:,} keys renewed; p99 with only 1K clients {baseline_p99:,.0f} us"
        yield check_at_most(
            f"p99 at 100K a second, 1M clients, {description}", result["latency_us"]["p99"], 1000, "us", details
        )


TARGETS: Targets = {
    "two-workers": measure_two_workers,
    "ten-times": measure_tenfold_clients,
    "latency": measure_latency,
}
