"""Clients of several hosts. Usage: fleet_clients.py SCENARIO DIRECTORY HOST,HOST... [ARG]..."""
import itertools
import json
import os
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from agent_clients import Client


class Caller:
    """Resends a request until the agent replies, as a gateway does across a restart."""

    def __init__(self, path):
        self.path, self.client = path, None

    def send_request(self, **request):
        deadline = time.monotonic() + 60
        while True:
            try:
                self.client = self.client or Client(self.path)
                return self.client.request(tenant="t", **request)
            except (OSError, ValueError):
                assert time.monotonic() < deadline, f"{self.path} does not reply"
                self.client = None
                time.sleep(0.02)


def run_in_parallel(function, argument_lists):
    with ThreadPoolExecutor(len(argument_lists)) as threads:
        for outcome in [threads.submit(function, *arguments) for arguments in argument_lists]:
            outcome.result()


def spend_on(path, name, stop_file, totals):
    caller, rng, deadline = Caller(path), random.Random(name), time.monotonic() + 90
    for number in itertools.count():
        if os.path.exists(stop_file) or time.monotonic() > deadline:
            return
        call = {"call": f"{name}-{number}", "input_tokens": rng.randint(1, 100)}
        grant = caller.send_request(op="reserve", max_tokens=rng.randint(1, 200), **call)
        if not grant["ok"]:
            code = grant["error"]["code"]
            totals["refusals"].add(code)
            if code == "quota_exceeded" and not stop_file:
                return
            time.sleep(0.02)
            continue
        time.sleep(rng.random() * 0.004)
        call |= {"output_tokens": rng.randint(grant["max_tokens"] // 2, grant["max_tokens"]),
                 "admitted_at": grant["admitted_at"]}
        while not (charge := caller.send_request(op="settle", **call))["ok"]:
            assert charge["error"]["code"] == "unavailable", charge
        totals["charges"].append(charge["charged"])


def spend(sockets, stop_file=""):
    """Four callers on each host, until the quota is spent or the file exists."""
    totals = {"charges": [], "refusals": set()}
    run_in_parallel(spend_on, [(path, f"{os.getpid()}-{host}-{number}", stop_file, totals)
                               for host, path in enumerate(sockets) for number in range(4)])
    print(json.dumps({"calls": len(totals["charges"]), "charged": sum(totals["charges"]),
                      "refusals": sorted(totals["refusals"])}))


def round_robin(sockets, count, tokens, settle=""):
    """One call after another, each on the next host. Prints the count of each outcome."""
    callers, counts = itertools.cycle([Caller(path) for path in sockets]), {}
    for number in range(int(count)):
        caller, call = next(callers), {"call": f"{os.getpid()}-{number}", "input_tokens": int(tokens) - 1}
        reply = caller.send_request(op="reserve", max_tokens=1, **call)
        outcome = "ok" if reply["ok"] else "{code} {dimension}".format(**reply["error"])
        counts[outcome] = counts.get(outcome, 0) + 1
        if reply["ok"] and settle:
            assert caller.send_request(op="settle", output_tokens=1, **call)["ok"]
    print(json.dumps(counts, sort_keys=True, separators=(",", ":")))


def offer_load(client, counts, admitted, started_at):
    """Send counts[i] reserves of 100 tokens at i * 10 ms, and append admission times to `admitted`."""
    def receive_replies():
        for _ in range(sum(counts)):
            if client.receive()["ok"]:
                admitted.append(time.monotonic() - started_at)
    receiver, calls = threading.Thread(target=receive_replies), itertools.count()
    receiver.start()
    for tick, count in enumerate(counts):
        time.sleep(max(started_at + tick / 100 - time.monotonic(), 0))
        client.send(*({"op": "reserve", "call": f"{started_at}-{id(client)}-{next(calls)}", "tenant": "t",
                       "input_tokens": 99, "max_tokens": 1} for _ in range(count)))
    receiver.join()


def shift_load(sockets, rate):
    """Offer twice `rate` calls a second, 90% on one host and after 4 s on the other.

    Prints the calls admitted a second, over `rate`: before the move, in its first 2 s, and in the worst
    second after that; then the second host's fraction in the third second.
    """
    high, low, started_at = int(rate) * 18 // 1000, int(rate) * 2 // 1000, time.monotonic()
    loads = [[high] * 400 + [low] * 500, [low] * 400 + [high] * 500]
    admitted = [[], []]
    run_in_parallel(offer_load, [(Client(path), load, times, started_at)
                                 for path, load, times in zip(sockets, loads, admitted)])

    def get_rate(start, end, hosts=admitted):
        return sum(start <= at < end for times in hosts for at in times) / (end - start) / int(rate)
    worst = max((get_rate(second, second + 1) for second in (6, 7, 8)), key=lambda value: abs(value - 1))
    print(f"{get_rate(2, 4):.3f} {get_rate(4, 6):.3f} {worst:.3f} "
          f"{get_rate(6, 7, admitted[1:]) / get_rate(6, 7):.2f}")


def time_first_calls(sockets, count):
    """The median wait, in microseconds, of a tenant's first reserve on a host."""
    client, waits = Client(sockets[0]), []
    for number in range(int(count)):
        started_at = time.monotonic()
        assert client.request(op="reserve", call="first", tenant=f"t{number}", max_tokens=1)["ok"]
        waits.append(time.monotonic() - started_at)
    print(round(statistics.median(waits) * 1e6))


if __name__ == "__main__":
    scenario, directory, hosts, *rest = sys.argv[1:]
    globals()[scenario]([f"{directory}/{host}/run/control.sock" for host in hosts.split(",")], *rest)
