"""What a viser page says and hears, without a browser. It speaks viser 0.2.7 and 1.0."""

import io
import socket
import time
from contextlib import contextmanager

import msgspec
import numpy as np
import viser
from PIL import Image
from websockets.sync.client import connect

PATIENCE = 180
VERSION = getattr(viser, "__version__", None)  # which 0.2.7 has not
ID = "uuid" if VERSION else "id"


@contextmanager
def connected(port, origin=None, host=None):
    """Always to this machine's loopback, whatever `host` the request names."""
    with (
        socket.create_connection(("127.0.0.1", port)) as plain,
        connect(
            f"ws://{host or f'127.0.0.1:{port}'}",
            sock=plain,
            origin=origin,
            subprotocols=[f"viser-v{VERSION}"],
            max_size=None,
            max_queue=None,
            open_timeout=PATIENCE,
        ) as websocket,
    ):
        yield Client(websocket)


class Client:
    def __init__(self, websocket):
        self._websocket, self.heard = websocket, []

    def send(self, kind, **fields):
        self._websocket.send(msgspec.msgpack.encode({"type": kind, **fields}))

    def look(self, position=(3.0, 3.0, 3.0), wxyz=(1.0, 0.0, 0.0, 0.0)):
        shape = {"near": 0.01, "far": 1e3, "image_width": 300, "image_height": 200}
        self.send(
            "ViewerCameraMessage",
            wxyz=wxyz,
            position=position,
            fov=1.0,
            look_at=(0.0, 0.0, 0.0),
            up_direction=(0.0, 0.0, 1.0),
            **(shape if VERSION else {"aspect": 1.5}),
        )

    def hear(self, wanted, since=0):
        """The first message from number `since` on that `wanted` accepts."""
        deadline = time.monotonic() + PATIENCE
        while True:
            for message in self.heard[since:]:
                if wanted(message):
                    return message
            since = max(since, len(self.heard))
            batch = msgspec.msgpack.decode(self._websocket.recv(deadline - time.monotonic()))
            messages = batch["messages"] if VERSION else batch
            self.heard += [
                each | each.get("props", {}) | each.get("updates", {}) for each in messages
            ]

    def text(self, part):
        """The markdown that has this in it."""
        message = self.hear(lambda message: part in _markdown(message))
        return _markdown(message)

    def set(self, label, value=True):
        """Change an input, or click a button."""
        target = self.hear(lambda message: message.get("label") == label and ID in message)
        self.send("GuiUpdateMessage", updates={"value": value}, **{ID: target[ID]})

    def frame(self):
        """The next one, and its depth as sent."""
        message = self.hear(lambda each: _background(each, "rgb"), len(self.heard))
        colour, depth = (_background(message, name) for name in ("rgb", "depth"))
        return tuple(it and np.asarray(Image.open(io.BytesIO(it))) for it in (colour, depth))


def _background(message, part):
    if message["type"] == "BackgroundImageMessage":
        return message.get(f"{part}_bytes", message.get(f"{part}_data"))
    return None


def _markdown(message):
    return message.get("markdown") or message.get("_markdown") or ""
