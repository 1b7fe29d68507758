"""Generates traffic that fills the relay's queues or that it rejects."""

import socket
import struct

from harness import DEFAULT_TIMEOUT
from peer_records import Kind

MAX_SIZE_PAYLOAD = bytes(32768)


def fill_send_queues(sender, receivers):
    """Sends until each receiver has had messages refused. Returns the ids sent to each, and the notices."""
    ids, notices, full = {receiver: [] for receiver in receivers}, {}, set()
    for first in range(0, 20000, 16):
        if len(full) == len(receivers):
            break
        receiver = receivers[first // 16 % len(receivers)]
        for number in range(first, first + 16):
            sender.send(receiver, MAX_SIZE_PAYLOAD, id=number)
        ids[receiver] += range(first, first + 16)
        sender.sync()
        while sender.queues[Kind.NOTICE]:
            number, notices[number] = sender.receive_notice()
            full.add(receivers[number // 16 % len(receivers)])
    assert len(full) == len(receivers)
    return ids, notices


def send_invalid_hellos(relay, count, version):
    """Sends HELLOs that the relay cannot read, a few at a time, and waits for each REJECT."""
    head = struct.pack(">BBHIQ", 1, version, 496, 0, 0) + bytes(16)
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.connect(("127.0.0.1", relay.port))
        client.settimeout(DEFAULT_TIMEOUT)
        for first in range(0, count, 25):
            for number in range(first, first + 25):  # each differs, since copies of one HELLO may share an answer
                client.send(head + struct.pack(">I", number) + b"\x09" * 476)
            assert {client.recv(100)[0] for _ in range(25)} == {4}
