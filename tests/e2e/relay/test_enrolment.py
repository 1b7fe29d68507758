"""How rights are granted, narrowed and revoked: defaults, --replace, tables, revoke and retire."""

import json
import shutil
import signal
import sqlite3

import pytest
from programs import ROOT, run

DEFAULT_RIGHTS = {"sessions": 8, "send_to": None, "store": "own", "publish": ["%n/#"], "subscribe": ["%n/#"]}
KEY_1, KEY_2 = "1" * 64, "2" * 64


@pytest.fixture
def stopped_relay(make_relay):
    return make_relay(start=False)


def enroll(relay, name, *flags):
    """Enrols `name` with the product's default rights, unless `flags` change them."""
    return relay.enroll(name, *flags, broad_rights=False)


def run_batch(relay, command, text, *flags, code=0):
    path = relay.work_directory / "list"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    output = ["-o", relay.work_directory / "profiles"] if command == "enroll" else []
    return relay.throngd(command, "--batch", path, *output, *flags, code=code)


def run_client(profile, *arguments, code=0):
    return run("throng", "-p", profile, *arguments, code=code)


def subscribe_durably(relay, spawn, profile, topic_filter):
    subscriber = spawn("throng", "-p", profile, "subscribe", topic_filter, "--keep")
    subscriber.wait_for(lambda: topic_filter in relay.throngd("subscriptions").stdout, "the subscription")
    subscriber.stop()
    relay.wait_for_metric("throng_sessions", 0)


def assert_revoked(profile):
    assert "revoked" in run_client(profile, "put", "key", "value", code=1).stderr


def list_clients(relay):
    return {row["name"]: row for row in map(json.loads, relay.throngd("clients", "--json").stdout.splitlines())}


def get_rights(relay, name):
    row = list_clients(relay)[name]
    return {key: row[key] for key in DEFAULT_RIGHTS}


def test_default_rights_cover_only_own_data_and_errors_name_the_granting_flag(relay):
    ingest, meter = enroll(relay, "ingest"), enroll(relay, "meter", "--send-to", "ingest")
    guest = enroll(relay, "guest")
    run_client(ingest, "put", "dbpassword", "secret")
    run_client(ingest, "publish", "ingest/state", "secret", "--retain")
    assert run_client(ingest, "get", "dbpassword").stdout == "secret"
    for profile in (meter, guest):
        run_client(profile, "send", "ingest", "reading", "--keep")
        assert "--store read" in run_client(profile, "get", "ingest/dbpassword", code=1).stderr
        assert "--publish" in run_client(profile, "publish", "ingest/command", "off", "--retain", code=1).stderr
        assert "--publish" in run_client(profile, "publish", "ingest/command", "off", "--live", code=1).stderr
        assert "--subscribe" in run_client(profile, "subscribe", "ingest/#", code=1).stderr
        assert "--subscribe" in run_client(profile, "subscribe", "ingest/#", "--keep", code=1).stderr
    for flags in ([], ["--keep"]):
        assert "--send-to" in run_client(meter, "send", "guest", "text", *flags, code=1).stderr
    assert "--publish" in run("throng-device", meter, "--publish", "ingest/command", input="off\n", code=1).stderr

    run_client(guest, "publish", "guest/z", "own value", "--retain")
    received = run_client(guest, "subscribe", "#", "--count", 1).stdout
    assert "own value" in received and "secret" not in received

    relay.throngd("renew", "meter", "--store", "read", "--publish", "ingest/command")
    assert run_client(meter, "get", "ingest/dbpassword").stdout == "secret"
    run_client(meter, "publish", "ingest/command", "off")


def test_credentials_of_earlier_releases_keep_their_rights_through_renewal(stopped_relay):
    fixtures = ROOT / "tests/compat/1"
    shutil.rmtree(stopped_relay.dir)
    shutil.copytree(fixtures / "relay", stopped_relay.dir)
    stopped_relay.throngd("clients", "--add", fixtures)
    previous = {name: get_rights(stopped_relay, name) for name in ("alice", "sensor")}
    assert previous["alice"] == {**DEFAULT_RIGHTS, "store": "write", "publish": ["#"], "subscribe": ["#"]}
    stopped_relay.throngd("renew", "--all")
    assert {name: get_rights(stopped_relay, name) for name in previous} == previous
    stopped_relay.throngd("renew", "sensor", "--to-anyone")
    assert get_rights(stopped_relay, "sensor") == {**previous["sensor"], "send_to": None}
    stopped_relay.throngd("renew", "alice", "--default-topics", "--store", "own")
    assert get_rights(stopped_relay, "alice") == DEFAULT_RIGHTS


