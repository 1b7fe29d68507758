"""libthrong's public interface: the installed library, and the functions that the throng command does not use."""

import os
import subprocess

import pytest
from harness import DEFAULT_TIMEOUT
from programs import BUILD, ROOT


def run_checked(*argv, **options):
    completed = subprocess.run([str(word) for word in argv], capture_output=True, text=True, timeout=120, **options)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


@pytest.mark.release_only
def test_example_builds_against_the_installed_library(relay, listen, tmp_path):
    prefix, example = tmp_path / "prefix", ROOT / "client" / "example"
    run_checked("cmake", "--install", BUILD, "--prefix", prefix, "--component", "library")
    lib = next(prefix.rglob("libthrong.a")).parent
    for flags, file in (("-D", "libthrong.so.0"), ("-g", "libthrong.a")):
        names = [line.split()[0] for line in run_checked("nm", flags, "-P", "--defined-only", lib / file).splitlines()]
        assert "throng_send" in names and all(name.startswith("throng_") or name.endswith(":") for name in names)

    env = {**os.environ, "PKG_CONFIG_PATH": str(lib / "pkgconfig"), "LD_LIBRARY_PATH": str(lib)}
    shared = run_checked("pkg-config", "--cflags", "--libs", "throng", env=env).split()
    static = run_checked("pkg-config", "--cflags", "--libs", "--static", "throng", env=env)
    run_checked("cc", example / "hello.c", *shared, "-o", tmp_path / "shared")
    run_checked(
        "cc", example / "hello.c", *static.replace("-lthrong", "-l:libthrong.a").split(), "-o", tmp_path / "static"
    )
    run_checked("cmake", "-S", example, "-B", tmp_path / "cmake", f"-DCMAKE_PREFIX_PATH={prefix}")
    run_checked("cmake", "--build", tmp_path / "cmake")

    alice, listener = relay.enroll("alice"), listen(relay.enroll("bob"))
    programs = ["shared", "static", "cmake/hello"]
    for program in programs:
        run_checked(tmp_path / program, alice, "bob", program, env=env)
    assert listener.lines == programs


@pytest.mark.parametrize("settings", [{}, {"keys.block_limit": 4096}], ids=["default", "rekeying"])
def test_library_check_passes(make_relay, settings):
    relay = make_relay(settings)
    profiles = relay.enroll("alice", "--sessions", 3000), relay.enroll("bob")
    completed = subprocess.run(
        [BUILD / "tests" / "library_check", *profiles], capture_output=True, timeout=2 * DEFAULT_TIMEOUT
    )
    assert completed.returncode == 0, (completed.stdout + completed.stderr).decode()


@pytest.mark.release_only
@pytest.mark.parametrize("header", ["client/throng.h", "client/device/throng_device.h"])
@pytest.mark.parametrize("standard", ["c99", "c17", "c23", "c++11", "c++23"])
def test_public_header_compiles_under_each_language_standard(header, standard):
    language = standard.rstrip("0123456789")
    flags = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only"]
    assert run_checked("cc", "-x", language, f"-std={standard}", *flags, ROOT / header) == ""
