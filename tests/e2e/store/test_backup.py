"""throngd backup --all and throngd restore."""

import os
import random
import re
import shutil
import signal
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from programs import build_command, run


def run_client(profile, *arguments, code=0, **options):
    return run("throng", "-p", profile, *arguments, code=code, **options)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != "lock"}


def run_traced(tmp_path, strace_options, *arguments):
    """Runs throngd under strace, and returns its exit code and the trace."""
    trace = tmp_path / "trace"
    if shutil.which("strace") is None or subprocess.run(["strace", "-o", trace, "true"]).returncode != 0:
        pytest.skip("needs strace")
    argv = ["strace", "-y", "-o", trace, *strace_options, *build_command("throngd", *arguments)]
    return subprocess.run(argv, capture_output=True).returncode, trace.read_text()


class Fleet:
    """A running relay with a value, a stored message, a revoked client and a client whose rights were narrowed."""

    def __init__(self, relay):
        self.relay, self.archive = relay, relay.work_directory / "backup.tar"
        self.alice, self.bob, self.eve, self.meter = map(relay.enroll, ("alice", "bob", "eve", "meter"))
        relay.wait_for_metric("throng_store_serving", 1)
        run_client(self.alice, "put", "key", "value")
        run_client(self.alice, "send", "bob", "hello", "--keep")
        relay.throngd("revoke", "eve")
        relay.throngd("renew", "meter", "--store", "none")

    def write_backup(self, **options):
        self.relay.throngd("backup", "--all", "-o", self.archive, **options)

    def restore_backup(self, *flags, **options):
        return self.relay.throngd("restore", self.archive, *flags, **options).stderr

    def assert_state_is_served(self):
        self.relay.wait_for_metric("throng_store_serving", 1)
        assert run_client(self.alice, "get", "key").stdout == "value"
        assert run_client(self.bob, "listen", "--count", 1).stdout == "hello\n"
        assert "revoked" in run_client(self.eve, "get", "key", code=1).stderr
        run_client(self.meter, "put", "key", "value", code=1)
        assert "meter" in self.relay.throngd("clients").stdout


@pytest.fixture
def fleet(relay):
    return Fleet(relay)


@pytest.mark.store
@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_restore_rebuilds_lost_relay(fleet, store_url, is_running):
    relay = fleet.relay
    if not is_running:
        relay.stop()
    fleet.write_backup()
    if is_running:
        relay.kill()
    shutil.rmtree(relay.dir)
    url = store_url()
    flags = ["--set", f"store.url={url}"] if url else []
    fleet.restore_backup(*flags)
    assert relay.dir.stat().st_mode & 0o777 == 0o700
    relay.start(*flags)
    fleet.assert_state_is_served()


def test_postgres_backup_spans_commits_and_restores_to_either_engine(make_relay, postgres):
    fleet = Fleet(make_relay({"store.url": postgres.new_database()}))
    relay, lines = fleet.relay, [f"{number:030000}" for number in range(200)]
    carol = relay.enroll("carol")
    run_client(fleet.alice, "send", "carol", "--keep", input="".join(f"{line}\n" for line in lines))
    fleet.write_backup()
    relay.stop()
    assert "kept the store in PostgreSQL" in fleet.restore_backup()
    shutil.rmtree(relay.dir)
    fleet.restore_backup("--set", "store.url=")
    relay.start("--set", "store.url=")
    assert run_client(carol, "listen", "--count", len(lines)).stdout.splitlines() == lines


def test_archive_is_private_tar_without_authority_or_ticket_keys(fleet, tmp_path):
    relay = fleet.relay
    for kind in ("authority", "relay-key", "ticket-key"):
        relay.throngd("rotate", kind)
    (relay.dir / "nats.password").write_text("secret\n")
    relay.configure({"backplane.password_file": "nats.password"})
    fleet.write_backup()
    assert fleet.archive.stat().st_mode & 0o777 == 0o600
    with tarfile.open(fleet.archive) as archive:
        archive.extractall(tmp_path / "members")
        names = set(archive.getnames())
    assert names >= {"relay.key.1", "store.key", "backplane.key", "nats.password", "register.db", "seen.db"}
    assert not [name for name in names if name.startswith(("authority.key", "ticket"))]
    subprocess.run(["sha256sum", "--quiet", "--check", "SHA256SUMS"], cwd=tmp_path / "members", check=True)
    assert "already exists" in relay.throngd("backup", "--all", "-o", fleet.archive, code=1).stderr


