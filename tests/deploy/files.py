"""Read the commands, environments and probes out of the files in deploy/, as each platform would."""

import configparser
import json
import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
UNIT = DEPLOY / "shardmill-worker.service"
PASSWORD, TOKEN = os.urandom(16).hex(), os.urandom(16).hex()


class Service(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    probes: list[list[str]]
    address: str = ""  # Where the other services find it.
    stop_seconds: int = 0  # From SIGTERM to SIGKILL.


def image_instructions():
    """The last of each kind, which are those of the final stage."""
    return dict(re.findall(r"^([A-Z]+) (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE))


def _entrypoint():
    return json.loads(image_instructions()["ENTRYPOINT"])


def compose():
    given = {
        "REDIS_PASSWORD": PASSWORD,
        "SHARDMILL_TOKEN": TOKEN,
        "SHARDMILL_DATA": "/srv/data",
        "SHARDMILL_USER": "1000:1000",
    }
    text = (DEPLOY / "compose.yaml").read_text()
    # Only the form that refuses an unset variable is filled in, so one with a default breaks the tests.
    text = re.sub(r"\$\$|\$\{(\w+):\?[^}]*\}", lambda found: given[found[1]] if found[1] else "$", text)
    services = {}
    for name, service in yaml.safe_load(text)["services"].items():
        form, *probe = service["healthcheck"]["test"]
        services[name] = Service(
            [*(_entrypoint() if "build" in service else []), *service["command"]],
            service["environment"],
            [["sh", "-c", *probe] if form == "CMD-SHELL" else probe],
            f"{name}:6379",
            int(service.get("stop_grace_period", "10s").removesuffix("s")),
        )
    return services


def manifests():
    folder = DEPLOY / "kubernetes"
    names = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    return [found for name in names for found in yaml.safe_load_all((folder / name).read_text())]


def pods():
    return [found["spec"]["template"] for found in manifests() if "template" in found["spec"]]


def kubernetes():
    services = {}
    for pod in pods():
        (container,) = pod["spec"]["containers"]
        ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
        probes = [_probe(probe, ports) for key, probe in container.items() if key.endswith("Probe")]
        services[container["name"]] = Service(
            container.get("command") or [*_entrypoint(), *container["args"]],
            _environment(container["env"]),
            list(filter(None, probes)),
            _address(pod["metadata"]["labels"], ports),
            pod["spec"].get("terminationGracePeriodSeconds", 30),
        )
    return services


def _environment(variables):
    secrets, environment = {("shardmill", "redis-password"): PASSWORD, ("shardmill", "token"): TOKEN}, {}
    for variable in variables:
        if source := variable.get("valueFrom"):
            value = secrets[source["secretKeyRef"]["name"], source["secretKeyRef"]["key"]]
        else:
            value = re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], variable["value"])
        environment[variable["name"]] = value
    return environment


def _probe(probe, ports):
    if request := probe.get("httpGet"):
        url = f"http://127.0.0.1:{ports[request['port']]}{request['path']}"
        return ["python", "-c", f"import urllib.request; urllib.request.urlopen({url!r})"]
    return probe.get("exec", {}).get("command")


def _address(labels, ports):
    for found in manifests():
        if found["kind"] == "Service" and found["spec"]["selector"].items() <= labels.items():
            (port,) = found["spec"]["ports"]
            assert port["targetPort"] in ports
            return f"{found['metadata']['name']}:{port['port']}"
    return ""


def systemd():
    """The unit brings no Redis, and its environment file is the operator's, so both are Compose's."""
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    settings, others = unit["Service"], compose()
    environment = {"SHARDMILL_REDIS": others["worker"].environment["SHARDMILL_REDIS"]}
    command = shlex.split(settings["ExecStart"])
    worker = Service(command, environment, [], stop_seconds=settings.getint("TimeoutStopSec"))
    return {"redis": others["redis"], "worker": worker}
