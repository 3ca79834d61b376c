"""Abort a seeded mix of calls, and print the work that llama-server's counters show for each, as JSON.

Usage: abort_mix.py GATEWAY_URL SERVER_URL KEY SEED. The server needs -np 1, -b 256 and --metrics.
"""
import http.client
import json
import random
import socket
import sys
import time
import urllib.request
from urllib.parse import urlsplit

BATCH_TOKENS = 256
WORDS = "the of and to in a is that for it as with on be at by this from or one".split()
TOOL = {"type": "function", "function": {"name": "write", "parameters": {
    "type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}}}
# The biases favour the tokens of { and ", so that the model starts a call and never ends its argument.
TOOL_FIELDS = {"tools": [TOOL], "tool_choice": "required", "logit_bias": {"126": 200, "37": 100}}
MIX = ["text"] * 12 + ["reasoning"] * 7 + ["tool"] * 7 + ["prefill"] * 5 + ["unstreamed"] * 6
MIX += ["unstreamed, capped"] * 2 + ["stalled"]
gateway_url, server_url, key, seed = sys.argv[1:]
rng = random.Random(seed)


def read_server(path):
    with urllib.request.urlopen(server_url + path) as response:
        return response.read().decode()


def read_counters():
    """Once the slot is idle, return the prompt tokens, the decoded batches, and the last call's output."""
    while (slot := json.loads(read_server("/slots"))[0])["is_processing"]:
        time.sleep(0.01)
    metrics = dict(line.split() for line in read_server("/metrics").splitlines() if line[0] != "#")
    return (float(metrics["llamacpp:prompt_tokens_total"]), float(metrics["llamacpp:n_decode_total"]),
            slot["next_token"][0]["n_decoded"] if "next_token" in slot else 0)


def make_text(length):
    """Prose or digits, which a real tokenizer encodes with very different densities."""
    words = WORDS if rng.random() < 0.7 else [str(number) for number in range(1000)]
    return " ".join(rng.choices(words, k=length))[:length]


def send_chat(prompt, **fields):
    connection = http.client.HTTPConnection(urlsplit(gateway_url).netloc, timeout=60)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
    body = {"model": "tiny", "messages": [{"role": "user", "content": prompt}], "max_tokens": 2000} | fields
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Authorization": f"Bearer {key}"})
    return connection


def read_events(connection, member, count):
    """Read until `count` events have had `member` in their delta."""
    response = connection.getresponse()
    assert response.status == 200, response.read()
    while count:
        line = response.readline()
        assert line, f"the stream ended with {count} events of {member} to go"
        if line.startswith(b"data: {"):
            count -= any(choice["delta"].get(member) for choice in json.loads(line[6:])["choices"])
    return response


def abort_call(kind, prompt):
    if kind.startswith("unstreamed"):
        connection, response = send_chat(prompt, max_tokens=150 if "capped" in kind else 2000), None
        time.sleep(duration := 0.05 if "capped" in kind else rng.uniform(0.2, 0.7))
    elif kind == "prefill":
        connection = send_chat(prompt + make_text(12000), stream=True)
        response = read_events(connection, "content", 0)
        time.sleep(rng.uniform(0.1, 0.25))
    else:
        fields = TOOL_FIELDS if kind == "tool" else {}
        member = {"tool": "tool_calls", "reasoning": "reasoning_content"}.get(kind, "content")
        connection = send_chat("Think. " * (kind == "reasoning") + prompt, stream=True, **fields)
        response = read_events(connection, member, rng.randint(1, 60))
        time.sleep(1 if kind == "stalled" else 0)
    if response:
        response.close()
    connection.close()
    if kind.startswith("unstreamed"):
        # The server checks the connection after a second without results, and reading a counter is one.
        time.sleep(1.2 - duration)


def main():
    # Ordinary traffic first, from which the gateway learns the kind of server, the tokenizer and the speed.
    prefix = make_text(600)
    for fields in ({"max_tokens": 1}, {"max_tokens": 200, "stream": True}, {"max_tokens": 300}):
        assert send_chat(prefix + make_text(520), **fields).getresponse().read()
    for kind in rng.sample(MIX, len(MIX)):
        cached = rng.random() < 0.5
        prompt_before, batches_before, _ = read_counters()
        abort_call(kind, prefix + make_text(100) if cached else make_text(rng.randint(400, 800)))
        prompt_after, batches_after, output = read_counters()
        # The server counts a prompt only when it is complete. Until then, every batch is a full one.
        processed = prompt_after - prompt_before
        work = processed + output if processed else (batches_after - batches_before) * BATCH_TOKENS
        print(json.dumps({"kind": kind, "cached": cached, "work": int(work)}), flush=True)


main()
