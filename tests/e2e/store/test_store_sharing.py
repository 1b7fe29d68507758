"""Commands that open the store beside the relay: in another container, or killed halfway."""

import subprocess

import pytest
from programs import build_command, run
from shims import HELD_BACKUP

CONTAINER = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


@pytest.fixture
def containers():
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make a process namespace")


@pytest.fixture
def start_paused_backup(spawn, tmp_path):
    held = tmp_path / "held"

    def start(relay, output, prefix=()):
        prefix = [*prefix, "env", f"LD_PRELOAD={HELD_BACKUP}", f"HELD={held}"]
        backup = spawn("throngd", "backup", "--dir", relay.dir, "-o", output, prefix=prefix)
        backup.wait_for(held.exists)
        return backup

    return start


@pytest.mark.release_only
def test_commands_work_from_container_with_same_pid_as_relay(containers, make_relay, tmp_path):
    relay = make_relay(start=False).start(prefix=CONTAINER)
    try:
        run("throng", "-p", relay.enroll("alice"), "put", "k", "v")
        for arguments, code, text in [
            (["backup", "-o", tmp_path / "copy"], 0, "values checked: 1"),
            (["backup", "-o", tmp_path / "no/copy"], 1, "cannot write"),
            (["check"], 0, ""),
            (["mailboxes"], 0, "no mail"),
        ]:
            argv = [*CONTAINER, *build_command("throngd", *arguments, "--dir", relay.dir)]
            completed = subprocess.run(argv, capture_output=True, text=True)
            assert (completed.returncode, text in completed.stderr) == (code, True), completed.stderr
    finally:
        relay.kill()


@pytest.mark.release_only
def test_relay_opens_store_after_other_container_releases_lock(containers, relay, start_paused_backup, tmp_path):
    alice = relay.enroll("alice")
    run("throng", "-p", alice, "put", "k", "v")
    relay.stop()
    backup = start_paused_backup(relay, tmp_path / "copy", CONTAINER)
    relay.start(prefix=CONTAINER)
    try:
        relay.wait_for_log("in use by a process with the same PID in another container")
        backup.kill()
        relay.wait_for_metric("throng_store_healthy", 1)
        assert run("throng", "-p", alice, "get", "k").stdout == "v"
    finally:
        backup.kill()
        relay.kill()


@pytest.mark.release_only
def test_killed_backup_leaves_no_file(relay, start_paused_backup, tmp_path):
    (tmp_path / "backups").mkdir()
    start_paused_backup(relay, tmp_path / "backups/copy").kill()
    assert list((tmp_path / "backups").iterdir()) == []
