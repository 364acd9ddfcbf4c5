"""A hub that does not answer, or refuses. Both are servers of the test's own."""

import json
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.evaluation.test_extractors import show_transformers
from tests.support.forked import command


def use_hub(port, folder):
    from huggingface_hub import constants

    from unet3d.evaluation.metrics import hub

    show_transformers()
    constants.ENDPOINT, constants.HF_HUB_OFFLINE = f"http://127.0.0.1:{port}", False
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = str(folder), True
    hub.SECONDS_FOR["config.json"] = 1


@pytest.mark.slow
def test_a_silent_hub_is_given_up_before_sampling_and_the_rest_is_reported(smoke_run, tmp_path):
    words = "evaluate", smoke_run, "--count=8", "--steps=1", "--out", tmp_path
    with socket.create_server(("127.0.0.1", 0)) as silent:
        setup = partial(use_hub, silent.getsockname()[1], tmp_path / "hub")
        said = command(*words, setup=setup, env={"no_proxy": "127.0.0.1"}).require(0).output
        silent.settimeout(0)
        silent.accept()[0].close()  # It was asked.
    assert said.index("did not send config.json within 1 s") < said.index("Sampling")
    standard = json.loads((tmp_path / "evaluation.json").read_text())["standard"]
    assert "could not be loaded" in standard["missing"]
    assert list(standard["figures"]) == ["ms_ssim"]


class Refusing(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(403)


def test_a_named_extractor_that_the_hub_refuses_stops_the_command(smoke_run, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        setup = partial(use_hub, server.server_port, tmp_path / "hub")
        words = "evaluate", smoke_run, "--extractor=lab/model", "--out", tmp_path
        result = command(*words, setup=setup, env={"no_proxy": "127.0.0.1"})
        server.shutdown()
    assert "Sampling" not in result.require(2, "cannot use lab/model").output
