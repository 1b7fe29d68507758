"""Running clients restore their state after the relay's store is replaced by an older backup."""

import asyncio
import subprocess

import pytest
from devices import Device
from programs import run
from python_package import async_test, throng

pytestmark = pytest.mark.lmdb_only


def restore_backup(relay, backup_path):
    relay.stop()
    backup_path.replace(relay.dir / "store.mdb")
    relay.start()


@pytest.mark.parametrize("transport", [[], ["--udp"]], ids=["tcp", "udp"])
def test_subscription_reader_and_series_survive_restored_backup(relay, spawn, tmp_path, transport):
    alice, bob = relay.enroll("alice"), relay.enroll("bob")
    relay.throngd("backup", "-o", tmp_path / "backup")
    subscriber = spawn("throng", "-p", bob, *transport, "subscribe", "a", "b", "--keep")
    subscriber.wait_for_stderr("subscribed\n")
    publisher = spawn("throng", "-p", alice, *transport, "publish", "a", stdin=subprocess.PIPE, bufsize=0)
    with publisher.popen.stdin as lines:
        lines.write(b"1\n2\n")
        subscriber.wait_for_lines(2)
        restore_backup(relay, tmp_path / "backup")
        subscriber.wait_for_stderr("subscribed\n", 2)
        lines.write(b"3\n4\n")
    publisher.wait()
    assert subscriber.wait_for_lines(4)[-2:] == ["3", "4"]


@pytest.mark.release_only  # After a fault LMDB's memory is abandoned, which a leak check would report.
def test_subscription_survives_corrupt_store_until_backup_is_restored(relay, spawn, tmp_path):
    alice, bob = relay.enroll("alice"), relay.enroll("bob")
    relay.throngd("backup", "-o", tmp_path / "backup")
    subscriber = spawn("throng", "-p", bob, "subscribe", "a", "--keep")
    subscriber.wait_for_stderr("subscribed\n")
    relay.stop()
    store_path = relay.dir / "store.mdb"
    store_path.write_bytes(bytes(store_path.stat().st_size))
    relay.start()
    subscriber.wait_for_stderr("not reading kept messages")
    restore_backup(relay, tmp_path / "backup")
    subscriber.wait_for_stderr("subscribed\n", 2)
    run("throng", "-p", alice, "publish", "a", "after")
    assert subscriber.wait_for_lines(1) == ["after"]


def test_subscription_is_restored_when_only_the_store_node_restarts(cluster, spawn, tmp_path):
    cluster.add_nats()
    cluster.add_node({"backplane.store": "true"})
    cluster.add_nodes(1)
    store_node, edge_node = (node.relay for node in cluster.nodes)
    alice, bob = store_node.enroll("alice"), store_node.enroll("bob")
    store_node.throngd("backup", "-o", tmp_path / "backup")
    subscriber = spawn("throng", "-p", bob, "--relay", edge_node.address, "subscribe", "a", "--keep")
    subscriber.wait_for_stderr("subscribed\n")
    run("throng", "-p", alice, "--relay", store_node.address, "publish", "a", "before")
    subscriber.wait_for_lines(1)
    restore_backup(store_node, tmp_path / "backup")
    subscriber.wait_for_stderr("subscribed\n", 2)
    run("throng", "-p", alice, "--relay", store_node.address, "publish", "a", "after")
    assert subscriber.wait_for_lines(2)[-1] == "after"
    assert "; reconnecting" not in subscriber.stderr


def test_device_restores_its_subscriptions_in_a_new_session(relay, spawn, tmp_path):
    alice, profile = relay.enroll("alice"), relay.enroll("meter")
    relay.throngd("backup", "-o", tmp_path / "backup")
    meter = Device(spawn, profile, "alice", "--subscribe", "a", "--subscribe", "b")
    meter.wake("before")
    restore_backup(relay, tmp_path / "backup")
    meter.wake("after")
    for topic in ("a", "b"):
        run("throng", "-p", alice, "publish", topic, f"on {topic}")
    meter.wake("reads mail")
    assert meter.process.lines == ["on a", "on b"]
    meter.finish()


@pytest.mark.release_only
@async_test
async def test_python_client_restores_only_subscriptions_that_it_has_not_ended(relay, tmp_path):
    bob = relay.enroll("bob")
    relay.throngd("backup", "-o", tmp_path / "backup")
    async with throng.connect(bob, port=0) as client:
        await client.subscribe("ended", keep=True)
        await client.subscribe("active", keep=True)
        await client.unsubscribe("ended", keep=True)
        await asyncio.to_thread(restore_backup, relay, tmp_path / "backup")
        while (await client.publish("active", "x")).stored == 0:
            pass
        assert (await client.publish("ended", "x")).stored == 0
        assert (await client.receive()).topic == "active"
