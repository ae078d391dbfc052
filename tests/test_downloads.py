"""Downloads, against a local server that drops its first connection."""

import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from leafnet import LeafnetError
from leafnet.data.downloads import Download, fetch

CONTENTS = random.Random(0).randbytes(400_000)
MD5 = hashlib.md5(CONTENTS).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if self.server.has_ranges else 0
        self.server.starts.append(start)
        self.send_response(416 if start >= len(CONTENTS) else 206 if self.server.has_ranges else 200)
        self.send_header("Content-Length", str(len(CONTENTS) - start))
        self.end_headers()
        self.wfile.write(CONTENTS[start : 200_000 if len(self.server.starts) == 1 else None])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.has_ranges, server.starts = True, []
        server.download = Download(f"http://127.0.0.1:{server.server_port}/set.bin", "set.bin", md5=MD5)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(server, has_ranges):
    server.has_ranges = has_ranges
    with pytest.raises(LeafnetError, match="go on where it stopped"):
        fetch(server.download, Path())
    arrived = Path("set.bin.part").stat().st_size
    assert arrived > 100_000 and not Path("set.bin").exists()
    fetch(server.download, Path())
    assert Path("set.bin").read_bytes() == CONTENTS and server.starts == [0, arrived if has_ranges else 0]


def test_a_part_that_is_whole_is_kept(server):
    Path("set.bin.part").write_bytes(CONTENTS)
    fetch(server.download, Path())
    assert Path("set.bin").read_bytes() == CONTENTS


def test_a_wrong_checksum_is_refused_every_time(server):
    Path("set.bin.part").write_bytes(bytes(300_000))
    server.starts.append(0)
    for _ in range(2):
        with pytest.raises(LeafnetError, match=f"damaged.*{MD5}.*Delete it"):
            fetch(server.download, Path())
