"""A toy model behind Tollgate. Usage: metered_server.py CONTROL_SOCKET PORT"""
import json
import socket
import sys
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


def send_op(**request: Any) -> Any:
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(sys.argv[1])
        agent.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(agent.makefile(encoding="utf-8").readline())


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        words = self.rfile.read(int(self.headers["Content-Length"])).split()
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        grant = send_op(op="reserve", call=uuid.uuid4().hex, api_key=key, input_tokens=len(words),
                        max_tokens=64)
        if not grant["ok"]:
            status = {"unknown_tenant": 401, "forbidden": 403, "unavailable": 503}
            return self.respond(status.get(grant["error"]["code"], 429), json.dumps(grant["error"]).encode())
        output = words[::-1][: grant["max_tokens"]]  # the "model"; max_tokens may have been lowered
        # Repeating the grant lets the settle succeed even if the agent has restarted since.
        send_op(**grant | {"op": "settle", "input_tokens": len(words), "output_tokens": len(output)})
        self.respond(200, b" ".join(output))

    def respond(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
