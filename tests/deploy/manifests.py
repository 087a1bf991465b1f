"""Parses the deployment files into the containers that they define."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
# The tests' virtual environment substitutes for the one that the image installs.
BASE_PATH = f"{Path(sys.executable).parent}:{os.defpath}"


@dataclass(frozen=True)
class Container:
    """A container's settings. `volumes` maps a mount point to a volume name, with `:ro` if so."""

    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": BASE_PATH})
    volumes: dict[str, str] = field(default_factory=dict)
    health_command: list[str] | None = None


def parse_image(target):
    """Return the container of the Dockerfile's stage `target`."""
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, arguments = line.partition(" ")
        match instruction:
            case "FROM":
                base, _, stage = arguments.split()
                stages[stage] = stages.get(base, Container())
                continue
            case "ENV":
                environment = stages[stage].environment
                expanded = arguments.replace("$PATH", environment["PATH"])
                assignments = dict(word.split("=", 1) for word in shlex.split(expanded))
                changes = {"environment": environment | assignments}
            case "VOLUME":
                changes = {"volumes": stages[stage].volumes | {arguments: "anonymous"}}
            case "ENTRYPOINT" | "CMD":
                name = "command" if instruction == "CMD" else "entrypoint"
                changes = {name: json.loads(arguments)}
            case "HEALTHCHECK":
                changes = {"health_command": json.loads(arguments.partition(" CMD ")[2])}
            case _:
                continue
        stages[stage] = replace(stages[stage], **changes)
    return stages[target]


def load_compose_services():
    """Return the services of docker-compose.yml, which must require no variable from the user."""
    text = (ROOT / "docker-compose.yml").read_text()
    assert "$" not in text.replace("$$", ""), "variable interpolation is not implemented"
    return yaml.safe_load(text.replace("$$", "$"))["services"]


def parse_compose_service(name):
    """Return the container of the Compose service `name`."""
    service = load_compose_services()[name]
    image = parse_image(service["build"]["target"]) if "build" in service else Container()
    # A variable without a value is passed through from the user's shell, where it is unset.
    assignments = [item.split("=", 1) for item in service.get("environment", []) if "=" in item]
    volumes = {
        mount_point: ":".join([source, *options])
        for source, mount_point, *options in (item.split(":") for item in service["volumes"])
        if not source.startswith("./")
    }
    health_command = image.health_command
    if "healthcheck" in service:
        health_command = service["healthcheck"].get("test", [])[1:] or None
    return Container(
        service.get("entrypoint", image.entrypoint),
        service.get("command", image.command),
        image.environment | dict(assignments),
        image.volumes | volumes,
        health_command,
    )


def load_kubernetes_specs():
    """Return the `spec` of each resource in deploy/kuberay.yaml, by kind."""
    resources = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    return {resource["kind"]: resource["spec"] for resource in resources}


def create_kubernetes_secrets():
    """Return the secrets that the commands at the top of kuberay.yaml create, by name and key."""
    text, secrets = (ROOT / "deploy/kuberay.yaml").read_text(), {}
    for name, literal in re.findall(
        r"kubectl create secret generic (\S+) --from-literal (.*)", text
    ):
        environment = os.environ | {"PATH": BASE_PATH}
        output = subprocess.check_output(f"echo {literal}", shell=True, env=environment, text=True)
        key, value = output.strip().split("=", 1)
        secrets[name, key] = value
    return secrets


def parse_pod(template, secrets):
    """Return the container of the pod `template`, with values from `secrets`."""
    (container,) = template["spec"]["containers"]
    image = parse_image(container["image"].removeprefix("opserve:"))
    environment = dict(image.environment)
    for variable in container.get("env", []):
        if "value" in variable:
            environment[variable["name"]] = variable["value"]
        else:
            reference = variable["valueFrom"]["secretKeyRef"]
            environment[variable["name"]] = secrets[reference["name"], reference["key"]]
    volumes = {mount["mountPath"]: mount["name"] for mount in container.get("volumeMounts", [])}
    return Container(container.get("command", []), container.get("args", []), environment, volumes)


def parse_ray_group(group, secrets, *role_options):
    """Return the container of `group`, with the command that the KubeRay operator generates."""
    options = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
    command = ["ray", "start", *role_options, *options, "--block"]
    return replace(parse_pod(group["template"], secrets), command=command)


def read_scaling_script():
    """Return the first shell block of docs/scaling.md, without its installation command."""
    block = re.search(r"```sh\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)[1]
    return "\n".join(line for line in block.splitlines() if not line.startswith("pip install"))
