"""What a URL is called, and where its secrets go."""

import base64
import subprocess
import sys
import traceback

import numpy as np
import pytest

import ckptfs
from ckptfs import storage
from ckptfs.errors import UsageError
from tests.support import cli, servers
from tests.support.kinds import KINDS, kinds

TENSORS = {"w": np.arange(50_000, dtype=np.float32)}
QUERY = "X-Amz-Signature=hunter2%2F%3d&X-Amz-Expires=60"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (f"https://me:hunter2@host:8/a//b/../m.npz?{QUERY}#part", "https://host:8/a/m.npz"),
        ("HTTPS://hunter2@host/a b/?download=true", "https://host/a%20b"),
        ("https://host/c/m.npz?sv=1&se=2&sp=r&sig=hunter2", "https://host/c/m.npz"),
        ("sftp://me:hunter2@host/run", "sftp://me@host/run"),
        ("hf://org/repo@main/m.npz", "hf://org/repo@main/m.npz"),
        ("s3://bucket/a b#c/", "s3://bucket/a b#c"),
        ("file:///runs/a%20b", "/runs/a b"),
    ],
)
def test_a_name_has_no_secrets_and_is_the_same_in_another_process(typed, name):
    assert storage.name_of(typed) == name == storage.name_of(name) == storage.name_of(storage.with_secrets(name))


def test_a_query_that_chooses_the_file_is_part_of_its_identity(web):
    web.put("one", b"1")
    web.put("two", b"2")
    files = web.server.answer

    def by_query(exchange, body):
        exchange.target = "/files/" + exchange.target.partition("id=")[2][:3]
        return files(exchange, body)

    web.server.answer = by_query
    one, two, again = (storage.name_of(f"{web.url}/get?id={query}") for query in ("one", "two", "one&token=new"))
    assert one == again
    assert [storage.open_file(name).read() for name in (one, two)] == [b"1", b"2"]
    assert not any("Authorization" in exchange.headers for exchange in web.server.log)
    with pytest.raises(UsageError, match="Give the whole URL again"):
        storage.name_of("https://query-0123456789ab@host/get")


@pytest.mark.parametrize(
    "typed", ["s3://key:hunter2@b/m", "s3://key:hunter2/x@b/m", "s3://b/m?sig=hunter2", "http://me:hunter2/x@h/m"]
)
def test_a_refused_url_is_not_repeated(typed):
    with pytest.raises(UsageError) as caught:
        storage.name_of(typed)
    assert "hunter2" not in str(caught.value)


@kinds("tensorflow", "safetensors-shards")
def test_the_login_and_query_go_unchanged_to_every_file_of_the_checkpoint(kind, web, tmp_path):
    kind.save(tmp_path, TENSORS)
    url = f"{servers.put_all(web, tmp_path)}/{kind.file_name}?{QUERY}".replace("//", "//me:p%40ss@")
    with ckptfs.open(url) as checkpoint:
        np.testing.assert_array_equal(checkpoint["w"], TENSORS["w"])
    assert {exchange.target.partition("?")[2] for exchange in web.server.log} == {QUERY}
    logins = {exchange.headers["Authorization"] for exchange in web.server.log}
    assert logins == {"Basic " + base64.b64encode(b"me:p@ss").decode()}


def test_hdf5_strings_are_read_through_a_signed_url(web, tmp_path):
    """Another process tries them first, and needs the signature too."""
    import h5py

    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["names"] = np.array(["a", "bc"], h5py.string_dtype())
    url = servers.put_all(web, tmp_path) + "/model.h5?sig=1"
    with ckptfs.open(url) as checkpoint:
        web.server.log.clear()
        assert checkpoint["names"].tolist() == [b"a", b"bc"]
    assert {exchange.target for exchange in web.server.log} == {"/files/run/model.h5?sig=1"}


def test_a_presigned_url_is_read_though_every_other_name_is_refused(bucket, tmp_path):
    import boto3
    from botocore.config import Config

    KINDS["safetensors"].save(tmp_path, TENSORS)
    servers.put_all(bucket, tmp_path)
    signer = boto3.Session().client("s3", endpoint_url=bucket.server.url, config=Config(signature_version="s3v4"))
    url = signer.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "run/model.safetensors"})
    bucket.server.fail(403, when=lambda exchange: not url.endswith(exchange.target))
    with ckptfs.open(url) as checkpoint:
        np.testing.assert_array_equal(checkpoint["w"], TENSORS["w"])
    assert cli.data("status", url)["checkpoint"] == url.partition("?")[0]


@pytest.mark.parametrize("fault", [403, 404, 500, "reset"])
def test_no_error_holds_a_secret(web, fault):
    web.server.fail(fault)
    url = f"{web.url}/model.npz?{QUERY}".replace("//", "//me:hunter2@")
    for words in (["tensors", url], ["status", url, url], ["steps", url], ["diff", url, url], ["gc", url]):
        assert "hunter2" not in cli.fails(*words)
    with pytest.raises(ckptfs.CkptfsError) as caught:
        ckptfs.open(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_file_url_is_the_local_checkpoint(tmp_path):
    path = KINDS["npz"].save(tmp_path / "a b", TENSORS)
    url = (tmp_path / "a b/model.npz").as_uri()
    assert cli.data("status", url)["checkpoint"] == path
    cli.ok("convert", url, (tmp_path / "new one.safetensors").as_uri())
    assert list(KINDS["safetensors"].load(tmp_path / "new one.safetensors")) == ["w"]


def run_python(program, *arguments):
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)


def test_a_local_command_imports_nothing_remote(tmp_path):
    program = "import sys; from ckptfs.cli.main import run; run(['tensors', sys.argv[1]]); print(*sys.modules)"
    modules = set(run_python(program, KINDS["tensorflow"].save(tmp_path, TENSORS)).stdout.split())
    assert "ckptfs.storage.files" in modules
    assert not modules & {"ckptfs.storage.remote", "fsspec", "asyncio", "aiohttp"}


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("https", "http")])
def test_a_missing_library_gives_the_command_that_installs_it(scheme, extra):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['fsspec', 's3fs', 'gcsfs', 'aiohttp']));"
        "from ckptfs.cli.main import run; run(['tensors', sys.argv[1]])"
    )
    assert f"pip install '.[{extra}]'" in run_python(program, f"{scheme}://127.0.0.1/model.npz").stderr
