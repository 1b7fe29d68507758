"""Fixtures that the tests and the benchmarks share: processes, ports, PostgreSQL and a link emulator.

They use only the standard library, because ./run demo has no virtual environment.
"""
