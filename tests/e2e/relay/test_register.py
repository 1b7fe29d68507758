"""The credential database: what `enroll` records, what `clients` and `inspect` show, and the warnings."""

import json
import os
import shutil
import sqlite3
import subprocess

import pytest
from harness import wait_for
from programs import ROOT, build_command, run


@pytest.fixture
def stopped_relay(make_relay):
    return make_relay(start=False)


def list_clients(relay, *flags):
    rows = map(json.loads, relay.throngd("clients", "--json", *flags).stdout.splitlines())
    return {row["name"]: row for row in rows}


def inspect_profile(profile, *flags):
    return json.loads(run("throngd", "inspect", profile, "--json", *flags).stdout)


def test_credential_db_lists_clients_and_contains_no_secret(stopped_relay):
    assert list_clients(stopped_relay) == {}
    alice = stopped_relay.enroll("alice", "--expires", "10d", "--send-to", "bob", "--store", "own")
    stopped_relay.enroll("bob")
    stopped_relay.enroll("cy", "--group", "lab")
    stopped_relay.throngd("revoke", "cy", "--group", "lab")
    rows = list_clients(stopped_relay)
    assert [(row["group"], row["revoked"], row["last_seen"]) for row in rows.values()] == [
        ("default", False, None),
        ("default", False, None),
        ("lab", True, None),
    ]
    assert (rows["alice"]["send_to"], rows["alice"]["store"]) == (["bob"], "own")
    assert f"# expires: {rows['alice']['expires']}\n" in alice.read_text()
    assert list(list_clients(stopped_relay, "--expiring", "30d")) == ["alice"]
    assert list(list_clients(stopped_relay, "--name", "BOB")) == ["bob"]
    assert list(list_clients(stopped_relay, "--group", "lab")) == ["cy"]
    assert stopped_relay.throngd("clients").stdout.splitlines()[3].split()[-2:] == ["never", "revoked"]
    secret = alice.read_text().partition("secret = ")[2][:64]
    assert bytes.fromhex(secret) not in (stopped_relay.dir / "register.db").read_bytes()


def test_multi_page_client_list_is_complete_and_sorted(stopped_relay, tmp_path):
    rows = sorted((f"m{i}", group) for i in range(129) for group in ("a", "b", "c"))
    table = "name,group\n" + "".join(f"{name},{group}\n" for name, group in rows)
    stopped_relay.throngd("enroll", "--batch", "-", "-o", tmp_path / "out", input=table)
    assert [tuple(line.split()[:2]) for line in stopped_relay.throngd("clients").stdout.splitlines()[1:]] == rows


def test_inspect_shows_rights_and_never_secret(stopped_relay):
    profile = stopped_relay.enroll("alice", "--send-to", "Ingest", "--store", "read", "--sessions", "2")
    inspection = inspect_profile(profile)
    assert [inspection[key] for key in ("name", "send_to", "store", "sessions", "relays", "state")] == [
        "alice",
        ["ingest"],
        "read",
        2,
        [stopped_relay.address],
        "valid",
    ]
    text = run("throngd", "inspect", profile).stdout
    assert "ingest" in text and profile.read_text().partition("secret = ")[2][:64] not in text + str(inspection)
    profile.write_text(profile.read_text().replace("to: Ingest", "to: admin"))
    assert inspect_profile(profile)["send_to"][0].startswith("#")
    stopped_relay.throngd("revoke", "alice")
    assert inspect_profile(profile, "--dir", stopped_relay.dir)["state"] == "revoked"
    assert "secret" not in run("throngd", "inspect", stopped_relay.dir / "relay.key", code=1).stdout


def test_inspect_accepts_binary_profile_and_uses_renewal_dates(stopped_relay):
    profile = stopped_relay.enroll("meter", "--binary")
    assert inspect_profile(profile)["state"] == "valid"
    stopped_relay.throngd("renew", "meter", "--expires", "1s")
    wait_for(lambda: inspect_profile(profile, "--dir", stopped_relay.dir)["state"] == "expired")
    assert inspect_profile(profile)["state"] == "valid"


