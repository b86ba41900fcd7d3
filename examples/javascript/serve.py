"""Serves the page on localhost, with the digits demo's folder as data/. Usage: serve.py [FOLDER [PORT]]"""

import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def server(data, port, site=Path(__file__).parent):
    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".mjs": "text/javascript", ".wasm": "application/wasm"}

        def translate_path(self, path):
            self.directory = str(data if path.startswith("/data/") else site)
            return super().translate_path(path.removeprefix("/data"))

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    with server(sys.argv[1] if sys.argv[1:] else "out/digits", int(sys.argv[2]) if sys.argv[2:] else 8000) as running:
        print(f"Open http://127.0.0.1:{running.server_port}/")
        running.serve_forever()
