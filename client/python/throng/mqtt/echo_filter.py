"""Detects the bridge's own publications when an MQTT 3.1.1 broker without the bridge flag echoes them."""

import hashlib

MAX_EXPECTED_ECHOES = 65536


class EchoFilter:
    """Counts expected echoes by a digest of topic and payload. Above MAX_EXPECTED_ECHOES, the oldest is evicted."""

    def __init__(self) -> None:
        self._expected_counts: dict[bytes, int] = {}  # oldest first

    @staticmethod
    def _compute_digest(topic: str, payload: bytes) -> bytes:
        return hashlib.blake2b(topic.encode() + b"\0" + payload, digest_size=16).digest()

    def expect_echo(self, topic: str, payload: bytes) -> None:
        """Records that the bridge has published `payload` under the broker's `topic`."""
        digest = self._compute_digest(topic, payload)
        self._expected_counts[digest] = self._expected_counts.get(digest, 0) + 1
        if len(self._expected_counts) > MAX_EXPECTED_ECHOES:
            del self._expected_counts[next(iter(self._expected_counts))]

    def consume_echo(self, topic: str, payload: bytes) -> bool:
        """Returns whether `topic` and `payload` match an expected echo, and if so removes that one."""
        digest = self._compute_digest(topic, payload)
        if digest not in self._expected_counts:
            return False
        self._expected_counts[digest] -= 1
        if self._expected_counts[digest] == 0:
            del self._expected_counts[digest]
        return True