def test_enroll_and_revoke_report_possibly_unintended_effects(stopped_relay, tmp_path):
    def enroll(*flags):
        return stopped_relay.throngd("enroll", "alice", "-o", tmp_path / "alice.profile", *flags).stderr

    assert len(enroll("--send-to", "a", "--send-to", "b").splitlines()) == 1
    again = enroll("--replace", "--send-to", "b", "--send-to", "a")
    assert "revoked the previous credentials of alice" in again and "rights" not in again
    assert "changed the rights of alice (send_to from" in enroll("--replace", "--to-anyone")
    assert "alcie is not enrolled in group default" in stopped_relay.throngd("revoke", "alcie", code=1).stderr
    assert "--group default" in stopped_relay.throngd("revoke", "alice", "--group", "lab", code=1).stderr
    assert "warning" not in stopped_relay.throngd("revoke", "alice").stderr
    assert "readmitted, with the new profile only: alice" in enroll("--replace")
    assert "readmitted" not in enroll("--replace")


def test_enroll_rejects_name_with_colliding_hash(stopped_relay, make_relay, tmp_path):
    """No real collision is known, so the test stores bob under alice's hash in register.db."""
    other = make_relay(start=False)
    other.enroll("alice")
    stopped_relay.enroll("bob")
    with (
        sqlite3.connect(other.dir / "register.db") as source,
        sqlite3.connect(stopped_relay.dir / "register.db") as target,
    ):
        target.execute("UPDATE clients SET hash = ?", source.execute("SELECT hash FROM clients").fetchone())
    result = stopped_relay.throngd("enroll", "--batch", "-", "-o", tmp_path / "out", input="adam\nalice\n", code=1)
    assert "alice in group default has the same hash as bob" in result.stderr
    assert not (tmp_path / "out").exists()


def test_profiles_predating_credential_db_can_be_added_and_removed(stopped_relay, make_relay):
    first = ROOT / "tests" / "compat" / "1"
    foreign_profile = make_relay(start=False).enroll("stranger")
    shutil.rmtree(stopped_relay.dir)
    shutil.copytree(first / "relay", stopped_relay.dir)
    assert "does not trust" in stopped_relay.throngd("clients", "--add", first, foreign_profile, code=1).stderr
    assert list_clients(stopped_relay) == {}
    assert "added to register.db: 4" in stopped_relay.throngd("clients", "--add", first).stderr
    assert [name for name, row in list_clients(stopped_relay).items() if row["revoked"]] == ["eve"]
    newer = inspect_profile(stopped_relay.enroll("bob"))["public_key"]
    assert "already present: 1" in stopped_relay.throngd("clients", "--add", first / "bob.profile").stderr
    assert list_clients(stopped_relay)["bob"]["public_key"] == newer
    stopped_relay.throngd("clients", "--forget", "eve")
    assert list(list_clients(stopped_relay)) == ["alice", "bob", "sensor"]


def test_concurrent_enrolments_are_all_recorded(stopped_relay, tmp_path):
    argvs = [
        build_command("throngd", "enroll", f"n{i}", "--dir", stopped_relay.dir, "-o", tmp_path / f"{i}")
        for i in range(8)
    ]
    assert [process.wait() for process in [subprocess.Popen(argv) for argv in argvs]] == [0] * 8
    assert len(list_clients(stopped_relay)) == 8


def test_corrupt_or_newer_credential_db_is_reported_and_allows_revocation(stopped_relay, tmp_path):
    stopped_relay.enroll("alice")
    with sqlite3.connect(stopped_relay.dir / "register.db") as credential_db:
        credential_db.execute("PRAGMA user_version = 2")
    assert "upgrade throngd" in stopped_relay.throngd("clients", code=1).stderr
    (stopped_relay.dir / "register.db").write_bytes(bytes(range(256)) * 16)
    assert "register.db is corrupt" in stopped_relay.throngd("enroll", "bob", "-o", tmp_path / "bob", code=1).stderr
    assert "revoked alice" in stopped_relay.throngd("revoke", "alice").stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_files_created_by_root_belong_to_directory_owner(stopped_relay):
    subprocess.run(["chown", "-R", "65534:65534", stopped_relay.dir], check=True)
    profile = stopped_relay.work_directory / "alice.profile"
    stopped_relay.throngd("enroll", "alice", "-o", profile)
    assert {path.stat().st_uid for path in stopped_relay.dir.iterdir()} == {65534}
    assert profile.stat().st_uid == 0
