"""throngd and its host: signals, closed pipes, full and read-only disks, containers, and the environment."""

import os
import signal
import socket
import subprocess
import urllib.error

import pytest
from harness import Process, wait_for
from programs import ROOT, build_command, run

UNSHARE = ["unshare", "--user", "--map-root-user"]


def make_mount_prefix(script, *arguments):
    """Returns a command prefix that runs `script` in a new mount namespace, with `arguments` as $1, $2, ..."""
    if subprocess.run([*UNSHARE, "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a machine that allows mount namespaces")
    body = f'set -e; {script}; shift {len(arguments)}; exec "$@"'
    return [*UNSHARE, "--mount", "sh", "-c", body, "sh", *map(str, arguments)]


def make_read_only_prefix(directory):
    return make_mount_prefix('mount --bind "$1" "$1"; mount -o remount,bind,ro "$1"', directory)


def run_throngd(prefix, relay, *arguments, code=0, **options):
    argv = [*prefix, *build_command("throngd", *arguments, "--dir", relay.dir)]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == code, result.stderr
    return result


def start_relay(relay, prefix, **options):
    """Starts a relay whose `running` file the test cannot see."""
    relay.process = Process(
        relay.work_directory, [*prefix, *build_command("throngd", "serve", "--dir", relay.dir)], **options
    )
    relay.wait_for_log("is listening on")


def assert_relay_delivers(relay, listen, alice, bob):
    listener = listen(bob)
    run("throng", "-p", alice, "send", "bob", "hello")
    assert listener.wait_for_lines(1) == ["hello"]


@pytest.fixture
def stopped_relay(make_relay):
    return make_relay(start=False)


@pytest.mark.parametrize("inodes", [False, True], ids=["no blocks", "no inodes either"])
def test_relay_starts_on_full_disk(stopped_relay, listen, tmp_path, inodes):
    profiles = stopped_relay.enroll("alice"), stopped_relay.enroll("bob")
    fill = 'mkdir "$2"; cp -a "$1"/. "$2"; mount -t tmpfs -o size=1m,nr_inodes=64 none "$1"; cp -a "$2"/. "$1"; '
    fill += 'cat /dev/zero >"$1/fill" 2>&- || true'
    if inodes:
        fill += '; for i in $(seq 64); do touch "$1/$i" 2>&- || true; done'
    start_relay(stopped_relay, make_mount_prefix(fill, stopped_relay.dir, tmp_path / "copy"))
    stopped_relay.wait_for_log("No space left on device" if not inodes else "commands cannot reach this relay")
    assert_relay_delivers(stopped_relay, listen, *profiles)


def test_read_only_directory_works_only_with_store_disabled(stopped_relay, listen):
    profiles = stopped_relay.enroll("alice"), stopped_relay.enroll("bob")
    for subcommand in ("check", "serve"):
        assert (
            "THRONGD_STATE"
            in run_throngd(make_read_only_prefix(stopped_relay.dir), stopped_relay, subcommand, code=1).stderr
        )
    stopped_relay.configure({"store.enabled": "off"})
    run_throngd(make_read_only_prefix(stopped_relay.dir), stopped_relay, "check")
    start_relay(stopped_relay, make_read_only_prefix(stopped_relay.dir))
    assert_relay_delivers(stopped_relay, listen, *profiles)
    assert "SIGHUP" in stopped_relay.throngd("revoke", "alice", code=1).stderr
    stopped_relay.reload()
    assert "revoked" in run("throng", "-p", profiles[0], "send", "bob", "again", code=1).stderr


def test_state_directory_allows_read_only_key_directory(stopped_relay, listen, tmp_path):
    eve = stopped_relay.enroll("eve")
    stopped_relay.throngd("revoke", "eve")
    keys = {path.name: path.read_bytes() for path in stopped_relay.dir.iterdir()}
    state = tmp_path / "state"
    env = {**os.environ, "THRONGD_STATE": str(state)}
    assert "create that directory" in stopped_relay.throngd("check", code=1, env=env).stderr
    state.mkdir()
    start_relay(stopped_relay, make_read_only_prefix(stopped_relay.dir), env=env)
    wait_for((state / "running").exists)
    alice = tmp_path / "alice.profile"
    run_throngd(make_read_only_prefix(stopped_relay.dir), stopped_relay, "enroll", "alice", "-o", alice, env=env)
    run("throng", "-p", alice, "put", "colour", "green")
    stopped_relay.throngd("backup", "-o", tmp_path / "copy.mdb", env=env)
    assert "alice" in stopped_relay.throngd("clients", env=env).stdout
    listener = listen(alice)
    run_throngd(make_read_only_prefix(stopped_relay.dir), stopped_relay, "revoke", "alice", env=env)
    assert "revoked" in listener.wait(code=1).stderr
    assert "revoked" in run("throng", "-p", eve, "get", "colour", code=1).stderr
    assert {path.name: path.read_bytes() for path in stopped_relay.dir.iterdir()} == keys


def test_check_fails_whenever_serve_fails(stopped_relay):
    def run_check_and_serve(prefix, *flags):
        return [
            run_throngd(prefix, stopped_relay, subcommand, *flags, code=1).stderr for subcommand in ("check", "serve")
        ]

    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        with socket.socket(type=kind) as bound_socket:
            bound_socket.bind(("127.0.0.1", stopped_relay.port))
            assert all("free the port" in text for text in run_check_and_serve([]))
    assert all(
        "admin.listen" in text for text in run_check_and_serve([], "--set", f"admin.listen={stopped_relay.address}")
    )
    assert all(
        "relay.workers" in text for text in run_check_and_serve(["prlimit", "--nofile=64"], "--set", "relay.workers=16")
    )
    stopped_relay.start().throngd("check")


def test_privileged_port_error_names_required_capability(stopped_relay):
    namespace_prefix = [*UNSHARE, "--net", "setpriv", "--bounding-set=-net_bind_service"]
    if subprocess.run([*namespace_prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a machine that allows network namespaces")
    for subcommand in ("check", "serve"):
        assert (
            "CAP_NET_BIND_SERVICE"
            in run_throngd(
                namespace_prefix, stopped_relay, subcommand, "--set", "relay.listen=0.0.0.0:443", code=1
            ).stderr
        )


def test_systemd_unit_allows_binding_privileged_port():
    unit = (ROOT / "deploy/systemd/throngd.service").read_text().splitlines()
    assert {"AmbientCapabilities=CAP_NET_BIND_SERVICE", "CapabilityBoundingSet=CAP_NET_BIND_SERVICE"} <= set(unit)


def test_empty_settings_file_and_excessive_memory_budget_warn(stopped_relay):
    assert stopped_relay.throngd("check").stderr == ""
    assert "may be killed" in stopped_relay.throngd("check", "--set", "relay.max_memory=16000G").stderr
    (stopped_relay.dir / "throngd.conf").write_text("")
    flags = ("--set", f"relay.listen={stopped_relay.address}", "--set", f"admin.listen={stopped_relay.admin}")
    assert "throngd.conf is empty" in stopped_relay.throngd("check", *flags).stderr
    stopped_relay.start(*flags).wait_for_log("throngd.conf is empty")


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", "mkdir -p a/b; echo 100000 100000 >a/b/cpu.max; echo max >a/b/memory.max; echo $M >a/memory.max"),
        ("0::/", "echo 50000 100000 >cpu.max; echo $M >memory.max"),
        (
            "4:memory:/docker/1\\n3:cpuset:/\\n2:cpu,cpuacct:/docker/1",
            "mkdir cpu memory; echo 100000 >cpu/cpu.cfs_quota_us; echo 100000 >cpu/cpu.cfs_period_us; "
            "echo $M >memory/memory.limit_in_bytes",
        ),
    ],
    ids=["version 2, nested", "version 2, in a container", "version 1, in a container"],
)
def test_defaults_fit_cgroup_of_one_cpu_and_256_mib(make_relay, membership, files):
    """The cgroup is a set of plain files, mounted over the real ones for this relay alone."""
    script = f"mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; M={256 << 20}; {files}; "
    script += f"printf '{membership}\\n' >membership; mount --bind membership /proc/$$/cgroup"
    relay = make_relay({"relay.workers": None}, start=False).start(prefix=make_mount_prefix(script))
    assert relay.metric("throng_workers") == 1
    assert relay.metric("throng_memory_budget_bytes") == 128 << 20


def test_environment_overrides_file_and_flags_override_environment(make_relay):
    relay = make_relay({"relay.max_memory": "64M"}, start=False)
    env = {**os.environ, "THRONGD_RELAY_MAX_MEMORY": "96M", "THRONGD_RELAY_WORKERS": "2", "THRONGD_PORT": "tcp://x"}
    relay.start("--set", "relay.workers=3", env={**env, "THRONGD_RELAY_LISEN": "x"})
    relay.reload()
    assert (relay.metric("throng_memory_budget_bytes"), relay.metric("throng_workers")) == (96 << 20, 3)
    relay.wait_for_log("THRONGD_RELAY_LISEN is not a setting, and is ignored; did you mean THRONGD_RELAY_LISTEN?")
    assert "THRONGD_PORT" not in relay.log
    bad = {**env, "THRONGD_LIMITS_QUEUE": "lots"}
    assert 'THRONGD_LIMITS_QUEUE: "lots" is not a size' in relay.throngd("check", code=1, env=bad).stderr
    with pytest.raises(urllib.error.URLError):
        make_relay(start=False).start(env={**env, "THRONGD_ADMIN_LISTEN": "off"}).get("/healthz")


@pytest.mark.parametrize("arguments", [["sessions", "--json"], ["check", "--defaults"], ["clients"]])
def test_command_exits_silently_on_closed_stdout(relay, arguments):
    relay.enroll("alice")
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        build_command("throngd", *arguments, "--dir", relay.dir), stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_batch_leaves_only_complete_recorded_profiles(stopped_relay, spawn, tmp_path, signal_number):
    (tmp_path / "names").write_text("".join(f"meter-{i}\n" for i in range(30_000)))
    output_directory = tmp_path / "out"
    batch = spawn(
        "throngd", "enroll", "--batch", tmp_path / "names", "--dir", stopped_relay.dir, "-o", output_directory
    )
    batch.wait_for((output_directory / "meter-1.profile").exists)
    batch.signal(signal_number)
    assert "of 30000 names" in batch.wait(code=-signal_number).stderr
    registered = [line.split()[0] for line in stopped_relay.throngd("clients").stdout.splitlines()[1:]]
    assert {path.name for path in output_directory.iterdir()} == {f"{name}.profile" for name in registered}


def test_command_blocked_on_frozen_relay_exits_on_sigterm_as_pid_1(relay, spawn):
    pid_1_prefix = [*UNSHARE, "--pid", "--fork"]
    if subprocess.run([*pid_1_prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a machine that allows process namespaces")
    relay.process.freeze()
    waiting = spawn("throngd", "revoke", "alice", "--force", "--dir", relay.dir, prefix=pid_1_prefix)
    waiting.wait_for(lambda: "alice" in (relay.dir / "revoked").read_text())
    with open(f"/proc/{waiting.pid}/task/{waiting.pid}/children") as children:
        os.kill(int(children.read()), signal.SIGTERM)
    waiting.wait(code=128 + signal.SIGTERM)
