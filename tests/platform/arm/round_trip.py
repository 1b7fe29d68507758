"""A relay and clients built for ARM, under qemu-user. test.sh sets them up and runs this."""

import json

import pytest
from programs import run

SUITES = ["scheme1", "scheme2", "scheme-s", "phelix", "cloc", "chacha20poly1305"]


@pytest.mark.parametrize("suite", SUITES)
def test_message_is_delivered_between_arm_clients(relay, listen, suite):
    text = "a message of several blocks, and a part of one"
    bob = listen(relay.enroll("bob"), "--count", 1, options=["--suite", suite])
    run("throng", "-p", relay.enroll("alice"), "--suite", suite, "send", "bob", text)
    assert bob.wait().stdout == text + "\n"


@pytest.mark.parametrize("suite", SUITES)
def test_arm_kernel_interoperates_with_host_load_generator(relay, suite):
    flags = ["--suite", suite, "--clients", 100, "--connections", 2, "--warmup", 0, "--duration", "100ms", "--json"]
    result = json.loads(run("throng-load", "run", "--dir", relay.dir, *flags).stdout)
    assert result["kernel"] == "armv8"
    assert result["sent"] == result["delivered"] > 0
    assert result["corrupt"] == 0
