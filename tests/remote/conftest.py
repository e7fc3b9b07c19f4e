"""An S3 server and a web server on the loopback address, each holding a copy of a folder."""

import base64
import http.server
import itertools
import logging
import os
import re
import tempfile
import threading
import traceback
from functools import partial
from pathlib import Path

import pytest

from segloader._core import urls

SECRET = "s3cr3t"
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def private(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own cache, and must leave no download behind."""
    monkeypatch.setenv("SEGLOADER_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("scratch")))
    yield
    assert list(scratch.glob(".writing-*")) == []


class Bucket:
    """Filled and read through boto3, which the code under test does not use."""

    def __init__(self, client):
        self.client, self.name = client, f"bucket{next(_numbers)}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def publish(self, folder):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"data/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return f"{self.url}/data"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self):
        listing = self.client.list_objects_v2(Bucket=self.name)
        return sorted(one["Key"] for one in listing.get("Contents", ()))

    def link(self, key, seconds=600):
        where = {"Bucket": self.name, "Key": key}
        return self.client.generate_presigned_url("get_object", where, seconds)


@pytest.fixture(scope="module")
def s3():
    why = "the S3 server needs moto[server], and its client s3fs"
    moto = pytest.importorskip("moto.server", reason=why)
    pytest.importorskip("s3fs", reason=why)
    import boto3
    from botocore.config import Config

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setattr(urls, "_systems", {})
        yield boto3.client("s3", config=Config(signature_version="s3v4"))
    server.stop()


@pytest.fixture
def bucket(s3):
    return Bucket(s3)


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        web = self.server
        web.requests.append((self.command, self.path))
        if status := web.fault(self):
            return self.send_error(status)
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (part and web.has_ranges and os.path.isfile(path := self.translate_path(self.path))):
            return super().send_head()
        data = Path(path).read_bytes()[int(part[1]) : int(part[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {part[1]}-{part[2]}/*")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        return None

    def copyfile(self, source, target):
        data = source.read()
        target.write(data[: len(data) // 2] if self.server.cuts else data)

    def has_password(self):
        login = base64.b64encode(f"me:{SECRET}".encode()).decode()
        return self.headers["Authorization"] == f"Basic {login}"

    def log_message(self, *_):
        pass


class Web(http.server.ThreadingHTTPServer):
    """`fault` gives the status of a request that is to fail. With `cuts`, bodies end halfway."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.fault, self.cuts, self.has_ranges = lambda _: None, False, True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client may hang up once it has the headers."""

    def downloads(self):
        return [path for method, path in self.requests if method == "GET"]

    def go_away(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def web(tmp_path):
    """It serves `tmp_path`."""
    pytest.importorskip("aiohttp", reason="fsspec needs aiohttp for HTTP")
    yield (server := Web(tmp_path))
    server.go_away()


@pytest.fixture(params=["s3", "http"])
def publish(request, tmp_path):
    """A function that gives the URL of what `tmp_path` then holds."""
    if request.param == "s3":
        return partial(request.getfixturevalue("bucket").publish, tmp_path)
    return partial(getattr, request.getfixturevalue("web"), "url")


@pytest.fixture
def told():
    """A function that gives all that an error shows, with those that it hides behind `from`."""

    def told(error):
        if error is None:
            return ""
        own = f"{traceback.format_exception_only(error)} {error!r} {vars(error)}"
        return f"{own} {told(error.__cause__)} {told(error.__context__)}"

    return told
