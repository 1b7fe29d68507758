"""Nodes of the last release are upgraded together."""

import pytest
from programs import BUILD, run

pytestmark = pytest.mark.slow


def test_mixed_releases_do_not_peer_and_full_upgrade_preserves_data(cluster, released):
    cluster.add_nats()
    store_node, other = (
        cluster.add_node({"backplane.store": has_store}, build=released).relay for has_store in ("true", "false")
    )
    cluster.wait_until_joined()
    alice, bob = (["-p", store_node.enroll(name), "--relay", other.address] for name in ("alice", "bob"))
    run(released / "bin/throng", *alice, "put", "key", "value")
    run(released / "bin/throng", *alice, "send", "bob", "stored", "--keep")

    other.program = BUILD / "bin/throngd"
    other.restart()
    other.wait_for(lambda: other.metric("throng_backplane_packets_refused_total") >= 2)
    assert other.metric("throng_backplane_nodes") == 1

    store_node.program = BUILD / "bin/throngd"
    store_node.restart()
    cluster.wait_until_joined()
    assert run("throng", *alice, "get", "key").stdout == "value"
    assert run("throng", *bob, "listen", "--count", 1).stdout == "stored\n"