def test_second_enrolment_needs_replace_which_revokes_the_first(relay, spawn, listen, tmp_path):
    previous = enroll(relay, "meter")
    relay.throngd("renew", "meter", "--store", "write")
    subscribe_durably(relay, spawn, previous, "meter/#")
    listener = listen(previous)
    assert "--replace" in relay.throngd("enroll", "meter", "-o", tmp_path / "rejected", code=1).stderr
    assert not (tmp_path / "rejected").exists()
    relay.throngd("enroll", "meter", "--replace", "-o", tmp_path / "missing/profile", code=1)
    run_client(previous, "put", "key", "value")

    current = enroll(relay, "meter", "--replace")
    assert "revoked" in listener.wait(code=1).stderr
    assert_revoked(previous)
    assert "--store" in run_client(current, "get", "other/key", code=1).stderr
    relay.throngd("renew", "--all")
    relay.restart()
    assert_revoked(previous)
    assert run_client(current, "get", "key").stdout == "value"
    run_client(current, "publish", "meter/state", "on")
    assert relay.throngd("mailboxes", "--json").stdout == ""


@pytest.mark.parametrize(
    ("previous_flags", "flags", "expected"),
    [
        ("--send-to ingest --sessions 2", "", {"send_to": ["ingest"], "sessions": 2}),
        ("--send-to ingest", "--to-anyone", {}),
        ("--store none", "", {"store": "none"}),
        ("--store read", "", {"store": "read"}),
        ("--store none", "--store write", {"store": "write"}),
        ("--publish a/%n", "", {"publish": ["a/%n"], "subscribe": []}),
        ("--publish a/%n --subscribe #", "", {"publish": ["a/%n"]}),
        ("--publish a/%n", "--subscribe b", {"publish": [], "subscribe": ["b"]}),
        ("--publish a/%n", "--default-topics", {}),
        ("--store write --publish # --subscribe # --sessions 99", "", {}),
    ],
)
def test_replace_widens_a_right_only_by_a_flag(stopped_relay, previous_flags, flags, expected):
    enroll(stopped_relay, "ingest")
    enroll(stopped_relay, "meter", "--temporary", *previous_flags.split())
    enroll(stopped_relay, "meter", "--replace", *flags.split())
    assert get_rights(stopped_relay, "meter") == {**DEFAULT_RIGHTS, **expected}
    assert list_clients(stopped_relay)["meter"]["temporary"]


def test_replace_rejects_unknown_name_and_revokes_only_enrolled_names(stopped_relay, tmp_path):
    relay, replace = stopped_relay, ("--replace", "-o", tmp_path / "rejected")
    enroll(relay, "meter", "--group", "plant")
    enroll(relay, "other")
    assert "add --group plant" in relay.throngd("enroll", "meter", *replace, code=1).stderr
    assert "not enrolled: metre" in relay.throngd("enroll", "metre", "--group", "plant", *replace, code=1).stderr
    assert "list:2: meter is not" in run_batch(relay, "enroll", "other\nmeter\n", "--replace", code=1).stderr
    assert not (tmp_path / "rejected").exists()
    output = run_batch(relay, "enroll", "added\nother\n", "--replace").stderr
    assert "previous credentials of other in group default" in output and "nothing was revoked for: added" in output
    assert "revoked names: 1" in relay.throngd("check").stdout


def test_replace_keeps_limits_of_renewal_that_credential_db_lacks(stopped_relay, tmp_path):
    relay = stopped_relay
    enroll(relay, "bob")
    enroll(relay, "carol")
    copy = shutil.copytree(relay.dir, tmp_path / "copy")
    run("throngd", "renew", "carol", "--send-to", "bob", "--store", "none", "--dir", copy)
    shutil.copy(copy / "renewals", relay.dir)
    enroll(relay, "carol", "--replace")
    assert get_rights(relay, "carol") == {**DEFAULT_RIGHTS, "send_to": ["bob"], "store": "none"}


