"""All of `deploy/` that can be checked without a Docker engine or a cluster."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import typer
import yaml

from tests.support.commands import ROOT, run
from tests.support.hub import THINKING_MODEL, model_folder
from tests.support.redis import redis_server
from tests.support.server import Server
from tests.support.upstream import Upstream
from thinkroute.router.cli import app
from thinkroute.router.server.process import FLUSH_SECONDS
from thinkroute.router.stores.replication import LAST_FLUSH

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
MANIFESTS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest
    for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
    for manifest in yaml.safe_load_all(path.read_text())
}
VARIABLES = {flag.envvar for flag in typer.main.get_command(app).commands["serve"].params}


def instructions(name):
    return re.findall(rf"(?m)^{name} (.*)", DOCKERFILE)


def check_settings(variables, seconds_until_killed):
    assert {name for name in variables if name.startswith("THINKROUTE_")} <= VARIABLES
    assert int(variables["THINKROUTE_GRACE"]) + FLUSH_SECONDS + LAST_FLUSH < seconds_until_killed


@pytest.mark.parametrize("key", MANIFESTS, ids="/".join)
def test_a_manifest_follows_its_kubernetes_schema(key):
    assert kubernetes_validate.validate(MANIFESTS[key], "1.33", strict=True) == "1.33"


def test_a_pod_has_known_settings_a_secret_key_and_time_to_drain():
    pod = MANIFESTS["Deployment", "thinkroute"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    secrets = {variable["name"]: variable["valueFrom"]["secretKeyRef"] for variable in container["env"]}
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    variables = MANIFESTS["ConfigMap", "thinkroute"]["data"] | secrets
    check_settings(variables, pod["terminationGracePeriodSeconds"] - int(pause))
    assert "THINKROUTE_API_KEY" in secrets
    assert [str(pod["securityContext"]["runAsUser"])] == instructions("USER") != ["0"]


def test_the_upstreams_variable_is_read_as_several_urls(monkeypatch):
    monkeypatch.setenv(
        "THINKROUTE_UPSTREAM", MANIFESTS["ConfigMap", "thinkroute"]["data"]["THINKROUTE_UPSTREAM"]
    )
    context = typer.main.get_command(app).commands["serve"].make_context("serve", [])
    assert [httpx.URL(url).host for url in context.params["upstream"]] == [
        "engine-0.engine",
        "engine-1.engine",
    ]


def test_a_full_redis_drops_old_responses_before_live_logs():
    (container,) = MANIFESTS["Deployment", "thinkroute-redis"]["spec"]["template"]["spec"]["containers"]
    compose = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())
    assert compose["services"]["redis"]["command"] == container["args"]
    policy = container["args"][container["args"].index("--maxmemory-policy") + 1]
    live = [f"log:{number}" for number in range(10)]
    with redis_server() as redis, redis.client() as client:
        for key in live:
            client.set(key, "", ex=3600)
        for number in range(200):
            client.set(f"response:{number}", bytes(50_000), ex=86400)
        time.sleep(2)  # Redis notes use to the second.
        client.touch(*live)
        client.config_set("maxmemory-policy", policy, "maxmemory", client.info()["used_memory"])
        for number in range(200, 250):
            client.set(f"response:{number}", bytes(50_000), ex=86400)
        assert client.info()["evicted_keys"] > 0
        assert client.exists(*live) == len(live)


def test_compose_reads_its_file():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    command = ["docker-compose", "--file", ROOT / "deploy/compose.yaml", "config", "--format", "json"]
    bare = {"PATH": os.environ["PATH"]}
    assert b"THINKROUTE_API_KEY" in subprocess.run(command, env=bare, capture_output=True).stderr
    services = json.loads(run(*command, env=bare | {"THINKROUTE_API_KEY": "dummy"}))["services"]
    assert set(services) == {"replica-1", "replica-2", "redis", "vllm"}
    tested = re.search(r"vllm==(\S+)", (ROOT / "tests/support/engines/setup.sh").read_text())[1]
    assert services["vllm"]["image"] == f"vllm/vllm-openai:v{tested}"
    replica = services["replica-2"]
    check_settings(replica["environment"], int(replica["stop_grace_period"].removesuffix("s")))
    assert Path(replica["build"]["context"], replica["build"]["dockerfile"]).is_file()


@pytest.mark.heavy
def test_the_dockerfiles_commands_install_and_start_a_server(tokenizer, tmp_path):
    """Its build stage runs in an empty folder, and its entry point with only the image's variables."""

    def here(text):
        return text.replace("/opt/thinkroute", f"{tmp_path}/venv").replace("=/cache", f"={tmp_path}/cache")

    (source := tmp_path / "src").mkdir()
    for copy in instructions("COPY")[:-1]:
        for name in copy.split()[:-1]:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    install = here(instructions("RUN")[0]).replace("python -m venv", f"{sys.executable} -m venv")
    run("sh", "-c", install, cwd=source)
    shutil.rmtree(source)

    (variables,) = instructions("ENV")
    env = dict(pair.split("=") for pair in here(variables).replace("$PATH", os.defpath).split())
    with socket.create_server(("127.0.0.1", 0)) as free:
        env |= {"THINKROUTE_HOST": "127.0.0.1", "THINKROUTE_PORT": str(free.getsockname()[1])}
    start = [word for name in ("ENTRYPOINT", "CMD") for word in json.loads(instructions(name)[0])]
    probe = json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])
    assert subprocess.run(probe, env=env, capture_output=True).returncode != 0

    with Upstream(tokenizer) as upstream, (tmp_path / "log").open("w") as log:
        env |= {"THINKROUTE_MODEL": model_folder(THINKING_MODEL), "THINKROUTE_UPSTREAM": upstream.url}
        with subprocess.Popen(start, env=env, cwd=tmp_path, stderr=log) as process:
            try:
                server = Server(process, tmp_path / "log").wait_until_ready()
                run(*probe, env=env)
                ask = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
                reply = httpx.post(f"{server.url}/v1/messages", json=ask).json()
                assert reply["content"] == [{"type": "text", "text": "Hello."}]
                process.terminate()
                assert process.wait(30) == 0
            finally:
                process.kill()
