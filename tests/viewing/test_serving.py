"""Whom the viewers answer and what they tell them, checked without a browser."""

import errno
import http.client
import itertools
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import viser
from nerfstudio.configs.base_config import ViewerConfig
from nerfstudio.utils.eval_utils import eval_setup
from nerfstudio.viewer import viewer as host
from nerfstudio.viewer_legacy.server.viewer_state import ViewerLegacyState
from panel import serving, until
from scenes import speckled
from viser_client import connected
from websockets.exceptions import ConnectionClosed, InvalidStatus

from aa_gaussians import Method
from aa_gaussians.export.source import Source
from aa_gaussians.studio.compat import HostChanged
from aa_gaussians.viewing import origins
from aa_gaussians.viewing.app import FileViewer
from aa_gaussians.viewing.exporting import show_command
from aa_gaussians.viewing.origins import Origins
from aa_gaussians.viewing.server import PrivateServer


@pytest.fixture(scope="module")
def pipeline(facade_run):
    return eval_setup(facade_run / "config.yml", test_mode="test")[1]


@pytest.fixture
def ns_viewer(pipeline, facade_run, monkeypatch):
    """Builds nerfstudio's viewer as ns-viewer does, or with a trainer as ns-train does."""
    monkeypatch.setattr("sys.excepthook", MagicMock())
    monkeypatch.setitem(host.GLOBAL_BUFFER, "max_iter", 300)
    made = []

    def build(port=0, **options):
        made.append(
            host.Viewer(
                ViewerConfig(websocket_host="127.0.0.1", websocket_port=port),
                log_filename=facade_run / "viewer.log",
                datapath=pipeline.datamanager.get_datapath(),
                pipeline=pipeline,
                train_lock=threading.Lock(),
                **options,
            )
        )
        made[-1].init_scene(pipeline.datamanager.train_dataset, "completed")
        return made[-1]

    yield build
    for viewer in made:
        viewer.viser_server.stop()


@contextmanager
def file_viewer(count=300, **fields):
    viewer = FileViewer(Source(replace(speckled()[:count], **fields)), "scene", "127.0.0.1", 0)
    try:
        yield viewer
    finally:
        viewer.stop()


def get(port, path, host=None):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", path, headers={"Host": host} if host else {})
    with connection.getresponse() as response:
        return response.status, response.headers, response.read()


def check_is_private(port, tunnel):
    rebound = f"other-site.example:{port}"
    strangers = [(origin, None) for origin in ("https://other-site.example", "null")]
    strangers += [("http://127.0.0.1:3000", None), (f"http://{rebound}", rebound)]
    for origin, name in strangers:
        with pytest.raises(InvalidStatus, match="403"), connected(port, origin, name):
            pass
    assert get(port, "/", rebound)[0] == 403
    assert get(port, "/../../__init__.py")[0] == 404

    status, headers, body = get(port, "/?any=query")
    assert status == 200 and b"gtag" not in body and not re.search(rb'="(https?:)?//', body)
    assert "default-src 'self';" in headers["Content-Security-Policy"]
    with connected(port, "http://localhost:9000", "localhost:9000") as client:  # an SSH tunnel
        client.send("ShareUrlRequest")
        client.look()
        client.frame()
    assert not tunnel.called


def test_the_file_viewer_is_private(tunnel):
    with file_viewer() as viewer:
        check_is_private(viewer.server.get_port(), tunnel)


def test_nerfstudios_viewer_is_private(ns_viewer, tunnel):
    check_is_private(ns_viewer().viser_server.get_port(), tunnel)


def test_a_tunnel_that_the_command_line_asks_for_opens_and_is_answered(ns_viewer, tunnel):
    viewer = ns_viewer(share=True)
    assert tunnel.call_count == 1 and "https://shared.example" in viewer.viewer_info[0]
    port = viewer.viser_server.get_port()
    with connected(port, "https://shared.example", "shared.example") as client:
        client.look()
        client.frame()
    with pytest.raises(InvalidStatus), connected(port, "https://other.example", "shared.example"):
        pass


@pytest.mark.parametrize(
    ("listening", "name", "origin", "answered"),
    [
        ("127.0.0.1", "[::1]:7007", "http://[::1]:7007", True),
        ("127.0.0.1", "LocalHost:7007", "http://localhost:7007", True),
        ("127.0.0.1", "localhost:7007", "", False),
        ("127.0.0.1", "localhost.other.example", "http://localhost.other.example", False),
        ("127.0.0.1", "gpu1:7007", "http://gpu1:7007", False),
        ("127.0.0.1", "[", None, False),
        ("127.0.0.1", "", None, False),
        ("127.0.0.1", "proxy.example", "https://proxy.example", True),
        ("127.0.0.1", "localhost:7007", "https://proxy.example", True),
        ("0.0.0.0", "192.0.2.7:7007", "http://192.0.2.7:7007", True),
        ("0.0.0.0", "192.0.2.7:7007", "http://192.0.2.8:7007", False),
        ("0.0.0.0", "gpu1:7007", "http://gpu1:7007", True),
        ("0.0.0.0", "gpu1.lab.example:7007", "http://gpu1.lab.example:7007", True),
        ("0.0.0.0", "gpu1.other.example:7007", "http://gpu1.other.example:7007", False),
        ("alias.example", "alias.example:7007", "http://alias.example:7007", True),
    ],
)
def test_which_headers_are_answered(listening, name, origin, answered, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu1")
    monkeypatch.setattr(socket, "getfqdn", lambda: "gpu1.lab.example")
    monkeypatch.setenv(origins.NAMES_VARIABLE, "unused.example, https://Proxy.example")
    refusal = Origins(listening, listening == "127.0.0.1").refusal(name, origin)
    assert (refusal is None) == answered


def test_a_taken_port_is_passed_over_and_ours_is_named(ns_viewer):
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = other.getsockname()[1]
        [line] = ns_viewer(taken).viewer_info
        port = int(line.rpartition(":")[2])
        assert port > taken and b"Viser" in get(port, "/")[2]


def test_an_address_that_cannot_be_listened_on_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="port must be"):
        PrivateServer("127.0.0.1", 70000)
    fails = MagicMock(side_effect=OSError(errno.EADDRNOTAVAIL, "Cannot assign"))
    monkeypatch.setattr(socket, "create_server", fails)
    with pytest.raises(OSError, match="cannot listen on 'elsewhere': Cannot assign"):
        PrivateServer("elsewhere", 7007)