def test_replace_extends_lifetime_only_with_expires(stopped_relay, tmp_path):
    enroll(stopped_relay, "visitor", "--expires", "1h")
    output = stopped_relay.throngd("enroll", "visitor", "--replace", "-o", tmp_path / "profile").stderr
    assert "kept the shorter lifetime of visitor" in output
    assert "visitor" in stopped_relay.throngd("clients", "--expiring", "61m", "--json").stdout
    enroll(stopped_relay, "visitor", "--replace", "--expires", "2d")
    assert stopped_relay.throngd("clients", "--expiring", "1d", "--json").stdout == ""


def test_renew_skips_entry_with_invalid_signature(stopped_relay):
    relay = stopped_relay
    for name in ("alice", "corrupt-a"):
        enroll(relay, name)
    with sqlite3.connect(relay.dir / "register.db") as database:
        (credential,) = database.execute("SELECT credential FROM clients WHERE name = 'corrupt-a'").fetchone()
        modified = credential.replace(b"corrupt-a", b"corrupt-b")
        database.execute("UPDATE clients SET credential = ? WHERE name = 'corrupt-a'", [modified])
    database.close()
    output = relay.throngd("renew", "--all", code=1).stderr
    assert "invalid signature: corrupt-b" in output and "renewed alice" in output
    assert b"corrupt-" not in (relay.dir / "renewals").read_bytes()


def test_revoked_name_is_readmitted_only_with_replace(relay):
    run_batch(relay, "enroll", "good\nlost\n")
    lost = shutil.copy(relay.work_directory / "profiles/lost.profile", relay.work_directory / "lost")
    relay.throngd("revoke", "lost")
    assert "list:1: lost in group default is revoked" in run_batch(relay, "enroll", "lost\n", code=1).stderr
    assert "has revoked names: lost;" in run_batch(relay, "enroll", "good\nlost\n", "--replace", code=1).stderr
    assert "skipped, as revoked: lost" in run_batch(relay, "renew", "good\nlost\n").stderr
    run_client(relay.work_directory / "profiles/good.profile", "put", "key", "value")
    run_batch(relay, "enroll", "lost\n", "--replace")
    run_client(relay.work_directory / "profiles/lost.profile", "put", "key", "value")
    relay.throngd("clients", "--add", lost)
    relay.throngd("renew", "--all")
    assert_revoked(lost)


def test_removed_name_keeps_one_key_and_is_not_added_back(relay, tmp_path):
    unused, visitor = enroll(relay, "unused", "--store", "none"), enroll(relay, "visitor", "--temporary")
    run_client(visitor, "put", "key", "value")
    for name in ("unused", "visitor"):
        relay.throngd("clients", "--forget", name)
    relay.throngd("clients", "--add-seen")
    assert list_clients(relay) == {}
    assert "--replace" in relay.throngd("enroll", "unused", "-o", tmp_path / "rejected", code=1).stderr
    enroll(relay, "unused", "--replace")
    assert get_rights(relay, "unused")["store"] == "none"
    assert_revoked(unused)
    relay.throngd("revoke", "visitor")
    assert_revoked(visitor)


def test_adding_an_older_profile_does_not_undo_narrowing(relay):
    profile = enroll(relay, "meter", "--store", "write")
    relay.throngd("renew", "meter", "--store", "own")
    relay.throngd("clients", "--forget", "meter")
    relay.throngd("clients", "--add", profile)
    relay.throngd("renew", "--all")
    assert "--store" in run_client(profile, "get", "other/key", code=1).stderr


