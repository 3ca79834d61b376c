"""Control protocol clients for the BATS files. Usage: agent_clients.py SCENARIO CONTROL_SOCKET [ARG]..."""
import csv
import json
import os
import random
import resource
import select
import socket
import sqlite3
import subprocess
import sys
import time


class Client:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.socket.settimeout(60)
        self.lines = self.socket.makefile("rb")

    def send(self, *requests):
        self.socket.sendall(b"".join(json.dumps(request).encode() + b"\n" for request in requests))

    def receive(self):
        return json.loads(self.lines.readline())

    def request(self, **request):
        self.send(request)
        return self.receive()

    def close(self):
        self.lines.close()
        self.socket.close()


def disconnect_while_queued(path):
    """The model `m` has one slot. A hold outlives its connection, and a queue position does not."""
    call = {"op": "reserve", "tenant": "a", "model": "m", "max_tokens": 1}
    holder, closer, waiter = Client(path), Client(path), Client(path)
    assert holder.request(call="held", **call)["ok"]
    holder.close()
    for client, name in (closer, "left"), (waiter, "waits"):
        client.send({"call": name, **call})
        assert client.request(op="ping")["op"] == "ping"
    closer.close()
    while waiter.request(call="left2", **call | {"model": "probe"})["ok"] is False:
        time.sleep(0.01)
    waiter.send({"op": "settle", "tenant": "a", "call": "held"})
    replies = {(reply["op"], reply["call"], reply["ok"]) for reply in (waiter.receive(), waiter.receive())}
    assert replies == {("settle", "held", True), ("reserve", "waits", True)}, replies


def get_peak_rss_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


def misbehave(path, pid):
    """Clients that never read, never end a line or send huge ones, beside one that must be served."""
    good, non_reader, bad = Client(path), Client(path), []
    non_reader.socket.settimeout(1)
    try:
        for _ in range(1000):
            non_reader.socket.sendall(b'{"op":"nonsense"}\n' * 10000)
        raise AssertionError("the agent kept reading from a client that reads no replies")
    except TimeoutError:
        pass
    for _ in range(60):
        bad.append(Client(path))
        try:
            bad[-1].socket.sendall(b"x" * (4 << 20))
        except OSError:
            pass
        assert good.request(op="ping")["ok"]
    for line in b"x" * (20 << 20), b'{"a":[' + b"{}," * 1000000, b'{"a":' * 100000:
        good.socket.sendall(line + b"\n")
        assert good.receive()["error"]["dimension"] == "line"
    assert good.request(op="settle", tenant="a", call="c", input_tokens=5)["charged"] == 5
    assert get_peak_rss_mb(pid) < 128, get_peak_rss_mb(pid)


def exhaust_descriptors(path, count):
    """More clients than the agent has descriptors for."""
    clients = [Client(path) for _ in range(int(count))]
    assert clients[0].request(op="ping")["ok"]
    for client in clients[:-1]:
        client.close()
    assert clients[-1].request(op="ping")["ok"]


def hog_connections(path):
    """Fill the socket with connections that have requests pending, while another process settles."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
    clients = []
    for _ in range(4096):
        clients.append(socket.socket(socket.AF_UNIX))
        clients[-1].connect(path)
    assert Client(path).receive()["error"]["dimension"] == "connections"
    for client in clients:
        client.sendall(b'{"op":"ping"}\n' * 1000)
    if os.fork() == 0:
        reply = Client(path).request(op="settle", tenant="a", call="c", input_tokens=5)
        os._exit(reply.get("charged") != 5)
    assert os.wait()[1] == 0
    replies = clients[-1].recv(1 << 20).count(b"\n")
    assert replies < 1000, "the other process was served only after the whole backlog"


def disconnect_owner(path):
    """The model `m` has two slots, which the owner `w` holds."""
    call = {"op": "reserve", "tenant": "a", "model": "m", "input_tokens": 10, "max_tokens": 100}
    first, second, other = Client(path), Client(path), Client(path)
    assert first.request(op="ping", owner="w")["ok"]
    assert first.request(call="c1", **call)["ok"] and first.request(call="c2", **call)["ok"]
    assert first.request(op="progress", tenant="a", call="c1", output_tokens=7)["ok"]
    other.send({"call": "c3", **call})
    first.close()
    assert second.request(op="ping", owner="w")["ok"]
    assert not select.select([other.socket], [], [], 1.3)[0], "the holds did not survive a reconnect"
    second.close()
    closed_at = time.monotonic()
    assert other.receive()["ok"]
    assert time.monotonic() - closed_at < 2


def replay(path, trace):
    """Meter each row of a CSV of ContextTokens and GeneratedTokens. Tenants and max_tokens are synthetic."""
    client = Client(path)
    with open(trace, newline="") as file:
        rows = [(int(row["ContextTokens"]), int(row["GeneratedTokens"])) for row in csv.DictReader(file)]
    for first in range(0, len(rows), 100):
        batch = list(enumerate(rows[first:first + 100], first))
        for op in "reserve", "settle", "settle":
            client.send(*({"op": op, "call": f"r{i}", "tenant": f"t{i % 3}", "model": "m", "max_tokens": 2000,
                           "input_tokens": row[0], "output_tokens": row[1]} for i, row in batch))
            assert all(client.receive()["ok"] for _ in batch)


def send_until_killed(client, agent, rng, unsettled, acknowledged):
    """Repeat what was never acknowledged, add new calls, and kill the agent with some of them in flight."""
    client.send(*unsettled.values())
    for _ in range(rng.randrange(1, 6)):
        for _ in range(rng.randrange(1, 60)):
            name = f"c{len(unsettled) + len(acknowledged)}"
            call = {"call": name, "tenant": "a", "input_tokens": rng.randrange(1, 1000)}
            unsettled[name] = {"op": "settle", **call}
            client.send({"op": "reserve", **call}, unsettled[name])
        time.sleep(rng.random() / 1000)
    agent.kill()
    agent.wait()
    try:
        for line in client.lines:
            reply = json.loads(line) if line.endswith(b"\n") else {"op": None}
            if reply["op"] == "settle":
                acknowledged[reply["call"]] = unsettled.pop(reply["call"])["input_tokens"]
                assert reply["charged"] == acknowledged[reply["call"]], reply
    except ConnectionResetError:
        pass


def kills(path, count, state_dir, *command):
    """Prints the calls that were settled, their total, and how many settles had no reply at a kill."""
    rng, unsettled, acknowledged, interrupted = random.Random(1), {}, {}, 0
    for kill in range(20 * int(count)):
        # How much an agent gets done before its kill depends on the machine.
        if kill >= int(count) and len(acknowledged) > 1000 and interrupted > 200:
            break
        agent = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            while not os.path.exists(path):
                assert agent.poll() is None
                time.sleep(0.001)
            send_until_killed(Client(path), agent, rng, unsettled, acknowledged)
        finally:
            agent.kill()
        os.unlink(path)
        interrupted += len(unsettled)
    ledger = sqlite3.connect(f"{state_dir}/ledger.db")
    rows = ledger.execute("SELECT call, charged FROM entries").fetchall()
    stored = dict(rows)
    assert len(stored) == len(rows), "a call was charged twice"
    assert acknowledged.items() <= stored.items(), "an acknowledged settle was lost"
    assert stored.keys() <= acknowledged.keys() | unsettled.keys()
    print(len(stored), sum(stored.values()), interrupted)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
