"""deploy/monitoring/grafana.json, against a real Prometheus that has scraped a real relay."""

import json
import re
import shutil
import urllib.parse
import urllib.request

import pytest
from harness import DEFAULT_TIMEOUT, reserve_port
from peer import expect_refusal
from programs import ROOT, run

DASHBOARD = json.loads((ROOT / "deploy/monitoring/grafana.json").read_text())


@pytest.mark.release_only
def test_every_dashboard_query_returns_data(cluster, spawn, tmp_path):
    cluster.add_nats()
    node = cluster.add_node({"backplane.store": "true"})
    address = f"127.0.0.1:{reserve_port()}"
    job = {"job_name": "throng", "scrape_interval": "200ms", "static_configs": [{"targets": [node.relay.admin]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    prometheus = spawn(
        shutil.which("prometheus"),
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    )
    prometheus.wait_for_stderr("Server is ready")

    def run_query(text):
        for name, value in (("$job", "throng"), ("$instance", ".*"), ("$__rate_interval", "1m")):
            text = text.replace(name, value)
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            url, timeout=DEFAULT_TIMEOUT
        ) as response:
            return json.load(response)["data"]["result"]

    prometheus.wait_for(lambda: run_query("throng_build_info"), "the first scrape")
    alice, bob = node.connect("alice"), node.connect("bob")
    for port in (0, 1):
        alice.send(alice.address_of("bob", port))
    bob.receive()
    alice.close()
    with expect_refusal("suite_refused"):
        node.connect("alice", suite=99)
    run("throng", "-p", node.relay.enroll("carol"), "put", "key", "value")

    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert run_query(series)[0]["metric"][label]
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        found = prometheus.wait_for(
            lambda text=target["expr"]: [row for row in run_query(text) if row["value"][1] != "NaN"], target["expr"]
        )
        assert set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))) <= set(found[0]["metric"])