def test_profiles_of_a_killed_batch_are_not_silently_duplicated(relay, spawn, tmp_path):
    (tmp_path / "names").write_text("".join(f"meter-{number}\n" for number in range(30_000)))
    output_directory = relay.work_directory / "profiles"
    batch = spawn("throngd", "enroll", "--batch", tmp_path / "names", "--dir", relay.dir, "-o", output_directory)
    batch.wait_for((output_directory / "meter-0.profile").exists)
    batch.signal(signal.SIGKILL)
    batch.wait(code=-signal.SIGKILL)
    unregistered = shutil.copy(output_directory / "meter-0.profile", tmp_path / "copy")
    assert "--replace" in run_batch(relay, "enroll", "meter-0\n", code=1).stderr
    run_batch(relay, "enroll", "meter-0\n", "--replace")
    assert_revoked(unregistered)
    run_client(output_directory / "meter-0.profile", "put", "key", "value")


def test_separate_authority_directory_refuses_revoke_and_replace(relay, tmp_path):
    office = tmp_path / "office"
    office.mkdir()
    for name in ("authority.key", "authorities", "relay.pub", "throngd.conf"):
        shutil.copy(relay.dir / name, office)
    previous, current = tmp_path / "previous", tmp_path / "current"
    run("throngd", "enroll", "meter", "--dir", office, "-o", previous)
    run_client(previous, "put", "key", "value")
    replace = ("throngd", "enroll", "meter", "--dir", office, "-o", current, "--replace")
    assert "run throngd revoke on the relay" in run(*replace, code=1).stderr
    assert "run this on the relay" in run("throngd", "revoke", "meter", "--dir", office, code=1).stderr
    relay.throngd("revoke", "meter")
    shutil.copy(relay.dir / "revoked", office)
    run(*replace)
    assert_revoked(previous)
    run_client(current, "put", "key", "value")


def test_narrowing_applies_to_durable_subscriptions_and_retained_values(relay, spawn):
    office, meter = enroll(relay, "office", "--publish", "#"), enroll(relay, "meter", "--subscribe", "#")
    subscribe_durably(relay, spawn, meter, "#")
    run_client(office, "publish", "private/before", "secret", "--retain")
    relay.throngd("renew", "meter", "--subscribe", "public/#")
    run_client(office, "publish", "private/after", "secret", "--retain")
    run_client(office, "publish", "public/tariff", "allowed", "--retain")
    for arguments in (["listen"], ["subscribe", "#"]):
        received = run_client(meter, *arguments, "--count", 1).stdout
        assert "allowed" in received and "secret" not in received


def test_revoking_an_unknown_name_fails_and_names_the_group_that_has_it(relay):
    profile = enroll(relay, "meter", "--group", "plant")
    enroll(relay, "other")
    revocations = (relay.dir / "revoked").read_text()
    assert "add --group plant" in relay.throngd("revoke", "meter", code=1).stderr
    assert "--force" in relay.throngd("revoke", "metre", "--group", "plant", code=1).stderr
    assert "list:2: meter is not enrolled" in run_batch(relay, "revoke", "other\nmeter\n", code=1).stderr
    assert (relay.dir / "revoked").read_text() == revocations
    assert "group plant is not affected" in relay.throngd("revoke", "meter", "--force").stderr
    relay.throngd("revoke", "meter", "--group", "plant")
    assert_revoked(profile)


def test_retire_needs_force_while_an_offline_client_uses_the_old_key(relay):
    profiles = [enroll(relay, "registered"), enroll(relay, "unregistered")]
    run_client(profiles[1], "put", "key", "value")
    with sqlite3.connect(relay.dir / "register.db") as database:
        database.execute("DELETE FROM clients WHERE name = 'unregistered'")
    database.close()
    relay.restart()
    assert "--replace" in relay.throngd("enroll", "unregistered", "-o", relay.work_directory / "new", code=1).stderr
    for kind in ("relay-key", "authority"):
        relay.throngd("rotate", kind)
        error = relay.throngd("retire", kind, code=1).stderr
        assert "registered, unregistered" in error and "--force" in error
    for profile in profiles:
        run_client(profile, "put", "key", "value")
    relay.throngd("retire", "authority", "--force")
    run_client(profiles[0], "put", "key", "value", code=1)


