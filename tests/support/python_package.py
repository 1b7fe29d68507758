"""Imports the Python package from the build directory."""

import asyncio
import functools
import importlib
import os
import sys

from harness import DEFAULT_TIMEOUT
from programs import BUILD

PYTHON = sys.executable
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{BUILD}/python", "PYTHONDONTWRITEBYTECODE": "1"}


class LazyPackage:
    """Imports at first use. Collecting the tests must not, since Python cannot load a sanitized library."""

    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):  # what pytest looks for in each global
            raise AttributeError(name)
        if str(BUILD / "python") not in sys.path:
            sys.path.insert(0, str(BUILD / "python"))
        return getattr(importlib.import_module("throng"), name)


throng = LazyPackage()


def async_test(test):
    """Runs an async test, which fails if it hangs or if a callback on its loop raises."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        errors = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
            async with asyncio.timeout(2 * DEFAULT_TIMEOUT):
                await test(*arguments, **fixtures)

        asyncio.run(main())
        assert not errors

    return run


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.005)
