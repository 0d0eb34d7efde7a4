"""viser's web page as our viewers serve it: mended, and unable to reach anything else."""

from __future__ import annotations

import gzip
import mimetypes
import re
from functools import cache
from http import HTTPStatus
from pathlib import Path

import viser

Reply = tuple[HTTPStatus, dict[str, str], bytes]

# viser runs whatever markdown a server sends, and a link can name another server (?websocket=...).
# That server's code would have our origin, so the page may connect to us alone.
_POLICY = (
    "default-src 'self'; script-src 'self' 'unsafe-eval' blob:; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; font-src 'self' data:; form-action 'none'; frame-ancestors 'self'"
)
_STYLE = b"""<style>
  /* viser 0.2.7's own switch for the Share button blanks the page on a phone. */
  button:has(.tabler-icon-share) { display: none }
  pre { white-space: pre-wrap !important; overflow-wrap: anywhere }
  /* On a phone, the panel goes under the scene, which it would otherwise cover. */
  div:has(> [style*="max-height: 60%"]) { flex-direction: column !important }
  div:has(> [style*="max-height: 60%"]) > :first-child { height: 0 !important }
  [style*="max-height: 60%"] {
    position: static !important; max-height: 45% !important; width: 100% !important; overflow: auto
  }
  [style*="max-height: 60%"] [style*="width: 20em"] { width: auto !important }
</style>"""
_ANALYTICS = re.compile(rb"<!-- Google tag.*?</script>.*?</script>", re.DOTALL)
_SCRIPT_MENDS = {
    # viser 0.2.7 parses a colour at each key, and sends NaN for one that is half typed. On a slow
    # machine, leaving the field would also put back an earlier text.
    b"value:rgbToHex(it),onChange:": b"fixOnBlur:!1,defaultValue:rgbToHex(it),onChangeEnd:",
    # It reads a node's children after a delay, by which time the node may be gone.
    b".nodeFromName[nt.name].children;": b".nodeFromName[nt.name]?.children??[];",
    # 0.2.7 and 1.0 empty the panel when the server goes, and with it the word that training ended.
    b'.type==="closed"?(it(),': b'.type==="closed"?(',
    b'.type==="closed"?(me(),': b'.type==="closed"?(',
}


def reply(target: str, accepts_gzip: bool) -> Reply:
    """The answer to a GET. viser's own would follow `..` out of its folder."""
    name = target.partition("?")[0].removeprefix("/") or "index.html"
    if name not in _files():
        return plain_reply(HTTPStatus.NOT_FOUND, "Not found")
    # Windows may have registered another type for .js, and browsers insist on this one.
    kind = "text/javascript" if name.endswith(".js") else mimetypes.guess_type(name)[0]
    body = _content(name, accepts_gzip)
    encoding = {"Content-Encoding": "gzip"} if accepts_gzip else {}
    return HTTPStatus.OK, _headers(kind or "application/octet-stream", body) | encoding, body


def plain_reply(status: HTTPStatus, text: str) -> Reply:
    body = text.encode(errors="replace")
    return status, _headers("text/plain; charset=utf-8", body), body


def verbatim(text: str) -> str:
    """Markdown that shows any text as it is. Outside a code block, viser would run its braces."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    text = text.replace("![", "!\N{ZERO WIDTH SPACE}[")  # viser looks for images even in code
    return f"{fence}\n{text}\n{fence}"


def _headers(kind: str, body: bytes) -> dict[str, str]:
    return {
        "Content-Type": kind,
        "Content-Length": str(len(body)),
        "Content-Security-Policy": _POLICY,
        "X-Content-Type-Options": "nosniff",
        "Connection": "close",
    }


@cache
def _files() -> dict[str, Path]:
    root = Path(viser.__file__).parent / "client" / "build"
    return {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}


@cache
def _content(name: str, compressed: bool) -> bytes:
    content = _files()[name].read_bytes()
    if name == "index.html":
        content = _ANALYTICS.sub(b"", content).replace(b"</head>", _STYLE + b"</head>")
    elif name.endswith(".js"):
        for fault, mended in _SCRIPT_MENDS.items():
            content = content.replace(fault, mended)
    return gzip.compress(content, compresslevel=1) if compressed else content