def test_restore_keeps_newer_revocations_rights_keys_and_data(fleet):
    relay = fleet.relay
    mallory, sensor = relay.enroll("mallory"), relay.enroll("sensor")
    relay.throngd("renew", "sensor")
    fleet.write_backup()
    relay.throngd("revoke", "mallory")
    relay.throngd("renew", "sensor", "--store", "none")
    relay.enroll("late")
    run_client(fleet.alice, "put", "later", "value")
    assert "stop it first" in fleet.restore_backup(code=1)

    for flags in ([], ["--replace-store"]):
        relay.stop()
        assert ("moved the previous store.mdb" if flags else "add --replace-store") in fleet.restore_backup(*flags)
        relay.start()
        assert "revoked" in run_client(mallory, "get", "key", code=1).stderr
        run_client(sensor, "put", "key", "value", code=1)
        run_client(fleet.alice, "get", "later", code=1 if flags else 0)
        assert "late" in relay.throngd("clients").stdout
    assert len(list(relay.dir.glob("replaced.*/store.mdb"))) == 1
    fleet.assert_state_is_served()


@pytest.mark.store
def test_restore_keeps_drained_store(relay, tmp_path):
    alice, bob = relay.enroll("alice"), relay.enroll("bob")
    relay.wait_for_metric("throng_store_serving", 1)
    run_client(alice, "send", "bob", "first", "--keep")
    relay.throngd("backup", "--all", "-o", tmp_path / "backup.tar")
    assert run_client(bob, "listen", "--count", 1).stdout == "first\n"
    relay.stop()
    (relay.dir / "register.db").unlink()
    assert "which may be newer" in relay.throngd("restore", tmp_path / "backup.tar").stderr
    relay.start().wait_for_metric("throng_store_serving", 1)
    run_client(alice, "send", "bob", "second", "--keep")
    assert run_client(bob, "listen", "--count", 1).stdout == "second\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_reads_postgres_password_as_directory_owner(make_relay, postgres, tmp_path):
    relay = make_relay({"store.url": postgres.new_database(), "store.password_file": "secrets/password"}, start=False)
    with tempfile.TemporaryDirectory() as directory:  # the owner cannot traverse tmp_path
        shutil.copytree(relay.dir, directory, dirs_exist_ok=True)
        subprocess.run(["chown", "-R", "65534:65534", directory], check=True)
        Path(directory, "secrets").mkdir(0o700)
        Path(directory, "secrets/password").write_text("secret\n")
        for arguments in (["backup", "--all", "-o", tmp_path / "backup.tar"], ["mailboxes"]):
            assert "password: Permission denied" in run("throngd", *arguments, "--dir", directory, code=1).stderr


def test_restore_does_not_bring_back_retired_keys(fleet):
    relay = fleet.relay
    for kind in ("authority", "relay-key"):
        relay.throngd("rotate", kind)
    fleet.write_backup()
    relay.stop()
    for kind in ("authority", "relay-key"):
        relay.throngd("retire", kind, "--force")
    fleet.restore_backup()
    assert "authorities: 1, relay keys: 1" in relay.throngd("check").stdout


def test_restore_repairs_rolled_back_and_corrupt_files(fleet):
    fleet.write_backup()
    fleet.relay.stop()
    (fleet.relay.dir / "revoked").write_text("format 1\n")
    assert "repair it or move it away" in fleet.restore_backup(code=1)
    (fleet.relay.dir / "revoked").write_text("format 1\nend\n")
    assert "has not finished" in fleet.relay.throngd("serve", code=1).stderr
    for name in ("store.mdb", "renewals", "register.db"):
        (fleet.relay.dir / name).write_bytes(bytes(range(256)) * 64)
    fleet.restore_backup()
    fleet.relay.start()
    fleet.assert_state_is_served()


@pytest.mark.parametrize("surviving_file", ["manifest", "store.mdb"])
def test_backup_older_than_lost_revocations_does_not_start(fleet, surviving_file):
    relay = fleet.relay
    fleet.write_backup()
    relay.throngd("revoke", "bob")
    relay.stop()
    for path in relay.dir.iterdir():
        if path.name != surviving_file:
            path.unlink()
    assert "accept-loss revoked" in fleet.restore_backup("--replace-store", code=1)
    assert "revoked is older" in relay.throngd("serve", code=1).stderr


