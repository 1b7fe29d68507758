"""Real nats-server processes, and nodes that share them."""

import os
import shutil
import socket
import threading
import time

from harness import Process, Relay, reserve_port, wait_for
from peer import Clients, Refused
from programs import BUILD

NATS_SERVER = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")
LONG_TIMEOUTS = {"20s", "30s", "60s", "1m"}


def connect_when_admitted(node, identity, **options):
    """Connects to `node`, retrying while it responds `busy`. Returns the session, or raises peer.Refused."""

    def try_connect():
        try:
            return node.connect(identity, **options)
        except Refused as refusal:
            if refusal.reason != "busy":
                raise
            node.links.pop().socket.close()

    return wait_for(try_connect, "a response other than busy")


class NatsServer:
    def __init__(self, work_directory, *flags):
        self.work_directory, self.flags, self.port, self.process = work_directory, list(flags), reserve_port(), None
        self.url = f"nats://127.0.0.1:{self.port}"

    def start(self):
        self.process = Process(self.work_directory, [NATS_SERVER, "-a", "127.0.0.1", "-p", self.port, *self.flags])
        self.process.wait_for_stderr("Server is ready")
        return self

    def kill(self):
        self.process.kill()


class NatsTap:
    """A NATS client that records everything that is published, and can publish."""

    def __init__(self, nats):
        self.socket = socket.create_connection(("127.0.0.1", nats.port))
        self.reader, self.captured = self.socket.makefile("rb"), []
        self.socket.sendall(b'CONNECT {"verbose":false,"echo":false,"protocol":1}\r\nSUB > 1\r\nPING\r\n')
        while self.reader.readline() != b"PONG\r\n":
            pass
        self.thread = threading.Thread(target=self.record)
        self.thread.start()

    def record(self):
        for line in self.reader:
            if line.startswith(b"MSG "):
                self.captured.append((line.split()[1], self.reader.read(int(line.split()[-1]) + 2)[:-2]))

    def stop_recording(self):
        self.socket.sendall(b"UNSUB 1\r\n")

    def publish(self, subject, payload):
        self.socket.sendall(b"PUB %s %d\r\n%s\r\n" % (subject, len(payload), payload))

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.reader.close()
        self.socket.close()


class Cluster:
    """NATS servers and nodes. Each node is a peer.Clients whose relay has the first node's keys."""

    def __init__(self, work_directory, cleanup, store_url=None):
        self.store_url = store_url
        self.work_directory, self.cleanup, self.servers, self.nodes, self.profiles = work_directory, cleanup, [], [], {}

    def add_nats(self, count=1, *flags):
        routes = [f"nats://127.0.0.1:{reserve_port()}" for _ in range(count)]
        for route in routes:
            others = ",".join(other for other in routes if other != route)
            cluster_flags = ["--cluster_name", "test", "--cluster", route, "--routes", others] if others else []
            self.servers.append(NatsServer(self.work_directory, *cluster_flags, *flags).start())
            self.cleanup.callback(self.servers[-1].kill)
        return self.servers

    def make_relay(self, directory_name, settings, build=BUILD):
        """Returns a Relay, not yet started, that has the keys of the first node."""
        urls = ",".join(server.url for server in self.servers)
        settings = {"backplane.url": urls, "store.url": self.store_url, **(settings or {})}
        relay = Relay(self.work_directory / directory_name, settings, build)
        if self.nodes:
            for name in ("relay.key", "relay.pub", "authority.key", "authorities", "backplane.key", "store.key"):
                shutil.copy(self.nodes[0].relay.dir / name, relay.dir / name)
        self.cleanup.callback(lambda: relay.process and relay.stop())
        return relay

    def start_relay(self, relay):
        """Starts `relay`. A first node gets a temporary peer, so that it does not wait out a long timeout."""
        if (
            any(node.relay.process for node in self.nodes)
            or relay.settings.get("backplane.timeout") not in LONG_TIMEOUTS
        ):
            return relay.start()
        backplane = {name: value for name, value in relay.settings.items() if name.startswith("backplane.")}
        overrides = {"backplane.timeout": "2s", "backplane.store": None, "store.url": None, "store.enabled": "off"}
        seed = self.make_relay(f"seed-{time.monotonic_ns()}", {**backplane, **overrides}).start()
        relay.start()
        seed.stop()
        relay.wait_for_metric("throng_backplane_nodes", 1)
        return relay

    def add_node(self, settings=None, start=True, build=BUILD):
        relay = self.make_relay(f"member{len(self.nodes) + 1}", settings, build)
        node = Clients(relay)
        node.profiles = self.profiles
        self.nodes.append(node)
        self.cleanup.callback(node.close)
        if start:
            self.start_relay(relay)
        return node

    def add_nodes(self, count, settings=None):
        for _ in range(count):
            self.add_node(settings)
        self.wait_until_joined()
        return self.nodes

    def wait_until_joined(self):
        running = [node.relay for node in self.nodes if node.relay.process]
        for relay in running:
            relay.wait_for_metric("throng_backplane_nodes", len(running))
            relay.wait_for_metric("throng_backplane_up", 1)

    def start_tap(self):
        tap = NatsTap(self.servers[0])
        self.cleanup.callback(tap.close)
        return tap
