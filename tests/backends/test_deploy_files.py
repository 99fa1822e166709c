"""collector-config/ and deploy/, before the real tools that read them."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from otelprof._core.version import __version__
from tests.support import kubernetes
from tests.support.backends import ROOT, free_port, load_yaml, output_of, program

CONFIGS = ROOT / "collector-config"
MANIFEST = load_yaml(CONFIGS / "distribution/manifest.yaml")


def validate(*arguments, **env):
    output_of(program("otelcol"), "validate", *arguments, env=env)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
@pytest.mark.parametrize("host", [None, "::1"])
def test_the_collector_accepts_each_file(path, host):
    validate(f"--config={path}", **({"LISTEN_HOST": host} if host else {}))


def test_the_distribution_has_just_the_components_in_use():
    built = yaml.safe_load(output_of(program("otelcol"), "components"))
    configs = [load_yaml(path) for path in CONFIGS.glob("*.yaml")]
    for kind in ("receivers", "processors", "exporters", "extensions"):
        used = {name.partition("/")[0] for config in configs for name in config.get(kind, ())}
        assert {component["name"] for component in built[kind]} == used


@pytest.fixture(scope="module")
def services():
    file = ROOT / "deploy/compose/compose.yaml"
    text = output_of(program("docker-compose"), "--file", file, "config", "--format", "json")
    return json.loads(text)["services"]


def on_the_host(service, text):
    for volume in service["volumes"]:
        text = text.replace(volume["target"], volume["source"], 1)
    return text


def test_compose_is_pinned_local_and_mounts_what_exists(services):
    assert set(services) == {"collector", "jaeger", "tempo", "prometheus", "grafana"}
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service.get("volumes", ()):
            assert volume["type"] == "volume" or Path(volume["source"]).exists()


def test_the_collector_accepts_the_command_of_compose(services):
    collector = services["collector"]
    arguments = [on_the_host(collector, word) for word in collector["command"]]
    validate(*arguments, **collector["environment"])


def test_promtool_accepts_the_configuration_and_rules():
    config = ROOT / "deploy/prometheus/prometheus.yaml"
    output_of(program("promtool"), "check", "config", "--lint=all", "--lint-fatal", config)


def test_images_have_the_versions_that_are_tested():
    files = [path for path in (ROOT / "deploy").rglob("*") if path.is_file()]
    text = "".join(path.read_text() for path in files)
    assert set(re.findall(r"collector-contrib:(\S+)", text)) == {MANIFEST["dist"]["version"]}
    assert set(re.findall(r"otelprof(?::|, newTag: )(\d[\d.]+)", text)) == {__version__}


def test_the_operator_gets_the_sidecar_configuration(tmp_path):
    spec = kubernetes.build("operator")["OpenTelemetryCollector", "otelprof"]["spec"]
    text = (CONFIGS / "sidecar.yaml").read_text()
    sidecar = yaml.safe_load(re.sub(r"\$\{env:\w+:-(.*?)}", r"\1", text))
    del sidecar["extensions"]["health_check"], sidecar["service"]["telemetry"]
    sidecar["service"]["extensions"].remove("health_check")
    assert spec["config"] == sidecar
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(spec["config"]))
    validate(f"--config={tmp_path / 'config.yaml'}")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with kubernetes.api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


@pytest.mark.parametrize("folder", [".", "operator"])
def test_the_api_server_admits_the_manifests_as_restricted(api, folder):
    namespace = folder.strip(".") or "all"
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    metadata = {"name": namespace, "labels": labels}
    assert not api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    objects = kubernetes.build(folder)
    objects.pop(("OpenTelemetryCollector", "otelprof"), None)  # only the operator defines it
    for (kind, name), item in objects.items():
        assert not api.create(item, namespace), name
        if kind in ("Job", "Deployment"):
            spec = item["spec"]["template"]["spec"]
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
            assert not api.create(pod, namespace), name
            for volume in spec["volumes"]:
                if "configMap" in volume:
                    assert ("ConfigMap", volume["configMap"]["name"]) in objects
            for container in spec["containers"] + spec.get("initContainers", []):
                assert "memory" in container["resources"]["limits"]

    # The policy is really in force.
    del spec["securityContext"]
    (objection,) = api.create({**pod, "metadata": {"name": "loose"}}, namespace)
    assert "violates PodSecurity" in objection


def test_the_slurm_script_on_one_node(jobs, shipped, tmp_path):
    for name, body in (("srun", 'exec "$@"'), ("scontrol", "echo 127.0.0.1")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NAME": "train", "JOB_ID": 77, "JOB_NODELIST": "n", "NNODES": 1, "NODEID": 0}
    job = jobs.command(
        "bash",
        ROOT / "deploy/slurm/train.sbatch",
        ROOT / "examples/unmodified.py",
        PATH=f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        TMPDIR=tmp_path,
        RANKS_PER_NODE=2,
        FIRST_NODE_PORT=free_port(),
        GLOO_SOCKET_IFNAME="lo",
        OTEL_EXPORTER_OTLP_ENDPOINT=os.environ["OTELPROF_ENDPOINT"],
        **{f"SLURM_{name}": value for name, value in slurm.items()},
    )
    assert "unsent" not in job.finish().err.lower()
    spans = shipped()
    assert list(spans.steps(0)) == list(spans.steps(1)) == [5, 6]
    assert {span.resource["otelprof.run.id"] for span in spans} == {"77"}
