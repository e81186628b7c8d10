"""Rules that hold for every Python test."""

import gc
import os
import signal
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

# A shell's background job starts with Ctrl-C ignored, as would the processes that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test may reach the user's own AWS account. This endpoint is no URL, so a test that forgets to
# name its own server is refused before it sends anything.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL="none",
    no_proxy="127.0.0.1,localhost," + os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")),
)

# Nor may one reach the user's trackers, report to their makers, or have W&B ask about the machine.
for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    WANDB_CONSOLE="off",
    WANDB_DISABLE_GIT="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
)


@dataclass
class S3Server:
    endpoint: str
    bucket: str
    access_key: str
    secret_key: str
    program: str

    def client(self, service="s3"):
        """A botocore client, to see and change the bucket independently."""
        import botocore.session

        return botocore.session.get_session().create_client(
            service,
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
        )


def describe_server(variables):
    if not variables.get("CHUNKPOINT_TEST_S3_ENDPOINT"):
        pytest.skip("MinIO is not on PATH, and micromamba or conda could not install it")
    fields = S3Server.__dataclass_fields__
    return S3Server(*(variables[f"CHUNKPOINT_TEST_S3_{field.upper()}"] for field in fields))


@pytest.fixture(scope="session")
def s3_server():
    """The MinIO that tests/run started, or under bare pytest one of the session's own."""
    if "CHUNKPOINT_TEST_S3_ENDPOINT" in os.environ:
        yield describe_server(os.environ)
        return
    hold = "env | grep ^CHUNKPOINT_TEST_S3_; echo; exec cat"
    argv = ["bash", ROOT / "tools/with-minio", "sh", "-c", hold]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        lines = iter(lambda: holder.stdout.readline().strip(), "")
        yield describe_server(dict(line.split("=", 1) for line in lines))


@pytest.fixture
def s3_store(s3_server, monkeypatch):
    """The s3:// address of a store that is not there yet, with the environment set for it."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.secret_key)
    return f"s3://{s3_server.bucket}/{uuid.uuid4().hex}"


@pytest.fixture
def s3_proxy(s3_server, s3_store, monkeypatch):
    """A server between the test and `s3_store` that fails on demand."""
    from support.s3_proxy import Proxy

    with Proxy(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def hub_cache(tmp_path_factory, monkeypatch):
    """An empty cache for the Hub, with none of the user's own token or settings."""
    home = tmp_path_factory.mktemp("huggingface")
    for prefix in ("HF", "HUGGINGFACE", "HUGGING_FACE"):
        for name in ("TOKEN", "TOKEN_PATH", "HUB_TOKEN", "HUB_CACHE", "HUB_OFFLINE"):
            monkeypatch.delenv(f"{prefix}_{name}", raising=False)
    monkeypatch.delenv("TRANSFORMERS_OFFLINE", raising=False)
    monkeypatch.setenv("HF_HOME", str(home))
    return home / "hub"


@pytest.fixture
def hub(hub_cache, monkeypatch):
    """A Hub on loopback, with the environment set for it."""
    from support.hub_server import Hub

    with Hub() as server, server.cdn:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing PyTorch makes a million lasting objects, which the collector need never walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    """Triton's bindings would report what is still frozen at exit as leaked."""
    gc.unfreeze()


def pytest_sessionfinish(session):
    """CI installs all that the tests need, so a skip there is a test that has stopped running."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") == "true" and reporter.stats.get("skipped"):
        reporter.write_line("\nA skipped test is a failure in CI.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
