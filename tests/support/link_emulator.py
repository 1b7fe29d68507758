"""Re-exports the link emulator, which the tests share with the benchmarks."""

from testbed.link_emulator import Link

__all__ = ["Link"]