def test_other_methods_get_the_stock_viewer_and_ours_no_legacy_one(pipeline, monkeypatch):
    for kind in (host.Viewer, ViewerLegacyState):
        assert type(kind.__new__(kind, None, None, None, pipeline=MagicMock())) is kind
    with pytest.raises(SystemExit, match="--vis viewer"):
        ViewerLegacyState(None, None, None, pipeline)
    assert host.viser is viser and host.ControlPanel.__module__.startswith("nerfstudio")
    monkeypatch.delattr(host, "populate_export_tab")
    with pytest.raises(HostChanged):
        host.Viewer(None, None, None, pipeline)


def test_an_error_in_one_frame_is_shown_and_the_next_is_drawn(monkeypatch):
    with file_viewer() as viewer, connected(viewer.server.get_port()) as client:
        with monkeypatch.context() as patch:
            patch.setattr(viewer, "paint", MagicMock(side_effect=MemoryError("no {room}")))
            client.look()
            assert "```\nno {room}\n```" in client.text("cannot be drawn")
        client.look()
        assert client.frame()[0].ndim == 3


def test_nothing_hides_the_training_cameras_where_nothing_is_drawn(ns_viewer):
    with connected(ns_viewer().viser_server.get_port()) as client:
        client.look()
        client.frame()
        client.look(position=(0.0, 0.0, 100.0))  # above it all, and looking up
        while (frame := client.frame())[0].any():
            pass
        assert (frame[1][..., :3] == 255).all()


def test_a_viewer_that_closes_with_training_says_so_and_leaves_no_thread(ns_viewer):
    trainer = MagicMock(training_state="training", stop_training=False)
    trainer.loop.fitter.steps_done = 0
    viewer = ns_viewer(trainer=trainer)
    with connected(viewer.viser_server.get_port()) as client:
        client.look()
        client.frame()
        client.set("Pause Training")
        until(lambda: trainer.training_state == "paused")
        trainer.loop.fitter.steps_done = 300
        viewer.update_scene(299)
        client.look()
        viewer.viser_server.stop()
        assert not [each for each in threading.enumerate() if "_serve" in each.name]
        assert client.text("closed").endswith("Training finished, and this viewer has closed")
        with pytest.raises(ConnectionClosed):
            client.hear(lambda message: False)


def test_ns_train_ends_cleanly_while_its_page_is_orbited(facade, tmp_path):
    flags = ["--data", facade, "--max-num-iterations", "10", "--start-paused", "True"]
    flags += ["--viewer.websocket-port", "0"]
    with (
        serving(tmp_path, "ns-train", "aaa-gaussians", *flags, ends_itself=True) as address,
        connected(int(address.rpartition(":")[2])) as client,
    ):
        client.look()
        client.frame()
        client.set("Resume Training")
        with pytest.raises(ConnectionClosed):
            for turn in itertools.count():
                client.look(position=(turn % 7, 3.0, 3.0))
                time.sleep(0.15)  # training waits for a page that never rests
        assert client.text("closed").endswith("Training finished, and this viewer has closed")


def test_a_file_says_that_up_is_a_guess_and_an_empty_one_opens():
    with file_viewer(count=0) as viewer, connected(viewer.server.get_port()) as client:
        assert "does not record which way is up" in viewer.guess
        client.look()
        client.hear(lambda message: message.get("value") == "guessed")
        assert client.frame()[0].max() <= 1  # JPEG's rounding


def test_naming_the_method_of_an_authors_file_sets_its_filter_as_they_do():
    with (
        file_viewer(method=Method("mip"), method_guessed=True) as viewer,
        connected(viewer.server.get_port()) as client,
    ):
        client.look()
        client.frame()
        [page] = viewer.server.get_clients().values()
        for method in (Method("analytic", filter_3d=False), Method("aaa")):
            client.set("Method", method.name)
            until(lambda method=method: viewer.full_order(page).display.look.method == method)


@pytest.mark.parametrize("word", ["my door", "it's $HOME; `x`", "a\n```\n{1}", "![a](b.png)"])
def test_a_command_keeps_any_name_as_text(word):
    client = MagicMock()
    show_command(client, "Title", "Run:", ["printf", "%s", word])
    [markdown] = client.gui.add_markdown.call_args.args
    fence, command = re.fullmatch(r"Run:\n\n(`{3,})\n(.*)\n\1", markdown, re.DOTALL).groups()
    assert fence not in command and "![" not in command
    assert subprocess.check_output(["sh", "-c", command], text=True) == word
