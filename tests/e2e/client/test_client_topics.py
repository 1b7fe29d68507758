"""throng publish, subscribe and unsubscribe, against a real relay."""

import json
import signal

import pytest
from link_emulator import Link
from programs import run

pytestmark = pytest.mark.store

TRANSPORTS = pytest.mark.parametrize("transport", [[], ["--udp"]], ids=["tcp", "udp"])


def run_client(profile, *arguments, **options):
    return run("throng", "-p", profile, *arguments, **options)


def wait_for_json_fields(subscriber, count, *keys):
    return [tuple(map(json.loads(line).get, keys)) for line in subscriber.wait_for_lines(count)]


@pytest.fixture
def subscribe(spawn):
    def start(profile, *arguments, options=()):
        process = spawn("throng", "-p", profile, *options, "subscribe", *arguments)
        process.wait_for_stderr("subscribed\n")
        return process

    return start


@TRANSPORTS
def test_subscriber_gets_retained_values_then_one_copy_per_match(relay, subscribe, transport):
    alice, bob = relay.enroll("alice"), relay.enroll("bob")
    for number in range(4):  # more than a datagram holds
        run_client(alice, "publish", f"site/{number}/tariff", "x" * 700, "--retain")
    run_client(alice, "publish", "site/3/tariff", "", "--retain")
    subscriber = subscribe(bob, "site/+/tariff", "site/9/#", "site/9/#", "--json", "--not-own", options=transport)
    assert wait_for_json_fields(subscriber, 3, "topic", "retained") == [
        (f"site/{number}/tariff", True) for number in range(3)
    ]
    run_client(bob, "publish", "site/9/own", "left out")
    run_client(alice, *transport, "publish", "elsewhere", "no match")
    run_client(alice, *transport, "publish", "site/9/tariff", input="1\n2\n")
    run_client(alice, *transport, "publish", 'site/9/"é $(x)', "3", "--live")
    assert wait_for_json_fields(subscriber, 6, "from", "topic", "text", "retained")[3:] == [
        ("alice", "site/9/tariff", "1", False),
        ("alice", "site/9/tariff", "2", False),
        ("alice", 'site/9/"é $(x)', "3", False),
    ]


def test_durable_subscription_stores_messages_until_unsubscribed(relay, subscribe):
    alice, bob = relay.enroll("alice"), relay.enroll("bob")
    subscribe(bob, "a/#", "--keep", "--port", 7).stop(code=0)
    run_client(alice, "publish", "a/`b` c", "kept")
    run_client(alice, "publish", "a/b", "live only", "--live")
    command = 'echo "$THRONG_TOPIC: $(cat)"'
    assert run_client(bob, "subscribe", "a/#", "--keep", "--port", 7, "--count", 1, "--exec", command).stdout == (
        "a/`b` c: kept\n"
    )
    assert "no kept subscription" in run_client(bob, "unsubscribe", "a/#", code=1).stderr
    assert "1 of 2" in run_client(bob, "unsubscribe", "b", "a/#", "--port", 7, code=1).stderr
    run_client(alice, "publish", "a/b", "too late")
    run_client(alice, "send", "bob:7", "direct", "--keep")
    assert run_client(bob, "listen", "--port", 7, "--count", 1).stdout == "direct\n"


def test_live_subscription_is_restored_after_relay_kill(relay, subscribe):
    alice, subscriber = relay.enroll("alice"), subscribe(relay.enroll("bob"), "a", "b")
    relay.kill()
    relay.start()
    subscriber.wait_for_stderr("subscribed\n", 2)
    run_client(alice, "publish", "b", "again")
    assert subscriber.wait_for_lines(1) == ["again"]


def test_publications_over_lossy_link_are_stored_once_in_order(relay, subscribe):
    lines = [str(number) for number in range(40)]
    subscriber = subscribe(relay.enroll("bob"), "a", "--keep")
    with Link(relay.address, loss=0.05, seed=3) as link:
        run_client(relay.enroll("alice"), "--udp", "--relay", link.address, "publish", "a", input="\n".join(lines))
        assert link.up.dropped + link.down.dropped > 0
    assert subscriber.wait_for_lines(len(lines)) == lines


def test_slow_subscriber_reports_missed_count(make_relay, subscribe):
    relay = make_relay({"limits.queue": "128K"})
    alice, subscriber = relay.enroll("alice"), subscribe(relay.enroll("bob"), "a")
    subscriber.freeze()
    run_client(alice, "publish", "a", "--live", input=f"{'x' * 32000}\n" * 600)
    subscriber.signal(signal.SIGCONT)

    def is_every_message_counted():
        counts = [line.split()[3] for line in subscriber.stderr.splitlines() if "warning: missed" in line]
        return counts and len(subscriber.lines) + sum(map(int, counts)) == 600

    subscriber.wait_for(is_every_message_counted, "the missed message count")


def test_rejected_topic_commands_report_cause(relay):
    meter = relay.enroll("meter", "--send-to", "office")
    for arguments, cause in (
        (["publish", "a/+", "x"], "the topic "),
        (["publish", "$presence/bob", "x"], "only the relay"),
        (["publish", "a", "x", "--live", "--retain"], "--live"),
        (["subscribe", "a", "a/#/b"], "filter 2 "),
        (["subscribe", "a", "--share"], "--keep"),
        (["unsubscribe", ""], "the filter "),
    ):
        assert cause in run_client(meter, *arguments, code=2).stderr
    assert "--publish" in run_client(meter, "publish", "site/7", "x", code=1).stderr
    assert "--subscribe" in run_client(meter, "subscribe", "site/#", code=1).stderr
    assert "use TCP" in run_client(meter, "--udp", "publish", "meter/a", "x" * 1200, code=1).stderr
