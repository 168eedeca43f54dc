import hashlib
import http.server
import re
import threading

import pytest

import calcarine as cal
from calcarine import datasets


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The content by path of a server on loopback, which stands in for the data's origin."""
    content = {"/origin.txt": b"volumes"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in content else 404)
            self.end_headers()
            self.wfile.write(content.get(self.path, b""))

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/origin.txt"
        digest = hashlib.sha256(b"volumes").hexdigest()
        (tmp_path / "registry.txt").write_text(f"haxby2001/runs/a.txt sha256:{digest} {url}\n")
        monkeypatch.setattr(datasets, "REGISTRY", tmp_path / "registry.txt")
        monkeypatch.delenv("CALCARINE_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield content
        server.shutdown()


def test_a_file_is_fetched_once_and_copied_without_overwriting(served, tmp_path, command):
    assert (cal.fetch_dataset("haxby2001") / "runs/a.txt").read_bytes() == b"volumes"
    served.clear()
    assert "CC BY-SA" in command("fetch", "haxby2001", "--out", tmp_path)
    assert (tmp_path / "haxby2001/runs/a.txt").read_bytes() == b"volumes"
    (tmp_path / "haxby2001/runs/a.txt").write_text("mine")
    assert "exists and differs" in command("fetch", "haxby2001", "--out", tmp_path, code=1)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_other_content_or_none_is_refused(served, cache):
    served["/origin.txt"] = b"other"
    with pytest.raises(cal.InputError, match=r"origin.txt could not be fetched: SHA256"):
        cal.fetch_dataset("haxby2001")
    served.clear()
    with pytest.raises(cal.InputError, match="404"):
        cal.fetch_dataset("haxby2001")
    assert not any(path.is_file() for path in cache.rglob("*"))


def test_a_local_folder_is_used_in_place_of_fetching(served, tmp_path, monkeypatch):
    monkeypatch.setenv("CALCARINE_DATA", str(tmp_path))
    with pytest.raises(cal.InputError, match=r"a.txt is missing"):
        cal.fetch_dataset("haxby2001")
    with pytest.raises(cal.InputError, match="choose from haxby2001"):
        cal.fetch_dataset("haxby")


def test_the_registry_pins_the_real_files(data):
    for line in datasets.REGISTRY.read_text().splitlines()[1:]:
        name, digest, url = line.split()
        assert digest == f"sha256:{hashlib.sha256((data / name).read_bytes()).hexdigest()}"
        assert re.match(r"https://raw.githubusercontent.com/[^/]+/[^/]+/[0-9a-f]{40}/", url)
