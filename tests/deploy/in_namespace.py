"""Runs each deployment's own commands. `test_deployments.py` runs this in a network namespace."""

import contextlib
import socket
from dataclasses import replace

import httpx
import pytest
import yaml

import opserve
from tests.deploy import manifests
from tests.deploy.sandbox import Sandbox

URL = "http://127.0.0.1:8000"
# Kubernetes sets these for a Service named opserve, unless a pod disables service links.
SERVICE_LINKS = {"OPSERVE_PORT": "tcp://127.0.0.2:80", "OPSERVE_SERVICE_HOST": "127.0.0.2"}


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        yield sandbox


def add_variables(container, variables):
    return replace(container, environment=container.environment | variables)


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def is_ready(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def read_api_key(sandbox, container):
    result = sandbox.run(container, ["opserve", "key"])
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def check_service(api_key, *, is_on_cluster=False):
    """Assert that the service computes, on a Ray node if `is_on_cluster`."""
    with opserve.Client(URL, api_key=api_key) as client:
        assert client.run("add", [3, 1], [1, 1]).tolist() == [4, 2]
        assert bool(client.devices()[0].get("node")) == is_on_cluster


def test_the_image_starts_and_is_healthy_despite_service_links(sandbox):
    container = add_variables(manifests.parse_image("cpu"), SERVICE_LINKS)
    sandbox.start_container(container)
    check_service(read_api_key(sandbox, container))
    other_port = add_variables(container, {"OPSERVE_PORT": "8001"})
    assert "ConnectError" in sandbox.run(other_port, container.health_command).stderr


def test_every_compose_profile_has_a_test():
    services = manifests.load_compose_services().values()
    profiles = {profile for service in services for profile in service.get("profiles", [])}
    assert profiles == {"gpu", "prometheus", "ray"}


def test_the_default_compose_service_with_the_prometheus_profile(sandbox):
    service = manifests.parse_compose_service("opserve")
    sandbox.start_container(service)
    check_service(read_api_key(sandbox, service))

    prometheus = manifests.parse_compose_service("prometheus")
    config = yaml.safe_load((manifests.ROOT / "deploy/prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    (target,) = job["static_configs"][0]["targets"]
    code = """import httpx, pathlib, sys
headers = {"Authorization": f"Bearer {pathlib.Path(sys.argv[2]).read_text().strip()}"}
print(httpx.get(f"http://{sys.argv[1]}/metrics", headers=headers).raise_for_status().text)"""
    command = ["python3", "-c", code, target, job["authorization"]["credentials_file"]]
    result = sandbox.run(prometheus, command)
    assert "opserve_requests_total" in result.stdout, result.stderr


def test_the_gpu_profile(sandbox):
    service = manifests.parse_compose_service("opserve-gpu")
    sandbox.start_container(service)
    check_service(read_api_key(sandbox, service))
    result = sandbox.run(service, ["sh", "-c", 'mkdir -p "$CUPY_CACHE_DIR"'])
    assert result.returncode == 0, result.stderr


def test_the_ray_profile_and_the_error_for_a_missing_or_wrong_token(sandbox):
    head, worker, service = map(
        manifests.parse_compose_service, ["ray-head", "ray-worker", "opserve-ray"]
    )
    for container in (head, worker, service):
        sandbox.start_container(container)
    check_service(read_api_key(sandbox, service), is_on_cluster=True)

    image = manifests.parse_image("ray")
    for container in (image, add_variables(image, {"RAY_AUTH_TOKEN": "wrong"})):
        result = sandbox.run(container, ["opserve", "serve", "--port=0", "--ray=ray-head:6379"])
        assert result.returncode == 1
        assert "the token is missing or wrong; set RAY_AUTH_TOKEN" in result.stderr
        assert "Traceback" not in result.stderr


def test_the_kuberay_manifest(sandbox):
    specs, secrets = manifests.load_kubernetes_specs(), manifests.create_kubernetes_secrets()
    head, (worker,) = specs["RayCluster"]["headGroupSpec"], specs["RayCluster"]["workerGroupSpecs"]
    for group, role in ((head, "--head"), (worker, "--address=opserve-head-svc:6379")):
        sandbox.start_container(manifests.parse_ray_group(group, secrets, role))
        port = group["template"]["spec"]["containers"][0]["readinessProbe"]["tcpSocket"]["port"]
        sandbox.wait_until(lambda port=port: is_listening(port))

    template = specs["StatefulSet"]["template"]
    assert template["spec"]["enableServiceLinks"] is False
    sandbox.start_container(manifests.parse_pod(template, secrets))
    probe = template["spec"]["containers"][0]["readinessProbe"]["httpGet"]
    sandbox.wait_until(lambda: is_ready(f"http://127.0.0.1:{probe['port']}{probe['path']}"))
    check_service(secrets["opserve", "key"], is_on_cluster=True)


def test_the_commands_of_the_scaling_page(sandbox):
    command = ["sh", "-e", "-c", manifests.read_scaling_script()]
    sandbox.start_container(manifests.Container(command=command))
    sandbox.wait_until(lambda: is_ready(f"{URL}/health/ready"))
    check_service(None, is_on_cluster=True)
