"""Seeded callers of every kind. Usage: callers.py call SECONDS RECORD KEY... | check RECORD LEDGER"""
import http.client
import json
import random
import sqlite3
import sys
import threading
import time

CALLER_COUNT = 12
ID_HEADERS = ("Idempotency-Key", 0.2, 300), ("Tollgate-Session", 0.5, 20), ("Tollgate-Task", 0.3, 500)


def build_request(rng, key):
    """Return a path, a body and headers."""
    words = "word " * rng.choice([3, 3, 3, 40, 200, 200_000 if rng.random() < 0.02 else 9])
    model = rng.choice(["stub"] * 8 + ["tiny", "nobody"])
    body = {"model": model, "max_tokens": rng.randint(1, 30), "stream": rng.random() < 0.6,
            "messages": [{"role": "user", "content": words}]}
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    for name, probability, count in ID_HEADERS:
        if rng.random() < probability:
            headers[name] = f"id{rng.randrange(count)}"
    if rng.random() < 0.3:
        headers["traceparent"] = f"00-{rng.randrange(1, 200):032x}-{rng.getrandbits(63) + 1:016x}-01"
    text = json.dumps(body)
    path = "/v1/messages" if model == "tiny" and rng.random() < 0.3 else "/v1/chat/completions"
    return path, text[:rng.randrange(len(text))] if rng.random() < 0.03 else text, headers


def call_once(rng, connection, key):
    """Make one call, and return its id and its result."""
    path, body, headers = build_request(rng, key)
    if rng.random() < 0.02:
        connection.request("GET", "/tollgate/usage", headers=headers)
        connection.getresponse().read()
        return None, "usage"
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    call = response.getheader("Tollgate-Call")
    if response.status == 200 and rng.random() < 0.1:
        connection.close()
        return call, "aborted"
    response.read()
    return call, str(response.status)


def run_caller(seed, deadline, key, record):
    rng = random.Random(seed)
    connection = http.client.HTTPConnection("192.0.2.1", 8000, 10, (f"10.{seed}.0.1", 0))
    while time.monotonic() < deadline:
        try:
            call, result = call_once(rng, connection, key)
        except (OSError, http.client.HTTPException):
            connection.close()
            call, result = None, "connection_error"
        record.write(f"{call} {result}\n")
        time.sleep(rng.random() / 5)


def run_callers(seconds, path, *keys):
    deadline = time.monotonic() + int(seconds)
    with open(path, "w", buffering=1) as record:
        threads = [threading.Thread(target=run_caller, args=(seed, deadline, keys[seed % len(keys)], record))
                   for seed in range(CALLER_COUNT)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def check_ledger(path, ledger):
    """No refused call was charged, and none twice."""
    database = sqlite3.connect(f"file:{ledger}?mode=ro", uri=True)
    rows = database.execute("SELECT call, sum(charged), sum(NOT correction) FROM entries"
                            " WHERE outcome NOT IN ('granted', 'refunded') GROUP BY call")
    charges = {call: (charged, entry_count) for call, charged, entry_count in rows}
    result_counts = {}
    with open(path) as record:
        for call, result in map(str.split, record):
            result_counts[result] = result_counts.get(result, 0) + 1
            charged, entry_count = charges.get(call, (0, 0))
            assert entry_count <= 1, f"{call} was charged twice"
            assert charged == 0 or result in ("200", "aborted"), f"{call}: {result}, but charged {charged}"
    print("calls:", ", ".join(f"{count} {result}" for result, count in sorted(result_counts.items())))
    assert result_counts.get("200") and charges, "nothing was served"


{"call": run_callers, "check": check_ledger}[sys.argv[1]](*sys.argv[2:])
