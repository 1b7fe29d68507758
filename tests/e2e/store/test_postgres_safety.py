"""The store in PostgreSQL with a second leader, a pooler, a failover that loses commits, and a remote host."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import pytest
from harness import wait_for
from peer_mail import FEATURE, MailClient, Status
from postgres import Postgres, run_pgbouncer
from programs import run

ROLLED_BACK = "degraded\nstore: rolled_back\n"

# The resolver reads this as 127.0.0.1. The relay does no lookup, so it treats it as the name of a remote host.
REMOTE_HOST = "127.1"


def run_throng(profile, *arguments, **options):
    return run("throng", "-p", profile, *arguments, **options)


def start_store_node(make_relay, settings):
    relay = make_relay(settings)
    relay.wait_for_metric("throng_store_serving", 1)
    return relay


@pytest.mark.parametrize("operation", ["write", "read", "deliver"])
def test_stale_leader_neither_writes_nor_serves_cached_data(make_clients, postgres, operation):
    url = postgres.new_database()
    clients = make_clients({"store.url": url})
    stale_leader = clients.relay
    stale_leader.wait_for_metric("throng_store_serving", 1)
    alice, bob = (MailClient(clients.connect(name, features=FEATURE)) for name in ("alice", "bob"))
    carol = stale_leader.enroll("carol")
    assert alice.keep("bob", b"cached").status == Status.OK
    run_throng(carol, "put", "key", "cached")
    # What another node commits when it takes over. The constraint keeps this node from leading again.
    postgres.sql("UPDATE throng_store SET takeovers = takeovers + 1", url)
    postgres.sql("ALTER TABLE throng_store ADD CONSTRAINT no_takeover CHECK (false) NOT VALID", url)
    if operation == "write":
        assert alice.keep("bob", b"fenced").status != Status.OK
    elif operation == "read":
        assert run_throng(carol, "get", "key", code=1).stdout == ""
    else:
        assert bob.read().status != Status.OK
        assert not bob.mail
    stale_leader.wait_for_log("no longer leads the store")
    postgres.sql("ALTER TABLE throng_store DROP CONSTRAINT no_takeover", url)
    stale_leader.wait_for_metric("throng_store_serving", 1)
    stale_leader.wait_for_metric("throng_mail_messages", 1)
    assert stale_leader.get("/healthz") == "ok\n"


def test_broken_advisory_lock_loses_no_acknowledged_message(cluster, postgres):
    url = postgres.new_database()
    cluster.add_nats()
    nodes = cluster.add_nodes(2, {"store.url": url})
    wait_for(lambda: any(node.relay.metric("throng_store_serving") for node in nodes))
    senders = [node.relay.enroll(f"sender{index}") for index, node in enumerate(nodes)]
    reader = nodes[0].relay.enroll("reader")
    unlock = "BEGIN PERFORM pg_advisory_unlock_all(); RETURN NULL; END"
    postgres.sql(f"CREATE FUNCTION unlock() RETURNS trigger AS '{unlock}' LANGUAGE plpgsql", url)
    postgres.sql("CREATE TRIGGER unlock AFTER INSERT OR UPDATE ON throng_pages EXECUTE FUNCTION unlock()", url)
    sent = []

    def send_until_fenced():
        for sender in senders:
            sent.append(str(len(sent)))
            run_throng(sender, "send", "reader", sent[-1], "--keep")
        return sum(node.relay.log.count("no longer leads the store") for node in nodes) >= 2

    wait_for(send_until_fenced)
    postgres.sql("DROP TRIGGER unlock ON throng_pages", url)
    run_throng(senders[0], "send", "reader", "last", "--keep")
    listed = json.loads(nodes[0].relay.throngd("mailboxes", "--json").stdout)
    assert listed["messages"] == len(sent) + 1
    assert run_throng(reader, "listen", "--count", len(sent)).stdout.splitlines() == sent


@pytest.mark.parametrize("round_robin", [False, True])
def test_transaction_pooler_is_rejected_by_check_and_serve(make_relay, postgres, tmp_path, round_robin):
    direct_url = postgres.new_database()
    with run_pgbouncer(postgres, tmp_path, "transaction", round_robin) as port:
        url = direct_url.replace(f":{postgres.port}/", f":{port}/")
        # Several server connections, so that the pooler has a choice.
        postgres.run("pgbench", "-n", "-c", 3, "-t", 1, "-f", "-", url, input="SELECT pg_sleep(0.05)")
        relay = make_relay({"store.url": url}, start=False)
        assert "pool_mode = session" in relay.throngd("check", code=1).stderr
        relay.start().wait_for_log("pooler in transaction")
        assert relay.metric("throng_store_serving") == 0
        assert relay.get("/healthz").startswith("degraded\n")
    assert postgres.sql("SELECT to_regclass('throng_store') IS NULL", direct_url) == "t"


def test_session_pooler_is_accepted(make_relay, postgres, tmp_path):
    with run_pgbouncer(postgres, tmp_path, "session") as port:
        url = postgres.new_database().replace(f":{postgres.port}/", f":{port}/")
        relay = start_store_node(make_relay, {"store.url": url})
        relay.throngd("check")
        alice = relay.enroll("alice")
        run_throng(alice, "put", "key", "value")
        assert run_throng(alice, "get", "key").stdout == "value"


def test_server_timeouts_and_warnings_do_not_end_the_leaders_session(make_relay, postgres):
    url = postgres.new_database()
    relay = start_store_node(make_relay, {"store.url": f"{url}?options=-cidle_session_timeout%3D500"})
    warn = "BEGIN RAISE WARNING ''audited''; RETURN NULL; END"
    postgres.sql(f"CREATE FUNCTION warn() RETURNS trigger AS '{warn}' LANGUAGE plpgsql", url)
    postgres.sql("CREATE TRIGGER warn AFTER INSERT ON throng_pages EXECUTE FUNCTION warn()", url)
    alice = relay.enroll("alice")
    run_throng(alice, "put", "key", "value")
    idle_sql = (
        "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'throngd'"
        " AND state = 'idle' AND state_change < clock_timestamp() - interval '600 ms'"
    )
    relay.process.freeze()  # or its periodic statements may never leave the session idle for that long
    try:
        wait_for(lambda: postgres.sql(f"SELECT EXISTS ({idle_sql})", url) == "t")
    finally:
        relay.process.signal(signal.SIGCONT)
    assert run_throng(alice, "get", "key").stdout == "value"
    assert relay.log.count("this node serves the store") == 1


def test_several_hosts_need_a_synchronous_standby_or_the_opt_in(make_relay, postgres):
    host = f"127.0.0.1:{postgres.port}"
    relay = make_relay({"store.url": postgres.new_database().replace(host, f"{host},{host}")})
    relay.wait_for_log("no synchronous standby")
    assert relay.get("/healthz").startswith("degraded\n")
    alice = relay.enroll("alice")
    run_throng(alice, "put", "key", "value", code=1)
    assert "store.allow_async_failover" in relay.throngd("check", code=1).stderr
    relay.restart("--set", "store.allow_async_failover=on").wait_for_metric("throng_store_serving", 1)
    run_throng(alice, "put", "key", "value")


@pytest.mark.slow
def test_commits_stop_as_soon_as_synchronous_standby_names_is_cleared(make_clients):
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(contextlib.closing(Postgres("synchronous_standby_names = '*'"))).start()
        standby = stack.enter_context(contextlib.closing(Postgres(primary=primary))).start()
        primary.wait_for_standby("sync")
        clients = make_clients({"store.url": primary.url().replace("@", f"@127.0.0.1:{standby.port},")})
        clients.relay.wait_for_metric("throng_store_serving", 1)
        alice = MailClient(clients.connect("alice", features=FEATURE))
        assert alice.keep("alice", b"replicated").status == Status.OK
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = ''")
        primary.sql("SELECT pg_reload_conf()")
        primary.wait_for_standby("async")
        assert alice.keep("alice", b"not replicated").status != Status.OK
        clients.relay.wait_for_log("no synchronous standby")


@pytest.mark.slow
@pytest.mark.parametrize("during_failover", ["running", "killed"])
def test_promotion_of_a_lagging_standby_is_reported_and_no_number_is_reused(make_relay, during_failover):
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(contextlib.closing(Postgres())).start()
        relay = start_store_node(make_relay, {"store.url": primary.url()})
        alice, bob = relay.enroll("alice"), relay.enroll("bob")
        run_throng(alice, "put", "key", "replicated")
        relay.stop()
        standby = stack.enter_context(contextlib.closing(Postgres(primary=primary)))
        # Numbers far ahead of the clock, as if an earlier leader's clock had been fast.
        primary.sql(f"UPDATE throng_epochs SET last_number = {2**62}")
        url = primary.url().replace("@", f"@127.0.0.1:{standby.port},")
        relay.configure({"store.url": url, "store.allow_async_failover": "on"})
        relay.start().wait_for_metric("throng_store_serving", 1)

        def send_and_get_number():
            run_throng(alice, "send", "bob", "text", "--keep")
            return json.loads(run_throng(bob, "listen", "--count", 1, "--json").stdout)["number"]

        lost_number = int(send_and_get_number())
        assert lost_number > 2**62
        assert relay.get("/healthz") == "ok\n"
        if during_failover == "killed":
            relay.kill()
        primary.crash()
        standby.start().promote()
        if during_failover == "killed":
            relay.start()
        relay.wait_for_log("was rolled back")
        relay.wait_for(lambda: relay.get("/healthz") == ROLLED_BACK)
        assert run_throng(alice, "get", "key").stdout == "replicated"
        assert int(send_and_get_number()) > lost_number

        relay.restart().wait_for_metric("throng_store_rolled_back", 1)
        (relay.dir / "postgres.rollback").unlink()
        relay.wait_for(lambda: relay.get("/healthz") == "ok\n")
        assert relay.metric("throng_store_rolled_back") == 0


def test_restore_is_reported_by_every_node_even_after_later_commits(cluster, postgres):
    url, dump = postgres.new_database(), postgres.work_directory / "rollback.dump"
    cluster.add_nats()
    first = cluster.add_node({"store.url": url}).relay
    first.wait_for_metric("throng_store_serving", 1)
    alice = first.enroll("alice")
    postgres.run("pg_dump", "--format", "custom", "--file", dump, url)
    run_throng(alice, "put", "key", "lost")
    follower = cluster.add_node({"store.url": url}).relay
    follower.wait_for(lambda: (follower.dir / "postgres.position").stat().st_size > 0)
    follower.stop()
    first.stop()
    postgres.run("pg_restore", "--clean", "--if-exists", "--dbname", url, dump)
    first.start().wait_for(lambda: first.get("/healthz") == ROLLED_BACK)
    for index in range(5):
        run_throng(alice, "put", "key", index)
    follower.start().wait_for_metric("throng_store_rolled_back", 1)


@pytest.fixture(scope="module")
def tls_server():
    """A server with a self-signed certificate for REMOTE_HOST, in server.crt of its data directory."""
    with contextlib.closing(Postgres("ssl = on")) as server:
        certificate, key = server.data / "server.crt", server.data / "server.key"
        request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", f"/CN={REMOTE_HOST}"]
        subprocess.run([*request, "-out", certificate, "-keyout", key], capture_output=True, check=True)
        key.chmod(0o600)
        os.chown(key, server.data.stat().st_uid, -1)
        yield server.start()


@pytest.fixture
def check_url(make_relay, tmp_path):
    """check_url(url, code, **environment) runs `throngd check`, and returns its standard error."""
    relay = make_relay(start=False)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "SSL_CERT"))}

    def check(url, code, **environment):
        environment = {**inherited, "HOME": str(tmp_path), **{name: str(value) for name, value in environment.items()}}
        separator = " " if "://" not in url else "&" if "?" in url else "?"
        url += f"{separator}connect_timeout=20"  # the default of 2 s can expire on a loaded machine
        return relay.throngd("check", "--set", f"store.url={url}", code=code, env=environment).stderr

    return check


def test_remote_host_without_tls_is_rejected_wherever_it_is_named(check_url, postgres, tmp_path):
    login, services = f"port={postgres.port} user=admin dbname=postgres", tmp_path / "services"
    services.write_text(f"[remote]\nhost={REMOTE_HOST}\n[cleartext]\nhost={REMOTE_HOST}\nsslmode=disable\n")
    for parameters, environment in (
        (f"host={REMOTE_HOST}", {}),
        (f"host=127.0.0.1,{REMOTE_HOST}", {}),
        (f"host=localhost hostaddr={REMOTE_HOST}", {}),
        ("", {"PGHOST": REMOTE_HOST}),
        ("host=localhost", {"PGHOSTADDR": REMOTE_HOST}),
        ("service=remote", {"PGSERVICEFILE": services}),
        ("", {"PGSERVICEFILE": services, "PGSERVICE": "remote"}),
    ):
        error = check_url(f"{login} {parameters}", 1, **environment)
        assert "sslmode=verify-full" in error and "does not support SSL" in error
    check_url(f"{login} host={REMOTE_HOST} sslmode=prefer", 0)
    check_url(f"{login} host={REMOTE_HOST}", 0, PGSSLMODE="prefer")
    check_url(f"{login} service=cleartext", 0, PGSERVICEFILE=services)
    check_url(f"{login} host={REMOTE_HOST} hostaddr=127.0.0.1", 0)
    assert "absent" in check_url(f"{login} service=absent", 1, PGSERVICEFILE=services)


def test_remote_certificate_is_verified_against_each_source_of_trust(check_url, tls_server, tmp_path):
    url, certificate = tls_server.url().replace("127.0.0.1", REMOTE_HOST), tls_server.data / "server.crt"
    assert "certificate verify failed" in check_url(url, 1)
    check_url(f"{url}?sslrootcert={certificate}", 0)
    assert "does not match" in check_url(f"{url.replace(REMOTE_HOST, '127.0.1')}?sslrootcert={certificate}", 1)
    check_url(url, 0, SSL_CERT_FILE=certificate)
    check_url(f"{url}?sslmode=verify-full", 0, SSL_CERT_FILE=certificate)
    check_url(f"{url}?sslmode=verify-ca", 1, SSL_CERT_FILE=certificate)
    (tmp_path / ".postgresql").mkdir()
    shutil.copy(certificate, tmp_path / ".postgresql/root.crt")
    check_url(url, 0)
