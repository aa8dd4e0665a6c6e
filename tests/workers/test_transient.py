"""Which errors of network libraries may pass, and so are tried again and blame no sample."""

import asyncio
import contextlib
import errno
import importlib.util
import shutil
import socket
import struct
import tarfile
import threading
import urllib.request

import pytest

from examples import Made, warnings_of
from safeloader import exclude, scan


def answer(status):
    return f"HTTP/1.1 {status} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()


ANSWERS = {
    "closed": b"",
    "reset": None,
    "cut short": b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nabc",
    "429": answer(429),
    "503": answer(503),
    "403": answer(403),
    "404": answer(404),
}


@contextlib.contextmanager
def serving(reply):
    is_over = threading.Event()

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as client:
                    client.recv(4096)
                    if is_over.is_set():
                        return
                    if reply is None:
                        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    else:
                        client.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}/"
        is_over.set()
        socket.create_connection(server.getsockname()).close()  # It ends the wait in `accept` on every system.
        thread.join()


def with_httpx(url):
    httpx = pytest.importorskip("httpx2" if importlib.util.find_spec("httpx2") else "httpx")
    with httpx.Client(trust_env=False, verify=False) as client:
        client.get(url).raise_for_status()


def with_requests(url):
    with pytest.importorskip("requests").Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


def with_aiohttp(url):
    aiohttp = pytest.importorskip("aiohttp")

    async def get():
        async with aiohttp.ClientSession(raise_for_status=True) as session, session.get(url) as response:
            await response.read()

    asyncio.run(get())


def with_urllib(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        response.read()


def may_pass(fail):
    (finding,) = warnings_of(Made(8, lambda i: fail() if i == 5 else i), on_error="drop")
    assert (finding.check, finding.index) == ("load", 5)
    return finding.blame == "nothing"


@pytest.mark.parametrize("get", [with_httpx, with_requests, with_aiohttp, with_urllib])
@pytest.mark.parametrize("name", ANSWERS)
def test_what_a_server_does(get, name):
    with serving(ANSWERS[name]) as url:
        assert may_pass(lambda: get(url)) == (name not in ("403", "404"))


def like(module, name, **attributes):
    """An exception with the class name and attributes of one in a library that may not be installed."""
    return type(name, (Exception,), {"__module__": module, **attributes})()


def of_botocore(code, status):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return like("botocore.exceptions", "ClientError", response=response)


def wrapped(outer, cause):
    outer.__cause__ = cause
    return outer


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (of_botocore("SlowDown", 503), True),
        (of_botocore("ThrottlingException", 400), True),
        (of_botocore("InternalError", 500), True),
        (of_botocore("NoSuchKey", 404), False),
        (of_botocore("AccessDenied", 403), False),
        (wrapped(OSError(errno.EIO, "as s3fs gives it"), of_botocore("Unknown", 403)), False),
        (like("botocore.exceptions", "HTTPClientError"), True),
        (like("httpcore", "RemoteProtocolError"), True),
        (like("urllib3.exceptions", "MaxRetryError", reason=like("urllib3.exceptions", "ProtocolError")), True),
        (like("google.api_core.outside_causes", "ServiceUnavailable", code=503), True),
        (like("google.api_core.outside_causes", "NotFound", code=404), False),
        (like("azure.core.exceptions", "HttpResponseError", status_code=500), True),
        (like("azure.core.exceptions", "ServiceResponseError"), True),
        (tarfile.ReadError("not a gzip file"), False),
        (shutil.ReadError("not an archive"), False),
        (like("my_decoder", "ProtocolError", response=property(lambda self: 1 / 0)), False),
    ],
)
def test_the_errors_of_other_libraries(error, expected):
    def fail():
        raise error

    assert may_pass(fail) == expected


def test_a_sample_that_a_server_lacks_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "log"))
    with serving(ANSWERS["404"]) as url:
        dataset = Made(8, lambda i: with_urllib(url) if i == 5 else i)
        warnings_of(dataset, on_error="drop")
        for report in (tmp_path / "log", scan(dataset, progress=False)):
            assert exclude(dataset, report).indices == [0, 1, 2, 3, 4, 6, 7]