def test_backup_refuses_relay_with_lost_state(fleet):
    fleet.relay.stop()
    (fleet.relay.dir / "renewals").unlink()
    fleet.write_backup(code=1)
    assert not fleet.archive.exists()


def test_restore_rejects_invalid_archive_without_changes(fleet, make_relay):
    fleet.write_backup()
    fleet.relay.stop()
    other_relay = make_relay(start=False)
    assert "another relay" in other_relay.throngd("restore", fleet.archive, code=1).stderr
    (fleet.relay.dir / "store.mdb").unlink()
    before, content, rng = read_files(fleet.relay.dir), fleet.archive.read_bytes(), random.Random(1)
    offsets = [0, 512, 600, 1024, 1150, len(content) - 1100, len(content) - 1, *rng.sample(range(len(content)), 8)]
    for offset in offsets:
        for invalid in (content[:offset], content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]):
            fleet.archive.write_bytes(invalid)
            assert "nothing was restored" in fleet.restore_backup(code=1)
    assert read_files(fleet.relay.dir) == before


@pytest.mark.slow
@pytest.mark.release_only
def test_restore_killed_halfway_blocks_start_and_can_be_repeated(fleet, tmp_path):
    relay = fleet.relay
    fleet.write_backup()
    relay.stop()
    for sync_index in range(1, 200, 2):
        shutil.rmtree(relay.dir)
        injection = ["-e", "trace=fsync", "-e", f"inject=fsync:signal=KILL:when={sync_index}"]
        code, _ = run_traced(tmp_path, injection, "restore", fleet.archive, "--dir", relay.dir)
        if code == 0:
            break
        assert code == -signal.SIGKILL
        is_complete = (relay.dir / "store.mdb").exists()
        relay.throngd("check", code=None if is_complete else 1)
        fleet.restore_backup()
        assert "revoked names: 1" in relay.throngd("check").stdout
    assert code == 0 and sync_index > 20
    relay.start()
    fleet.assert_state_is_served()


def test_backup_and_restore_with_separate_state_directory(make_relay, tmp_path):
    relay, state, archive = make_relay(start=False), tmp_path / "state", tmp_path / "backup.tar"
    environment = {**os.environ, "THRONGD_STATE": str(state)}
    relay.enroll("eve")
    relay.throngd("revoke", "eve")
    state.mkdir()
    relay.throngd("enroll", "mallory", "-o", tmp_path / "mallory", env=environment)
    relay.throngd("revoke", "mallory", env=environment)
    relay.throngd("backup", "--all", "-o", archive, env=environment)
    keys = read_files(relay.dir)
    shutil.rmtree(state)
    relay.throngd("restore", archive, env=environment)
    assert read_files(relay.dir) == keys
    assert "revoked names: 2" in relay.throngd("check", env=environment).stdout
    assert "mallory" in relay.throngd("clients", env=environment).stdout
    run("throngd", "restore", archive, "--dir", tmp_path / "single")
    assert "revoked names: 2" in run("throngd", "check", "--dir", tmp_path / "single").stdout


@pytest.mark.release_only
def test_commands_sync_directory_after_last_entry_change(relay, tmp_path):
    relay.throngd("rotate", "relay-key")
    relay.stop()
    for directory, arguments in (
        (tmp_path, ["backup", "--dir", relay.dir, "-o", tmp_path / "store.mdb"]),
        (tmp_path, ["backup", "--all", "--dir", relay.dir, "-o", tmp_path / "all.tar"]),
        (tmp_path, ["init", tmp_path / "new"]),
        (relay.dir, ["retire", "relay-key", "--dir", relay.dir]),
    ):
        code, trace = run_traced(tmp_path, ["-z", "-e", "trace=%file,fsync"], *arguments)
        changes = list(re.finditer(rf'(?m)^(link|unlink|rename|mkdir).*"{re.escape(str(directory))}/[^/"]+"', trace))
        assert code == 0
        assert re.search(rf"fsync\(\d+<{re.escape(str(directory))}>\)", trace[changes[-1].end() :])
