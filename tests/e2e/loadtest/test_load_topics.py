"""throng-load run --subscribers, which also checks every copy of large fan-outs."""

import json

import pytest
from load_generator import assert_all_delivered, run_load
from programs import run


@pytest.mark.threads
@pytest.mark.parametrize("durable_flags", [[], ["--keep"]], ids=["live", "durable"])
@pytest.mark.parametrize("transport", ["gateway", "tcp", "udp"])
def test_every_subscriber_gets_its_copies_over_every_transport(transport, durable_flags):
    result = run_load(
        "--subscribers", 101, "--filters", 2, "--transport", transport, "--in-flight", 100, *durable_flags
    )
    assert_all_delivered(result)
    assert (result["clients"], result["subscribers"], result["filters"]) == (101, 101, 2)


@pytest.mark.threads
@pytest.mark.parametrize(
    "flags",
    [
        "--subscribers 100 --transport tcp --set store.enabled=off",
        "--subscribers 40 --transport tcp --size 1500 --set keys.block_limit=4096",
        "--subscribers 20K --connections 3 --window 4",
        "--subscribers 10K --filters 10K",
        "--subscribers 5 --clients 50 --size 32768 --rate 200",
        "--subscribers 99 --stalled 1 --transport tcp",
    ],
)
def test_bursts_port_ranges_and_many_filters_lose_no_copy(flags):
    assert_all_delivered(run_load(*flags.split()))


@pytest.mark.parametrize(("durable_flags", "metric"), [([], "live"), (["--keep"], "kept")])
def test_relay_copy_metrics_match_generator_and_no_subscription_remains(relay, durable_flags, metric):
    result = run_load("--dir", relay.dir, "--subscribers", 30, "--warmup", 0, *durable_flags)
    assert_all_delivered(result)
    relay.wait_for_metric(f"throng_{metric}_copies_total", result["delivered"])
    assert relay.metric("throng_publications_total") * 30 == result["delivered"]
    relay.wait_for_metric("throng_live_subscriptions", 0)
    assert relay.throngd("subscriptions", "--json").stdout == ""


@pytest.mark.threads
@pytest.mark.parametrize("durable_flags", [[], ["--keep"]], ids=["live", "durable"])
def test_every_copy_reaches_the_subscribers_of_two_nodes(cluster, durable_flags):
    cluster.add_nats()
    store_node, other = cluster.add_node({"backplane.store": "true"}).relay, cluster.add_node().relay
    cluster.wait_until_joined()
    flags = ["--subscribers", 80, "--transport", "tcp", "--in-flight", 2000, *durable_flags]
    assert_all_delivered(run_load("--dir", other.dir, "--across", store_node.dir, *flags))
    assert durable_flags or min(relay.metric("throng_live_copies_total") for relay in (store_node, other)) > 0


def test_copies_rejected_by_full_mailboxes_are_counted():
    flags = ["--subscribers", 10, "--keep", "--backlog", 3, "--set", "mail.inbox_messages=2", "--duration", "1ms"]
    completed = run("throng-load", "run", *flags, "--in-flight", 30, "--json", code=1)
    assert "refused" in completed.stderr and "mailbox" in completed.stderr


def test_compare_fan_out_covers_installed_brokers():
    flags = ["--load", "fan-out", "--connections", 20, "--repeat", 1, "--duration", "10ms", "--json"]
    result = json.loads(run("throng-load", "compare", "relay", *flags).stdout)
    assert "throng" in {row["name"] for row in result["rows"]}, result["skipped"]
    assert {row["name"] for row in result["rows"]} | set(result["skipped"]) == {"throng", "mosquitto", "nats-server"}
    assert all(row["messages_per_server_cpu_second"] > 0 for row in result["rows"])


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--filters 2", "need --subscribers"),
        ("--subscribers 5 --filters 6", "lower --filters"),
        ("--subscribers 5 --clients 4", "raise --clients"),
        ("--subscribers 5 --size 8", "at least 16"),
        ("--subscribers 5 --scenario 2", "cannot be combined with --scenario"),
        ("--subscribers 5 --stalled 1", "--transport tcp"),
    ],
)
def test_usage_errors_report_cause(flags, expected_error):
    assert expected_error in run("throng-load", "run", *flags.split(), code=2).stderr
