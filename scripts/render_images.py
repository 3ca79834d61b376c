#!/usr/bin/env python3
"""Render the README's SVG images.

    sudo scripts/run | scripts/render_images.py demo >docs/images/demo.svg
    scripts/render_images.py speed <README.md >docs/images/speed.svg
"""
import html
import re
import sys


def render_svg(width: float, height: float, background: str, font: str, parts: list[str]) -> str:
    head = (f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
            f'font-family="{font}" font-size="13">')
    rectangle = f'<rect width="100%" height="100%" rx="6" fill="{background}"/>'
    return "\n".join([head, rectangle, *parts, "</svg>"])


def render_text(x: float, y: float, colour: str, content: str, anchor: str = "start") -> str:
    return (f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" text-anchor="{anchor}" xml:space="preserve">'
            f'{html.escape(content)}</text>')


def render_demo(lines: list[str]) -> str:
    """What the demonstration prints, from its second heading on, as a terminal shows it."""
    shown = lines[[number for number, line in enumerate(lines) if line.startswith("==")][1]:]
    colours = {"==": "#79c0ff", "$ ": "#7ee787"}
    rows = [render_text(16, 26 + 17 * number, colours.get(line[:2], "#e6edf3"), line)
            for number, line in enumerate(shown) if line]
    return render_svg(32 + 7.9 * max(map(len, shown)), 26 + 17 * len(shown), "#0d1117",
                      "DejaVu Sans Mono, Menlo, Consolas, monospace", rows)


def render_speed(lines: list[str]) -> str:
    """A bar for each row of the table whose last column is a ratio."""
    rows = list(re.finditer(r"(?m)^\| \[(.*?)\].*\| ([^|:]*):[^|]*\| ([\d.]+)x \|$", "\n".join(lines)))
    left, step = 330, 430 / max(float(row[3]) for row in rows)
    parts = [render_text(left, 22, "#1f2328", "Times as fast as the baseline")]
    for number, row in enumerate(rows):
        y, length = 36 + 30 * number, step * float(row[3])
        parts += [render_text(left - 10, y + 15, "#1f2328", row[1], "end"),
                  f'<rect x="{left}" y="{y}" width="{length:.0f}" height="20" fill="#0969da"/>',
                  render_text(left + length + 8, y + 15, "#1f2328", f"{row[3]}x {row[2]}")]
    bottom = 36 + 30 * len(rows)
    parts += [f'<path d="M{left + step:.0f} 30V{bottom}" stroke="#cf222e" stroke-dasharray="3"/>',
              render_text(left + step, bottom + 14, "#cf222e", "baseline", "middle")]
    return render_svg(900, bottom + 26, "#ffffff", "DejaVu Sans, Helvetica, Arial, sans-serif", parts)


if len(sys.argv) != 2 or sys.argv[1] not in ("demo", "speed"):
    sys.exit(__doc__)
render = {"demo": render_demo, "speed": render_speed}[sys.argv[1]]
print(render([line.rstrip() for line in sys.stdin]))