@pytest.mark.parametrize("headings", ["name,send-to,publish,subscribe,store", "NAME,Send To,Publish ,SUBSCRIBE,Store"])
def test_table_columns_grant_rights_and_blank_cells_use_flags_or_defaults(relay, headings):
    long_filter = "x" * 120 + "/#"
    rows = f'meter,ingest\u00a0spare,"readings/%n\n{long_filter}",site/#,None\ningest,,,readings/#,read\nspare,,,,\n'
    run_batch(relay, "enroll", f"{headings}\n{rows}", "--sessions", 8, "--store", "write", "--to-anyone")
    assert get_rights(relay, "meter") == {
        "sessions": 8,
        "send_to": ["ingest", "spare"],
        "store": "none",
        "publish": ["readings/%n", long_filter],
        "subscribe": ["site/#"],
    }
    assert get_rights(relay, "ingest") == {
        **DEFAULT_RIGHTS,
        "store": "read",
        "publish": [],
        "subscribe": ["readings/#"],
    }
    assert get_rights(relay, "spare") == {**DEFAULT_RIGHTS, "store": "write"}
    meter = relay.work_directory / "profiles/meter.profile"
    assert json.loads(run("throngd", "inspect", meter, "--json").stdout)["send_to"] == ["ingest", "spare"]
    run_client(meter, "publish", "readings/meter", "21.5")
    assert "--publish" in run_client(meter, "publish", "readings/spare", "21.5", code=1).stderr


def test_renew_batch_changes_only_the_listed_names_and_cells(relay):
    names = [f"meter-{number}" for number in range(20)]
    run_batch(relay, "enroll", "\n".join([*names, "unlisted"]), "--subscribe", "site/#", "--temporary")
    rows = "".join(f"{name},{name}/out,\n" for name in names)
    assert (
        "list:22: absent in"
        in run_batch(relay, "renew", f"id,publish,store\n{rows}absent,,\n", "--column", "id", code=1).stderr
    )
    assert not any(row["renewed"] for row in list_clients(relay).values())
    run_batch(relay, "renew", f"name,publish,subscribe\n{rows}", "--store", "none")
    clients = list_clients(relay)
    assert clients.pop("unlisted")["renewed"] is None
    assert {name: (row["publish"], row["subscribe"], row["store"]) for name, row in clients.items()} == {
        name: ([f"{name}/out"], ["site/#"], "none") for name in names
    }
    run_client(relay.work_directory / "profiles/meter-7.profile", "publish", "meter-7/out", "21.5")
    assert "another pubkey" in run_batch(relay, "renew", f"name,pubkey\nmeter-1,{KEY_1}\n", code=1).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"name,pubkey\nann,{KEY_1}\nben,{KEY_2}\ncy,{KEY_1}\n", ":4: cy has the same pubkey as ann on line 2"),
        (f"name,pubkey\nann,{KEY_1}\nben,\n", ":3: pubkey: the cell is blank"),
        (f"name,pubkey\nann,{'0' * 64}\n", ":2: pubkey: this key is all zeros"),
        (f"name,pubkey\nann,01{'0' * 62}\n", ":2: pubkey: this key is all zeros or another low-order point"),
        ("name,send-to,publish\nann,ingest,a\nben\n", ":3: send-to: the cell is blank"),
        ("name,send-to,publish\nann,\u00a0,a\n", ":2: send-to: the cell is blank"),
        ("name,store\nann,all\n", ':2: store: "all" is not allowed'),
        ("name,store\nann,read write\n", ':2: store: "write" is not allowed'),
        ("name,publish\nann,a/#/b\n", ':2: publish: the filter "a/#/b"'),
        ('name,send-to\nann,"a, b"\n', ':2: send-to: "a," has a comma'),
        ("name,send-to\nann," + " ".join(f"n{i}" for i in range(65)), ":2: send-to: the cell has more than 64"),
        ("name,publish\nann," + "a/b " * 2000, ":2: publish: the cell is longer"),
        ("name,publish\nann,a\nben," + f"{'x' * 300} " * 2, ":3: the rights do not fit"),
        ("name,send-to,Send_To\nann,a,b\n", ':1: two columns are headed "send-to"'),
        ("name,store\nann,own\nann,write\n", ":3: ann has other rights on line 2"),
        ("name,site\nK\xf6ln,a\n".encode("cp1252"), ":2: the line is not valid UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_row_fails_with_its_line_even_with_literal(stopped_relay, text, message):
    assert message in run_batch(stopped_relay, "enroll", text, "--literal", code=1).stderr
    assert list_clients(stopped_relay) == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("serial\nann\nben\n", ':1: "serial" looks like a heading; add --column serial'),
        ("Device_ID\nann\n", ':1: "device_id" looks like a heading'),
        ("Meter\nm-1\nm-2\n", ':1: "meter" looks like a heading'),
        ("Seriennummer\n10016\n10017\n", ':1: "seriennummer" looks like a heading'),
        ("10016\n10017.0\n", ':2: "10017.0" looks like a serial number'),
        ("name,cost\nm-1,5\nm-2,5\nTotal,10\n", ':4: "total" looks like a summary row'),
        ("m-1\nm-2.\n", ':2: "m-2." ends in punctuation'),
        ("name,group\na,plant.\nb,plant\n", ':2: the group "plant." looks like a typo of "plant" on line 3'),
        ("name,group\na,site-1\nb,site_1\nc,site-1\n", ':3: the group "site_1" looks like a typo'),
        ("name,group\na,plant\nb,plnat\nc,plant\nd,plant\n", ':3: the group "plnat" looks like a typo'),
        ("name,subcribe\nann,a\n", ':1: the heading "subcribe" resembles "subscribe"'),
        ("name,Sends to\nann,a\n", ':1: the heading "Sends to" resembles "send-to"'),
        (f"name,public_key\nann,{KEY_1}\n", ':1: the heading "public_key" resembles "pubkey"'),
        ("name,gruop\nann,a\n", ':1: the heading "gruop" resembles "group"'),
        ("name,expires\nann,1d\n", ':1: the column "expires" would have no effect'),
        ('name,publish\nann,"a,b"\n', ':2: publish: "a,b" has a comma'),
    ],
    ids=lambda value: value[:24],
)
def test_suspicious_row_fails_with_its_line_unless_literal(stopped_relay, text, message):
    error = run_batch(stopped_relay, "enroll", text, code=1).stderr
    assert message in error and "--literal" in error
    assert list_clients(stopped_relay) == {}
    run_batch(stopped_relay, "enroll", text, "--literal")


