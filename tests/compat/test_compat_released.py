"""Interoperability of the current programs and library with the last release's, in both directions."""

import json
import os
import random
import shutil

import pytest
from devices import Device
from harness import DEFAULT_TIMEOUT
from middleboxes import TcpServer, echo
from peer import wait_until_expired
from programs import BUILD, run
from python_package import async_test, throng

pytestmark = pytest.mark.slow
either_transport = pytest.mark.parametrize("transport", [[], ["--udp"]], ids=["tcp", "udp"])
RELEASED_SUITES = ["scheme0", "scheme1", "scheme2", "scheme-s", "phelix", "cloc", "chacha20poly1305"]


def make_library_environment(program, library):
    """Returns an environment in which `program` loads libthrong from the build directory `library`."""
    env = {**os.environ, "LD_LIBRARY_PATH": str(library / "client")}
    assert f"{library}/client/libthrong.so.0" in run("/usr/bin/ldd", program, env=env).stdout
    return env


def enroll_with_all_rights(relay, name):
    return relay.enroll(name, "--store", "write", "--publish", "#", "--subscribe", "#")


@pytest.fixture(scope="session")
def old_programs(released, tmp_path_factory):
    """The release's `throng` and its test of the library's calls, both linked to its shared library."""
    directory, source = tmp_path_factory.mktemp("released"), released / "source"
    command = [*released.glob("client/CMakeFiles/throng.dir/cli/*.o"), *source.glob("common/*.c")]
    for name, inputs in (("throng", command), ("library_check", [source / "client/tests/library_check.c"])):
        libraries = [released / "client/libthrong.so", "-luv", "-lsodium", "-linih", "-ljansson", "-lcmocka", "-lm"]
        flags = ["-D_GNU_SOURCE", '-DTHRONG_BUILD_VERSION="released"', "-I", source]
        run(shutil.which("cc"), *flags, *inputs, *libraries, "-o", directory / name)
    return directory


@pytest.fixture
def old_relay(make_relay, released):
    return make_relay(build=released)


@pytest.fixture(params=["old-client", "old-relay", "old-program-new-library"])
def mixed(request, make_relay, released, old_programs, monkeypatch):
    """A relay, a `throng`, and a `throng` of the other version."""
    old, new = released / "bin/throng", BUILD / "bin/throng"
    if request.param == "old-relay":
        return make_relay(build=released), new, old
    if request.param == "old-program-new-library":
        old = old_programs / "throng"
        monkeypatch.setenv("LD_LIBRARY_PATH", make_library_environment(old, BUILD)["LD_LIBRARY_PATH"])
    return make_relay(), old, new


@either_transport
def test_messages_pass_between_releases_with_each_suite(mixed, released, spawn, transport):
    relay, one, other = mixed
    alice, bob = relay.enroll("alice"), relay.enroll("bob")
    for sender, receiver in ((one, other), (other, one)):
        listener = spawn(receiver, "-p", bob, *transport, "listen", "--json", "--count", len(RELEASED_SUITES))
        listener.wait_for_stderr("listening as ")
        for suite in RELEASED_SUITES:
            run(sender, "-p", alice, *transport, "--suite", suite, "send", "bob", suite)
        received = [json.loads(line) for line in listener.wait().lines]
        assert [(item["from"], item["text"]) for item in received] == [("alice", suite) for suite in RELEASED_SUITES]
    assert "offline" in run(one, "-p", alice, *transport, "send", "nobody", "hello", code=1).stderr


@either_transport
def test_store_and_revocation_work_between_releases(mixed, transport):
    relay, one, other = mixed
    alice, bob = (["-p", enroll_with_all_rights(relay, name), *transport] for name in ("alice", "bob"))
    run(one, *alice, "put", "colour", "blue")
    assert run(other, *bob, "get", "alice/colour").stdout == run(one, *bob, "get", "alice/colour").stdout == "blue"
    run(one, *alice, "delete", "colour")
    assert "no such key" in run(one, *alice, "get", "colour", code=1).stderr
    relay.throngd("revoke", "alice")
    assert "revoked" in run(one, *alice, "get", "colour", code=1).stderr


def test_tunnels_open_between_releases(mixed, spawn):
    relay, one, other = mixed
    alice, bob, data = relay.enroll("alice"), relay.enroll("bob"), random.Random(1).randbytes(3_000_000)
    with TcpServer(echo) as service:
        for port, (opener, exposer) in enumerate(((one, other), (other, one)), 1):
            spawn(exposer, "-p", bob, "expose", port, service.address, "--allow", "alice").wait_for_stderr("exposing")
            assert run(opener, "-p", alice, "pipe", f"bob:{port}", input=data, text=False).stdout == data


