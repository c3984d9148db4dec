import http.server
import os
import subprocess
import sys
import threading

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from fsjax.errors import InputError
from fsjax.networks import weights
from fsjax.networks.backbones.vgg import VGG3


def test_without_network_or_cache_it_says_what_to_download(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "FSJAX_CACHE": str(tmp_path)}
    program = "from fsjax.networks import weights; weights.load('vgg3', 'pretrained')"
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | offline, capture_output=True, text=True
    )
    assert "InputError" in done.stderr
    assert f"timm/vgg16.tv_in1k/resolve/{VGG3.REVISION}/model.safetensors" in done.stderr


def test_local_weights(tmp_path):
    path = tmp_path / "vgg3.safetensors"
    path.write_bytes(weights._get_cached_path("vgg3").read_bytes())
    assert weights.load("vgg3", str(tmp_path)).keys() == weights.load("vgg3", "pretrained").keys()
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="cannot be read"):
        weights.load("vgg3", str(path))
    safetensors.numpy.save_file({"other": np.zeros(1)}, path)
    with pytest.raises(InputError, match="is not vgg3"):
        weights.load("vgg3", str(path))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves VGG-3 on this machine to those with the token, after being unavailable once."""

    class Hub(http.server.BaseHTTPRequestHandler):
        content, paths = weights._get_cached_path("vgg3").read_bytes(), []

        def do_GET(self):
            self.paths.append(self.path)
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            allowed = self.headers["Authorization"] == "Bearer made-up"
            self.send_response(503 if len(self.paths) == 3 else 206 if allowed else 401)
            self.end_headers()
            self.wfile.write(self.content[first : last + 1])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("FSJAX_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_TOKEN", "made-up")
        yield Hub
        server.shutdown()


def test_a_download_is_pinned_sends_the_token_and_outlasts_a_503(hub, tmp_path):
    assert len(weights.load("vgg3", "pretrained")) == 14
    assert set(hub.paths) == {f"/{VGG3.REPOSITORY}/{VGG3.REVISION}/model.safetensors"}
    cached = tmp_path / "weights" / "vgg3.safetensors"
    cached.write_bytes(cached.read_bytes()[:-1] + b"?")
    with pytest.raises(InputError, match="is damaged"):
        weights.load("vgg3", "pretrained")


def test_other_tensors_than_the_recorded_ones_are_not_kept(hub, tmp_path):
    hub.content = hub.content[:-1] + b"?"
    with pytest.raises(InputError, match="recorded checksum"):
        weights.load("vgg3", "pretrained")
    assert not list(tmp_path.glob("weights/*"))