def test_similar_but_ordinary_lists_need_no_flag(stopped_relay):
    run_batch(stopped_relay, "enroll", "ingest\nmeter-1\nmeter-2\n")
    groups = ["plant-a"] * 4 + ["plant-b"] + ["site-1"] * 4 + ["site-2", "site-11", "north", "south"]
    rows = "".join(f"m{index},{group},x,y\n" for index, group in enumerate(groups))
    run_batch(stopped_relay, "enroll", f"name,group,Site,Installed\n{rows}")


def test_all_zero_pubkey_flag_is_rejected(stopped_relay, tmp_path):
    result = stopped_relay.throngd("enroll", "ann", "-o", tmp_path / "ann", "--pubkey", "0" * 64, code=2)
    assert "all zeros" in result.stderr


def test_errors_name_invalid_utf8_and_an_invalid_format_as_the_cause(stopped_relay):
    table = "Z\xe4hler,site\nann,a\n".encode("cp1252")
    error = run_batch(stopped_relay, "enroll", table, "--column", "Z\xe4hler", code=1).stderr
    assert "list:1: the line is not valid UTF-8" in error
    for name, text, message in (
        ("throngd.conf", b"[relay]\nworkers\xa0= 2\n", "throngd.conf:2: the line is not valid UTF-8"),
        ("throngd.conf", b"[end]\nformat =\n", "throngd.conf:2: format is empty; set it to 1"),
        ("revoked", b"format one\nend\n", 'revoked:1: format "one" is not a version number'),
        ("revoked", b"format 1\ndefault\xa0eve 1\nend\n", "revoked:2: the line is not valid UTF-8"),
        ("authorities", b"format 2\nend\n", "upgrade throng"),
    ):
        path = stopped_relay.dir / name
        original = path.read_bytes()
        path.write_bytes(text)
        assert message in stopped_relay.throngd("check", code=1).stderr
        path.write_bytes(b"# K\xf6ln\n" + original)
        stopped_relay.throngd("check")