@pytest.mark.parametrize("settings", [{}, {"keys.block_limit": 4096}], ids=["default", "rekeying"])
@pytest.mark.parametrize(("library", "server"), [("old", "new"), ("new", "new"), ("new", "old")])
def test_released_library_check_passes(make_relay, released, old_programs, library, server, settings):
    builds, program = {"old": released, "new": BUILD}, old_programs / "library_check"
    relay = make_relay(settings, build=builds[server])
    profiles = relay.enroll("alice", "--sessions", 3000), relay.enroll("bob")
    run(program, *profiles, env=make_library_environment(program, builds[library]), timeout=2 * DEFAULT_TIMEOUT)


@pytest.mark.parametrize("transport", ["gateway", "tcp", "udp"])
def test_released_load_generator_works_with_current_relay(relay, released, transport):
    flags = ["--transport", transport, "--clients", 50, "--warmup", 0, "--duration", "100ms", "--rate", 2000]
    result = json.loads(run(released / "bin/throng-load", "run", "--dir", relay.dir, *flags, "--json").stdout)
    assert result["sent"] == result["delivered"] > 0


@either_transport
def test_released_client_connects_after_credential_renewal(relay, released, transport):
    profile = relay.enroll("meter", "--expires", "1s")
    relay.throngd("renew", "meter")
    wait_until_expired(profile)
    run(released / "bin/throng", "-p", profile, *transport, "put", "key", "value")


@pytest.mark.parametrize("options", [{}, {"udp": True}, {"sleeper": True}], ids=["tcp", "udp", "sleeper"])
@async_test
async def test_python_works_with_a_released_relay(old_relay, tmp_path, options):
    async with throng.connect(old_relay.enroll("alice"), port=0, state=tmp_path / "state", **options) as client:
        await client.send("bob", "stored", keep=True)
        await client.publish("a", "published")
        await client.put("colour", "blue")
        assert await client.get("colour") == b"blue"


@either_transport
def test_durable_messages_and_topics_pass_between_releases(mixed, transport):
    relay, one, other = mixed
    alice, bob = (["-p", enroll_with_all_rights(relay, name), *transport] for name in ("alice", "bob"))
    for index, (sender, receiver) in enumerate(((one, other), (other, one))):
        run(sender, *alice, "send", "bob", f"stored {index}", "--keep")
        assert run(receiver, *bob, "listen", "--count", 1).stdout == f"stored {index}\n"
        run(sender, *alice, "publish", "a", f"retained {index}", "--retain")
        assert run(receiver, *bob, "subscribe", "a", "--count", 1).stdout == f"retained {index}\n"


def test_device_sends_transient_messages_through_released_relay(old_relay, spawn, listen):
    meter, listener = old_relay.enroll("meter"), listen(old_relay.enroll("ingest"))
    device = Device(spawn, meter, "ingest", "--plain")
    device.wake("first")
    device.wake("second")
    old_relay.restart()
    listener.wait_for(lambda: "ingest" in old_relay.throngd("sessions").stdout)
    device.wake("third")
    device.finish()
    assert listener.lines == ["first", "second", "third"]


def test_upgrade_retains_data_and_revocations(make_relay, released, tmp_path):
    relay = make_relay(build=released)
    alice, bob, eve = (["-p", relay.enroll(name)] for name in ("alice", "bob", "eve"))
    alice += ["--state", tmp_path / "state"]
    relay.throngd("revoke", "eve")
    for command in ("put colour blue", "send bob before --keep", "publish a retained --retain"):
        run(released / "bin/throng", *alice, *command.split())
    relay.kill()

    relay.program = BUILD / "bin/throngd"
    relay.throngd("check")
    relay.start()
    relay.throngd("renew", "--all", "--expires", "200d")
    run("throng", *alice, "send", "bob", "after", "--keep")
    assert run("throng", *bob, "get", "alice/colour").stdout == "blue"
    assert "revoked" in run("throng", *eve, "get", "alice/colour", code=1).stderr
    assert run("throng", *bob, "listen", "--count", 2).stdout == "before\nafter\n"
    assert run("throng", *bob, "subscribe", "a", "--count", 1).stdout == "retained\n"
