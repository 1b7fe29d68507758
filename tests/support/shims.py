"""The libraries that CMake builds from tests/preload/, for LD_PRELOAD. Each source file says what its library does."""

import os

from programs import BUILD

FAILED_DISK = BUILD / "tests/preload/failed_disk.so"
HASH_COLLISION = BUILD / "tests/preload/hash_collision.so"
HELD_BACKUP = BUILD / "tests/preload/held_backup.so"
HELD_DISK = BUILD / "tests/preload/held_disk.so"
HELD_WORKER = BUILD / "tests/preload/held_worker.so"
POWER_CUT = BUILD / "tests/preload/power_cut.so"
RESOLVER = BUILD / "tests/preload/resolver.so"


def make_preload_environment(directory, library, **variables):
    """Returns an environment that preloads `library` and sets `variables`. $HOLD and $HELD are in `directory`."""
    assert library.exists(), f"{library} is not built, and the dynamic loader would ignore it"
    return {
        **os.environ,
        "LD_PRELOAD": str(library),
        "ASAN_OPTIONS": f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0",
        "HOLD": str(directory / "hold"),
        "HELD": str(directory / "held"),
        **variables,
    }
