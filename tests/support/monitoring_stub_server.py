"""A stub metrics endpoint and OTLP collector that injects faults.

Usage: monitoring_stub_server.py ADDRESS PORT DIR [PEM_FILE]

GET /NAME sends the file DIR/NAME, with `$n` replaced by a counter. POST /NAME/... appends its body as a
line to DIR/NAME.posts. A file that holds only `hang`, `drip`, `huge`, `headers`, `redirect`, `junk` or an
HTTP status selects that fault. Basic credentials are appended to DIR/credentials. With PEM_FILE (key and
certificate) it serves HTTPS.
"""
import base64
import http.server
import itertools
import pathlib
import ssl
import sys
import time

DIRECTORY = pathlib.Path(sys.argv[3])
COUNTER = itertools.count()


class Handler(http.server.BaseHTTPRequestHandler):
    def respond(self, body):
        file = DIRECTORY / self.path.split("/")[1]
        text = file.read_text().strip() if file.exists() else ""
        if "Authorization" in self.headers:
            with (DIRECTORY / "credentials").open("ab") as credentials:
                credentials.write(base64.b64decode(self.headers["Authorization"].split()[1]) + b"\n")
        if text == "hang":
            time.sleep(60)
        if text == "junk":
            self.wfile.write(b"SSH-2.0\r\n\r\n")
            return
        if body and not text:
            with file.with_suffix(".posts").open("ab") as posts:
                posts.write(body + b"\n")
        self.send_response(302 if text == "redirect" else int(text) if text.isdigit() else 200)
        self.send_header("Location", "/ready")
        for _ in range(9 << 10 if text == "headers" else 0):
            self.send_header("Padding", "#" * 1024)
        self.end_headers()
        for _ in range({"drip": 120, "huge": 9}.get(text, 0)):
            self.wfile.write(b"#" * (1 if text == "drip" else 1 << 20))
            time.sleep(0.5 if text == "drip" else 0)
        self.wfile.write(text.replace("$n", str(next(COUNTER))).encode())

    def do_GET(self):
        self.respond(None)

    def do_POST(self):
        self.respond(self.rfile.read(int(self.headers["Content-Length"])))

    def log_message(self, *_):
        pass


class TlsHandler(Handler):
    def finish(self):
        """Send close_notify, without which a body that ends with the connection looks truncated."""
        super().finish()
        self.connection.unwrap()


handler = TlsHandler if sys.argv[4:] else Handler
server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), handler)
if sys.argv[4:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[4])
    server.socket = context.wrap_socket(server.socket, server_side=True)
server.handle_error = lambda *_: None
server.serve_forever()
