import subprocess

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import opserve
from tests.support.http import make_http_client
from tests.support.processes import start_private_service, start_server, wait_until


def get_metric_samples(client):
    """Return each metric's value, keyed by its name and label values."""
    families = text_string_to_metric_families(client.metrics())
    return {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}


def test_metrics_follow_requests_memory_and_restarts_with_bounded_labels():
    with start_private_service() as (client, service), make_http_client(client) as http:
        ref = client.keep_tensor(np.ones(1 << 20, np.int8))
        service.children()[0].kill()
        for _ in range(1500):
            client.run("add", 1, 2)
        for i in range(5):
            http.get(f"/mine{i}"), http.get(f"/v1/ops/mine{i}"), http.request("PATCH", "/v1/ops")
        samples = get_metric_samples(client)
        assert "mine" not in str(samples) and "PATCH" not in str(samples)
        assert samples["opserve_requests_total", "POST /v1/ops/{op}", "200"] == 1500
        assert samples["opserve_requests_total", "GET /v1/ops/{op}", "404"] == 5
        assert samples["opserve_phase_seconds_count", "compute"] == 1500
        assert samples["opserve_phase_seconds_sum", "compute"] > 0
        assert samples["opserve_plan_cache_lookups_total", "miss"] == 1
        assert samples["opserve_worker_restarts_total", "cpu"] == 1
        assert samples["opserve_memory_bytes", "memory"] == 1 << 20
        del ref
        wait_until(lambda: get_metric_samples(client)["opserve_memory_bytes", "memory"] == 0)


def test_the_startup_line_lists_devices_and_limits_and_an_unread_log_does_not_block():
    with (
        start_server("--rank=7", stderr=subprocess.PIPE) as (url, process),
        opserve.Client(url) as client,
    ):
        assert "devices: cpu" in process.first_line and "rank 7" in process.first_line
        assert all(client.run("add", 1.0, float(i)) == i + 1 for i in range(3000))
        process.terminate()
        assert process.wait(20) == 0
