"""The lists that `enroll --batch` and `revoke --batch` read, as people and spreadsheets save them."""

import csv
import io
import json
import random

import pytest
from programs import run


@pytest.fixture
def stopped_relay(make_relay):
    return make_relay(start=False)


@pytest.fixture
def enroll(stopped_relay, tmp_path):
    def enroll_batch(text, *flags, code=0):
        (tmp_path / "list").write_bytes(text if isinstance(text, bytes) else text.encode())
        return stopped_relay.throngd("enroll", "--batch", tmp_path / "list", "-o", tmp_path / "out", *flags, code=code)

    return enroll_batch


def list_clients(relay):
    return [json.loads(line) for line in relay.throngd("clients", "--json").stdout.splitlines()]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("ann\nben\n", []),
        ('"ann"\r\n"Ben" # lost in May\r\n; cy\r\n', []),
        ("#TODO\nann\n#cy!\nben\n", []),
        ("Name\nann\nben", []),
        ("Serial number\nann\n\nben\n", ["--column", "serial NUMBER"]),
        ("Meters\n\nname\nann\nben\n", ["--column", "name"]),
        ("Meters of site 4\n\nname\nann\nben\n", []),
        ("\ufeffMeters of site 4,,\r\n,,\r\n#,Name,Notes\r\n1,ann,\r\n,,\r\n2, BEN\u00a0,x\r\n", []),
        ('sep=;\nSite;Name\n"Bonn; north";ann\n1,5;ben\n', []),
        ('notes\tname\r"two\rlines, ""quoted"""\tann\r\tben\r', []),
        ("name,site\nann,a\nname,site\nben,b\nann,c\n", []),
        ("site,name\nK\xf6ln,ann\n,ben\n".encode("cp1252"), []),
    ],
)
def test_list_formats_yield_same_names(stopped_relay, enroll, tmp_path, text, flags):
    enroll(text, *flags)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["ann.profile", "ben.profile"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("ann\nPump #2\n", [], ':2: "Pump #2" is not a valid name'),
        ("ann\nPump # 2\n", [], ':2: "Pump # 2" is not a valid name'),
        ("name,site\nann,a\nPump #2,b\n", [], ':3: "Pump #2" is not a valid name'),
        ("ann\nPump ;2\n", [], ':2: "Pump ;2" has several columns'),
        ("ann\n00:1A:2b:3C:4d:5E\n", [], "write it as 00-1a-2b-3c-4d-5e"),
        ("Serial,Site\nann,a\n", [], ':1: "Serial,Site" has several columns; give the column of names the heading'),
        ("All meters;;\n;;\nSerial;Site\nann;a\n", [], ':3: "Serial;Site" has several columns'),
        ("Serial,Site\nann,a\n", ["--column", "Device"], 'no column is headed "Device"'),
        ("ann\nname\nben\n", [], ':2: this looks like a heading, but "ann" on line 1 looks like a client'),
        ("name,site\nann,a\n,b\n", [], ':3: the row has nothing under "name"'),
        ("site,name\nBonn,north,ann\n", [], ":2: the row has 3 cells, and there are 2 headings"),
        ('name,notes\nann,"big\nben,small\n', [], ":2: a quotation mark is out of place or is never closed"),
        ("name,Name\nann,ben\n", [], 'two columns are headed "name"'),
        ("name,group\nann,a b\n", [], ':2: group: "a b" is not a valid name'),
        ("name,pubkey\nann,12\n", [], ":2: pubkey: a key must be exactly 64 hex digits"),
        (f"name,pubkey\nann,{'1' * 64}\nann,{'2' * 64}\n", [], ":3: ann has another pubkey on line 2"),
        ("Serial\nann\n#N/A\n", ["--column", "Serial"], ':3: "#N/A" is a spreadsheet\'s error'),
        ("name,site\nann,a\n#REF!,\n", [], ':3: "#REF!" is a spreadsheet\'s error'),
        ("name,site\n1.23457E+12,a\n", [], ':2: "1.23457E+12" looks like a serial number that a spreadsheet has'),
        ("name,site\n", [], "it lists no names"),
        ("name\tsite\nann\ta\n".encode("utf-16"), [], "this is UTF-16"),
    ],
)
def test_bad_row_is_reported_and_nothing_is_enrolled_or_revoked(stopped_relay, enroll, tmp_path, text, flags, message):
    assert message in enroll(text, *flags, code=1).stderr
    assert not (tmp_path / "out").exists()
    before = (stopped_relay.dir / "revoked").read_text()
    assert message in stopped_relay.throngd("revoke", "--batch", tmp_path / "list", *flags, code=1).stderr
    assert (stopped_relay.dir / "revoked").read_text() == before


def test_serial_number_with_decimal_point_is_rejected(enroll):
    assert ':2: "10017.0" looks like a serial number' in enroll("name\n10017.0\n", code=1).stderr
    assert "warning" not in enroll("name\n10017\n1.5\n10.0.0.1\n1e5\n").stderr


def test_table_supplies_groups_and_keys_to_enroll_and_revoke(stopped_relay, enroll, tmp_path):
    key = run("throng", "keygen", "-o", tmp_path / "key").stdout.strip()
    enroll(f"Name,Group,PubKey\nann,lab,{key}\n")
    enroll("Name,Group\nann,Plant\nben,\nann,Yard\n", "--group", "rest", "--send-to", "ben")
    rows = list_clients(stopped_relay)
    assert [(row["name"], row["group"]) for row in rows] == [
        ("ann", "lab"),
        ("ann", "plant"),
        ("ann", "yard"),
        ("ben", "rest"),
    ]
    assert rows[0]["public_key"] == key and rows[3]["send_to"] == ["ben"]
    contains_secret = {path.name: "secret =" in path.read_text() for path in (tmp_path / "out").iterdir()}
    assert contains_secret == {
        "ann.profile": False,
        "ann+plant.profile": True,
        "ann+yard.profile": True,
        "ben.profile": True,
    }
    stopped_relay.throngd("revoke", "--batch", "-", input=f"Name,Group,PubKey\nann,lab,{key}\nann,Plant,\n")
    assert [row["revoked"] for row in list_clients(stopped_relay)] == [True, True, False, False]


def test_random_csv_writer_output_is_parsed(stopped_relay, tmp_path):
    rng = random.Random(18)
    for trial in range(25):
        width = rng.randint(2, 6)
        column, names = rng.randrange(width), [f"t{trial}-{i}" for i in range(rng.randint(1, 8))]
        csv_buffer = io.StringIO()
        writer = csv.writer(
            csv_buffer,
            delimiter=rng.choice(",;\t"),
            lineterminator=rng.choice(["\n", "\r\n"]),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        )
        for name in ["Name", *names]:
            row = ["x" + "".join(rng.choices('ab ,;\t"\n#é', k=rng.randrange(8))) for _ in range(width)]
            row[column] = name
            writer.writerows([row, *[[""] * width] * rng.randrange(2)])
        stopped_relay.throngd("revoke", "--batch", "-", "--force", input=csv_buffer.getvalue())
        lines = (stopped_relay.dir / "revoked").read_text().splitlines()
        assert [line.split()[1] for line in lines if line.startswith(f"default t{trial}-")] == names, (
            csv_buffer.getvalue()
        )
