"""Topic administration: rights in enroll, and listing, removing and backing up subscriptions and retained values."""

import json

import pytest
from peer_topics import KEEP, NOT_OWN, RETAIN, Status, connect_topic_client
from programs import run

OK = Status.OK


def list_rows(relay, *arguments, keys):
    lines = relay.throngd(*arguments, "--json").stdout.splitlines()
    return sorted(tuple(map(json.loads(line).get, keys.split())) for line in lines)


@pytest.mark.store
def test_durable_subscriptions_are_listed_and_removed(clients):
    relay, special_filter = clients.relay, 'site/"é\\ %s/#'
    alice, bob = connect_topic_client(clients, "alice"), connect_topic_client(clients, "bob")
    other_group_client = connect_topic_client(clients, clients.enroll("bob", "--group", "other"))
    assert {subscriber.subscribe("a", KEEP) for subscriber in (alice, bob, other_group_client)} == {OK}
    assert [
        bob.subscribe("a", KEEP, port=7, flags=NOT_OWN),
        bob.subscribe(special_filter, KEEP),
        bob.subscribe("live"),
    ] == [OK] * 3
    assert list_rows(relay, "subscriptions", keys="group name port filter not_own") == [
        ("default", "alice", 0, "a", False),
        ("default", "bob", 0, "a", False),
        ("default", "bob", 0, special_filter, False),
        ("default", "bob", 7, "a", True),
        ("other", "bob", 0, "a", False),
    ]
    assert list_rows(relay, "subscriptions", "a", "--name", "Bob", "--group", "default", keys="port") == [(0,), (7,)]
    assert relay.throngd("subscriptions", special_filter).stdout.splitlines()[1].split(None, 2) == [
        "bob:0",
        "default",
        special_filter,
    ]
    assert alice.publish("a") == (OK, 3, 0)

    assert "removed 2 kept" in relay.throngd("subscriptions", "a", "--name", "bob", "--remove").stderr
    assert alice.publish("a") == (OK, 1, 0)
    assert bob.drain_topic_names() == ["a"]
    assert "removed 1 kept" in relay.throngd("subscriptions", "--name", "bob", "--remove").stderr
    relay.stop()
    assert list_rows(relay, "subscriptions", keys="group name") == [("default", "alice"), ("other", "bob")]
    assert "running" in relay.throngd("subscriptions", "--name", "alice", "--remove", code=1).stderr


@pytest.mark.store
def test_retained_values_are_listed_and_removal_frees_quota(make_clients):
    clients = make_clients({"topics.retained_values": 300})
    relay, alice = clients.relay, connect_topic_client(clients, "alice")
    names = [f"site/{number % 2}/{number:03}" for number in range(300)]  # more than a page of the listing
    for name in names:
        alice.send_publish(name, b"secret", RETAIN)
    assert {alice.receive_published().status for _ in names} == {OK}
    assert (
        connect_topic_client(clients, clients.enroll("eve", "--group", "other"))
        .publish("site/1/x", b"1", RETAIN)
        .status
        == OK
    )
    assert list_rows(relay, "retained", keys="topic publisher bytes") == [(name, "alice", 6) for name in sorted(names)]
    table = relay.throngd("retained", "+/+/007").stdout
    assert table.splitlines()[1].endswith(" 6 site/1/007") and "secret" not in table
    assert alice.publish("more", b"1", RETAIN).status == Status.RETAINED_FULL

    assert "removed 150 retained values" in relay.throngd("retained", "site/1/#", "--remove").stderr
    assert [value.topic for value in alice.fetch("#")[0]] == names[::2]
    assert alice.publish("more", b"1", RETAIN).status == OK
    assert list_rows(relay, "retained", "--group", "other", keys="topic") == [("site/1/x",)]
    assert "found no retained value" in relay.throngd("retained", "site/1/#").stderr


def test_usage_errors_report_cause(relay, tmp_path):
    enroll = ["enroll", "bob", "-o", tmp_path / "bob.profile"]
    for arguments, cause in (
        (["subscriptions", "--remove"], "needs --name"),
        (["retained", "--remove"], "needs a filter"),
        (["retained", "a/#/b"], "# before its last level"),
        ([*enroll, "--publish", "a+"], "--publish"),
        ([*enroll, "--subscribe", ""], "--subscribe"),
    ):
        assert cause in relay.throngd(*arguments, code=2).stderr
    oversized_flags = [word for letter in "abcdefgh" for word in ("--publish", letter * 400)]
    assert "do not fit in a credential" in relay.throngd(*enroll, *oversized_flags, code=1).stderr
    assert not (tmp_path / "bob.profile").exists()


@pytest.mark.parametrize(
    ("flags", "publish", "subscribe"),
    [
        ([], ["%n/#"], ["%n/#"]),
        (["--send-to", "office"], ["%n/#"], ["%n/#"]),
        (["--publish", "readings/%n", "--publish", "é/+"], ["readings/%n", "é/+"], []),
        (["--send-to", "office", "--subscribe", "$presence/#"], [], ["$presence/#"]),
    ],
)
def test_inspect_shows_enrolled_topic_rights(make_relay, flags, publish, subscribe):
    profile = make_relay(start=False).enroll("meter", *flags, broad_rights=False)
    inspected = json.loads(run("throngd", "inspect", profile, "--json").stdout)
    assert (inspected["publish"], inspected["subscribe"]) == (publish, subscribe)


def test_backpressure_right_survives_renewal_until_it_is_removed(make_relay):
    relay = make_relay(start=False)
    profile = relay.enroll("collector", "--backpressure")
    assert json.loads(run("throngd", "inspect", profile, "--json").stdout)["backpressure"] is True
    relay.throngd("renew", "collector")
    assert json.loads(relay.throngd("clients", "--json").stdout)["backpressure"] is True
    relay.throngd("renew", "collector", "--no-backpressure")
    assert json.loads(relay.throngd("clients", "--json").stdout)["backpressure"] is False


def test_backup_verifies_and_restores_retained_values_and_durable_subscriptions(clients, tmp_path):
    relay, alice = clients.relay, connect_topic_client(clients, "alice")
    assert {alice.publish(name, b"1", RETAIN).status for name in ("tariff/day", "tariff/night")} == {OK}
    assert alice.subscribe("orders/+", KEEP) == OK
    copy, store = tmp_path / "copy.mdb", relay.dir / "store.mdb"
    assert "retained values: 2, kept subscriptions: 1" in relay.throngd("backup", "-o", copy).stderr
    relay.stop()
    store.write_bytes(copy.read_bytes().replace(b"tariff/day", b"tariff/dax").replace(b"orders/+", b"ordert/+"))
    assert "2 of its 3 entries are corrupt" in relay.throngd("backup", "-o", tmp_path / "bad.mdb", code=1).stderr
    store.write_bytes(copy.read_bytes())
    relay.start()
    alice = connect_topic_client(clients, "alice")
    assert (len(alice.fetch("tariff/+")[0]), alice.publish("orders/1")) == (2, (OK, 1, 0))
