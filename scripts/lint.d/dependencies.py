#!/usr/bin/env python3
"""Check the include graph: directories include only lower layers, and no modules form a cycle.

A module is a .c file with its header. `make` checks the layers of whole programs again, when it links them.
"""
import os
import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# From the top layer to the bottom. docs/architecture.md describes each.
LIB = [f"lib/{name}" for name in
       "client doctor bpf net report storage policy protocol format json base".split()]
AGENT = """admin metering telemetry compensation config backend feedback recording fleet datapath ledger
           admission runtime"""
PROGRAMS = [
    ["agent", *(f"agent/{name}" for name in AGENT.split()), *LIB, "include"],
    ["ctl", *LIB, "include"],
    ["gateway/nginx", "gateway/session", "gateway/meter", "lib/protocol", "lib/json", "lib/base", "include"],
    ["bpf", "vmlinux", "include"],
]
LAYERS = {layer for program in PROGRAMS for layer in program}


def find_layer(path: Path) -> str:
    return next((str(parent) for parent in path.parents if str(parent) in LAYERS), "")


def may_include(source: Path, header: Path) -> bool:
    upper, lower = find_layer(source), find_layer(header)
    return any(upper in layers and lower in layers[layers.index(upper):] for layers in PROGRAMS)


def read_includes(source: Path) -> list[Path]:
    names = re.findall(r'^#include "(.+/.+)"', source.read_text(), re.MULTILINE)
    return [Path(name) for name in names if Path(name).exists()]


def main() -> int:
    os.chdir(Path(__file__).parents[2])
    tops = ("agent", "bpf", "ctl", "gateway", "lib")
    sources = [path for top in tops for path in sorted(Path(top).rglob("*.[ch]"))]
    errors = []
    graph: dict[str, set[str]] = {}
    for source in sources:
        module = str(source.with_suffix(""))
        for header in read_includes(source):
            if not may_include(source, header):
                errors.append(f"{source} includes {header}, which is not in a lower layer")
            graph.setdefault(module, set()).update({str(header.with_suffix(""))} - {module})
    while True:
        try:
            TopologicalSorter(graph).prepare()
            break
        except CycleError as error:
            cycle = error.args[1]
            errors.append("include cycle: " + " -> ".join(reversed(cycle)))
            graph[cycle[1]].remove(cycle[0])
    for message in errors:
        print(message, file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
