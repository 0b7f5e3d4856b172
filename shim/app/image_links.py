"""The URLs of generated images, which DashScope consumers fetch, and the loopback server that serves them."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from shim.model.objects import File
from shim.runtime.process import cache_per_process
from shim.store import files
from shim.store.database import Database


def build_local_image_url(database: Database, file: File) -> str:
    """Returns the URL of `file` on this process's loopback image server, which starts on first use."""
    return build_image_url(f"http://127.0.0.1:{_get_image_server_port(database)}", file)


def build_image_url(origin: str, file: File) -> str:
    return f"{origin}/images/{file.id}.png"


def find_linked_file(database: Database, path: str) -> File | None:
    """Returns the file that the image URL's `path` identifies, or None."""
    match = re.fullmatch(r"/images/([\w-]+)\.png", path, re.ASCII)
    return files.find_linked_file(database, match[1]) if match else None


@cache_per_process
def _get_image_server_port(database: Database) -> int:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            file = find_linked_file(database, self.path)
            if file is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("content-type", "image/png")
            self.send_header("content-length", str(file.size))
            self.end_headers()
            self.wfile.writelines(files.read_chunks(database, file))

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, name="shim-images", daemon=True).start()
    return server.server_port
