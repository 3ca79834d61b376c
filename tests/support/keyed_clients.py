"""HTTP clients with an API key. Usage: keyed_clients.py SCENARIO SOURCE_ADDRESS SERVER KEY [ARG]..."""
import json
import socket
import struct
import sys
import time
from collections import Counter
from http.client import HTTPConnection


def open_connection(source, server, source_port=0, timeout=10.0):
    host, port = server.rsplit(":", 1)
    connection = HTTPConnection(host.strip("[]"), int(port), timeout, (source, source_port))
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return connection


def send_call(connection, key, headers=()):
    """Returns "ok", or the status and the limit of a refusal, and whether the server then closes."""
    connection.request("POST", "/v1/chat/completions", '{"model":"m","max_tokens":1,"messages":[]}',
                       {"x-api-key": key, **dict(header.split(": ") for header in headers)})
    response = connection.getresponse()
    body = json.load(response)
    if response.status == 200:
        return "ok"
    return f"{response.status} {body['error'].get('dimension')}" + (" close" if response.will_close else "")


def hold(source, server, key, count, *headers):
    """Send two calls on each of `count` concurrent connections, and print the counts of results."""
    connections, results = [], Counter()
    for _ in range(int(count)):
        connections.append(open_connection(source, server))
        result = send_call(connections[-1], key, headers)
        results[send_call(connections[-1], key, headers) if result == "ok" else result] += 1
    print(json.dumps(results))


def reuse_port(source, server, key, count):
    """Reset each connection after one call, and reconnect at once from the same port."""
    results = Counter()
    for _ in range(int(count)):
        connection = open_connection(source, server, 20000)
        results[send_call(connection, key)] += 1
        connection.close()
    print(json.dumps(results))


def storm(source, server, key, neighbour_key):
    """Reconnect until a SYN is dropped; then another tenant calls from the same address."""
    deadline, dropped = time.monotonic() + 30, False
    while not dropped and time.monotonic() < deadline:
        try:
            connection = open_connection(source, server, timeout=0.5)
        except TimeoutError:
            dropped = True
            continue
        connection.sock.settimeout(10)
        send_call(connection, key)
        connection.close()
    neighbour = send_call(open_connection(source, server), neighbour_key)
    print(json.dumps({"dropped": dropped, "neighbour": neighbour}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
