"""A starting node admits nobody until it has the revocations and renewals of its peers and of the store."""

import signal
import time

import pytest
from cluster import connect_when_admitted
from harness import reserve_port, wait_for
from peer import Profile, assert_message_delivered, expect_refusal
from peer_records import Notice

STORE_OFF = {"store.enabled": "off"}


def assert_may_not_send(sender, receiver):
    sender.send(receiver, b"", id=1)
    assert sender.receive_notice() == (1, Notice.NOT_ALLOWED)


@pytest.mark.slow
def test_node_without_nats_is_busy_until_revocations_sync(cluster):
    (nats,) = cluster.add_nats()
    first, second = cluster.add_node(), cluster.add_node({"backplane.timeout": "1s"}, start=False)
    first.profile("eve")
    first.relay.throngd("revoke", "eve")
    nats.kill()
    second.relay.start(wait_for_admission=False)
    deadline = time.monotonic() + 2  # twice its backplane.timeout

    def is_still_busy_at_deadline():
        for transport in ("tcp", "udp", "gateway"):
            with expect_refusal("busy"):
                second.connect("eve", transport)
        return time.monotonic() > deadline

    wait_for(is_still_busy_at_deadline)
    assert "starting: waiting for NATS" in second.relay.get("/healthz")
    first.relay.stop()  # so that its delay in reconnecting does not count against that short timeout
    second.relay.process.freeze()
    nats.start()
    first.relay.start(wait_for_admission=False).wait_for_metric("throng_backplane_up", 1)
    second.relay.process.signal(signal.SIGCONT)
    with expect_refusal("revoked"):
        connect_when_admitted(second, "eve")


@pytest.mark.slow
def test_single_node_waits_for_peers_then_serves_saved_state(cluster):
    cluster.add_nats()
    first, second = cluster.add_node(), cluster.add_node({"backplane.timeout": "30s"}, start=False)
    first.profile("eve")
    first.relay.throngd("revoke", "eve")
    first.relay.process.freeze()
    second.relay.start(wait_for_admission=False)
    second.relay.wait_for(lambda: "waiting for other nodes" in second.relay.get("/healthz"))
    with expect_refusal("busy"):
        second.connect("eve")
    first.relay.process.signal(signal.SIGCONT)
    with expect_refusal("revoked"):
        connect_when_admitted(second, "eve")

    first.relay.stop()
    second.relay.configure({"backplane.timeout": "1s"})
    second.relay.restart()
    with expect_refusal("revoked"):
        second.connect("eve")
    assert_message_delivered(second.connect("alice"), second.connect("bob"))


@pytest.mark.threads
@pytest.mark.parametrize("settings", [{"backplane.store": "true"}, STORE_OFF], ids=["store", "store_off"])
def test_starting_node_never_grants_rights_removed_by_renewal(cluster, tmp_path, settings):
    cluster.add_nats()
    first = cluster.add_node(settings, start=False)
    first.relay.start(wait_for_admission=False)
    names = "".join(f"meter-{number}\n" for number in range(3000))
    first.relay.throngd("enroll", "--batch", "-", "-o", tmp_path / "profiles", input=names)
    expired_profile = first.enroll("lapsed", "--expires", "1s")
    first.relay.throngd("renew", "--all")
    first.relay.throngd("renew", "meter-7", "--send-to", "ingest")
    carol = connect_when_admitted(first, "carol")
    wait_for(lambda: time.time() > expired_profile.expires_s)

    second = cluster.add_node({**settings, "backplane.store": None}, start=False)
    second.relay.start(wait_for_admission=False)
    meter = connect_when_admitted(second, Profile(tmp_path / "profiles/meter-7.profile"))
    assert_may_not_send(meter, carol)
    assert second.relay.metric("throng_renewed_credentials") == 3001
    second.connect(expired_profile)


@pytest.mark.slow
def test_healed_partition_merges_renewals_and_revocations_without_store(cluster):
    (nats,) = cluster.add_nats()
    first, second = cluster.add_nodes(2, STORE_OFF)
    first.profile("alice"), first.profile("eve"), second.profile("bob")
    alice, eve, bob = second.connect("alice", "gateway"), second.connect("eve"), first.connect("bob")
    nats.kill()
    first.relay.wait_for_metric("throng_backplane_nodes", 1)
    first.relay.throngd("renew", "alice", "--send-to", "ingest")
    second.relay.throngd("renew", "bob", "--send-to", "ingest")
    first.relay.throngd("revoke", "eve")
    nats.start()
    eve.expect_close("revoked")
    for node in (first, second):
        node.relay.wait_for_metric("throng_renewed_credentials", 2)

    def is_forbidden(session):
        session.send(session.address_of("nobody"), b"", id=1)
        return session.receive_notice() == (1, Notice.NOT_ALLOWED)

    wait_for(lambda: is_forbidden(alice) and is_forbidden(bob))


@pytest.mark.slow
def test_single_node_waits_for_postgres_and_merges_revocations_and_renewals(cluster, postgres, tmp_path):
    cluster.add_nats()
    settings = {"store.url": postgres.new_database(), "backplane.timeout": "1s"}
    first, second = cluster.add_node(settings), cluster.add_node(settings, start=False)
    for name in ("eve", "meter", "carol"):
        first.profile(name)
    first.relay.throngd("renew", "meter", "--send-to", "ingest")
    lines = "".join(f"default gone-{number} 1\n" for number in range(3000))  # more than one request holds
    (first.relay.dir / "revoked").write_text(f"format 1\n{lines}end\n")
    first.relay.throngd("revoke", "eve")
    first.relay.stop()

    second.relay.start("--set", f"store.url=postgresql://throng@127.0.0.1:{reserve_port()}/x", wait_for_admission=False)
    second.relay.wait_for(lambda: "starting: waiting for the store" in second.relay.get("/healthz"))
    with expect_refusal("busy"):
        second.connect("eve")
    second.relay.restart(wait_for_admission=False)
    with expect_refusal("revoked"):
        connect_when_admitted(second, "eve")
    assert second.relay.metric("throng_revoked_names") == 3001
    assert_may_not_send(second.connect("meter"), second.connect("carol"))


@pytest.mark.slow
def test_removed_revocations_return_unless_store_copy_is_replaced(cluster, postgres):
    cluster.add_nats()
    node = cluster.add_node({"store.url": postgres.new_database(), "backplane.timeout": "600ms"})
    node.profile("eve")
    node.relay.throngd("revoke", "eve")
    for flags, expected_count in (([], 1), (["--set", "store.replace_revocations=on"], 0)):
        node.relay.stop()
        (node.relay.dir / "revoked").write_text("format 1\nend\n")
        node.relay.throngd("accept-loss", "revoked")
        assert node.relay.start(*flags).metric("throng_revoked_names") == expected_count
    node.relay.restart()
    node.connect("eve")
