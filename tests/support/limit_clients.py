"""The protocol's limits, at and just above each maximum. Usage: limit_clients.py SCENARIO CONTROL_SOCKET"""
import json
import resource
import sys
import threading

from agent_clients import Client

MIB = 1 << 20
TABLE_CAPACITY = 131072


def get_error_code(reply):
    return None if reply["ok"] else reply["error"]["code"]


def check_fields(path):
    client = Client(path)
    texts = {name: 128 for name in ("call", "model", "type", "session", "task", "parent", "trace")}
    boundaries = {name: ("x" * size, "x" * (size + 1)) for name, size in (texts | {"digest": 512}).items()}
    maximums = {"input_tokens": 2**32 - 1, "max_tokens": 2**32 - 1, "n": 2048, "ttl_ms": 86400000}
    boundaries |= {name: (maximum, maximum + 1) for name, maximum in maximums.items()}
    for name, (maximum, too_large) in boundaries.items():
        call = {"op": "reserve", "tenant": "a", "call": name}
        reply = client.request(**call | {name: too_large})
        assert get_error_code(reply) == "invalid_request" and name in reply["error"]["message"], (name, reply)
        assert client.request(**call | {name: maximum})["ok"], name


def check_lines(path):
    client = Client(path)

    def send_ping(padding):
        client.socket.sendall(b'{"op":"ping","x":' + padding + b"}\n")
        return get_error_code(client.receive())

    padding_max = 4 * MIB - len('{"op":"ping","x":""}')
    for padding, expected in (
        (b'"' + b"x" * padding_max + b'"', None),
        (b'"' + b"x" * (padding_max + 1) + b'"', "invalid_request"),
        (b'"' + b"x" * 40 * MIB + b'"', "invalid_request"),
        (b"[" + b"{}," * (padding_max // 3 - 1) + b"{}]", None),
        (b"[" * 127 + b"]" * 127, None),
        (b"[" * 128 + b"]" * 128, "invalid_request"),
        (b"[" * padding_max, "invalid_request"),
        (b"0", None),
    ):
        assert send_ping(padding) == expected, (padding[:20], len(padding))


def send_pipelined(client, requests):
    """Return the error code, or None, of each request."""
    text = "".join(json.dumps(request) + "\n" for request in requests).encode()
    threading.Thread(target=client.socket.sendall, args=(text,), daemon=True).start()
    return [get_error_code(client.receive()) for _ in range(text.count(b"\n"))]


def check_tables(path):
    """Open calls, sessions, tasks and idempotency keys all fill at once, with the longest ids."""
    client = Client(path)

    def make_reserve(number):
        ids = {name: f"{number:0128}" for name in ("call", "session", "task", "trace", "idempotency_key")}
        return {"op": "reserve", "tenant": "a", "input_tokens": 1, "max_tokens": 1, "ttl_ms": 600000, **ids}

    codes = send_pipelined(client, map(make_reserve, range(TABLE_CAPACITY + 1)))
    assert codes == [None] * TABLE_CAPACITY + ["unavailable"]
    assert client.request(**make_reserve(0) | {"tenant": "b"})["ok"], "another tenant uses the overflow"
    assert client.request(op="cancel", tenant="b", call=make_reserve(0)["call"])["ok"]
    assert client.request(op="settle", tenant="a", call=make_reserve(0)["call"])["ok"]
    assert client.request(**make_reserve(TABLE_CAPACITY))["ok"]


def check_connections(path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
    clients = []
    for _ in range(4096):
        clients.append(Client(path))
        assert clients[-1].request(op="ping")["ok"]
    assert get_error_code(Client(path).receive()) == "unavailable"
    assert clients[0].request(op="ping")["ok"]


globals()[f"check_{sys.argv[1]}"](sys.argv[2])
