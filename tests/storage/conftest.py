import os

import pytest

from ckptfs.storage import cache
from ckptfs.storage.remote import ahead, calls, lookup, schemes, urls
from tests.support import clouds, servers

_ENDPOINTS = ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


@pytest.fixture(scope="package", autouse=True)
def loopback_only(tmp_path_factory):
    """No client may find the user's settings, or look for a metadata service."""
    absent = str(tmp_path_factory.mktemp("settings") / "absent")
    settings = {
        "AWS_ACCESS_KEY_ID": servers.KEY_ID,
        "AWS_SECRET_ACCESS_KEY": servers.SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        # Without these, gcsfs asks a metadata service where it runs, and Google about the token.
        "NO_GCE_CHECK": "true",
        "FETCH_RAW_TOKEN_EXPIRY": "false",
        "FSSPEC_GS_TOKEN": "anon",
        "HF_TOKEN": clouds.TOKEN,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NETRC": os.devnull,
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "FSSPEC_CONFIG_DIR"), absent),
    }
    with pytest.MonkeyPatch.context() as patch, servers.Server(None) as front:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_", "GOOGLE_", "GCE_")) or name.lower() in _PROXIES:
                patch.delenv(name)
        for name, value in (settings | dict.fromkeys(_ENDPOINTS, front.url)).items():
            patch.setenv(name, value)
        from fsspec.config import conf

        for protocol in list(conf):
            patch.delitem(conf, protocol)
        patch.setitem(conf, "gs", {"token": "anon"})
        yield front
    schemes.disconnect()


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch):
    monkeypatch.setattr(calls, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(lookup, "CURRENT_SECONDS", 0)
    monkeypatch.setattr(urls, "_secrets", {})
    ahead._runs.clear()
    lookup.forget()
    yield
    cache.resize(cache.DEFAULT_SIZE)


@pytest.fixture(scope="package")
def s3_client(loopback_only):
    import boto3

    with servers.s3_endpoint() as endpoint:
        loopback_only.answer = servers.passing_on_to(endpoint)
        yield boto3.Session().client("s3", endpoint_url=endpoint)


@pytest.fixture
def bucket(loopback_only, s3_client):
    made = servers.Bucket(loopback_only, s3_client)
    loopback_only.log.clear()
    yield made
    loopback_only.heal()
    for name in made.names():
        made.delete(name)
    s3_client.delete_bucket(Bucket=made.name)


@pytest.fixture
def web(tmp_path_factory):
    root = tmp_path_factory.mktemp("web")
    with servers.Server(servers.files_in(root)) as server:
        yield servers.Web(server, root)


@pytest.fixture
def gcs(monkeypatch):
    from fsspec.config import conf

    with clouds.Gcs() as made:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", made.server.url)
        monkeypatch.setitem(conf, "gs", {"token": clouds.TOKEN, "endpoint_url": made.server.url})
        schemes.disconnect()
        yield made


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    with clouds.Hub() as made:
        monkeypatch.setenv("HF_ENDPOINT", made.server.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        # It reads the environment once, and another test may have imported it.
        read = {"ENDPOINT": made.server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in read.items():
            monkeypatch.setattr(constants, name, value)
        schemes.disconnect()
        yield made


@pytest.fixture(params=["bucket", "gcs"])
def store(request):
    """One that can be written to."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["bucket", "web"])
def place(request):
    return request.getfixturevalue(request.param)
