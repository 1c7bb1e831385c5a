"""Draws the manual's charts from its tables. With --check it fails if a picture is stale."""

import math
import sys
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIDTH, LABELS, ROW, TOP = 810, 450, 26, 34


def ratios(page: str) -> list[tuple[str, float]]:
    """The table's columns begin with the work, its peer and quern's speed over the peer's."""
    table = next(block for block in page.split("\n\n") if block.startswith("|"))
    rows = ([cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()[2:])
    return [(f"{work}, over {peer}", float(ratio)) for work, peer, ratio, *_ in rows]


def draw(bars: list[tuple[str, float]]) -> str:
    unit = (WIDTH - LABELS - 50) / max(ratio for _, ratio in bars)
    bottom, level = TOP + ROW * len(bars), f"{LABELS + unit:.0f}"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}"',
        '     font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{bottom + 10}" fill="white"/>',
    ]
    for row, (name, ratio) in enumerate(bars):
        top = TOP + ROW * row
        lines += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(name, quote=False)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{unit * ratio:.0f}" height="{ROW - 7}" fill="#3a76b8"/>',
            f'<text x="{LABELS + unit * ratio + 6:.0f}" y="{top + 14}">{ratio:.2f}</text>',
        ]
    lines += [
        f'<path d="M{level} {TOP - 8}V{bottom}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{level}" y="{TOP - 14}" text-anchor="middle">the peer\'s speed</text>',
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def curves(page: str) -> dict[str, list[tuple[float, float]]]:
    """By recipe and precision, the seconds and loss of each run in the first table that has them."""
    table = next(block for block in page.split("\n\n") if block.startswith("| Recipe | Precision |"))
    points: dict[str, list[tuple[float, float]]] = {}
    for line in table.splitlines()[2:]:
        recipe, precision, _, seconds, loss = (cell.strip(" `") for cell in line.split("|")[1:6])
        points.setdefault(f"{recipe}, {precision}", []).append((float(seconds), float(loss)))
    return points


def draw_curves(points: dict[str, list[tuple[float, float]]]) -> str:
    left, right, top, bottom = 50, 560, 20, 300
    longest = 25 * math.ceil(max(seconds for curve in points.values() for seconds, _ in curve) / 25)
    losses = [loss for curve in points.values() for _, loss in curve]
    low, high = math.floor(5 * min(losses)), math.ceil(5 * max(losses))  # in fifths of a nat

    def place(seconds: float, loss: float) -> tuple[int, int]:
        return round(left + (right - left) * seconds / longest), round(
            top + (bottom - top) * (high - 5 * loss) / (high - low)
        )

    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 345" font-family="sans-serif" font-size="13">',
        '<rect width="680" height="345" fill="white"/>',
        f'<text x="{(left + right) // 2}" y="338" text-anchor="middle">validation loss against seconds</text>',
    ]
    for fifths in range(low, high + 1):
        y = place(0, fifths / 5)[1]
        lines.append(f'<path d="M{left} {y}H{right}" stroke="#ddd"/>')
        lines.append(f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{fifths / 5:.1f}</text>')
    for mark in range(0, longest + 1, 25):
        lines.append(f'<text x="{place(mark, 0)[0]}" y="{bottom + 18}" text-anchor="middle">{mark}</text>')
    for name, curve in points.items():
        colour = {"classic": "#777", "standard": "#c4681c"}.get(name.split(",")[0], "#3a76b8")
        places = [place(*point) for point in sorted(curve)]
        route = "L".join(f"{x} {y}" for x, y in places)
        lines.append(f'<path d="M{route}" fill="none" stroke="{colour}" stroke-width="2"/>')
        lines += [f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>' for x, y in places]
        lines.append(f'<text x="{places[-1][0] + 8}" y="{places[-1][1] + 4}" fill="{colour}">{name}</text>')
    return "\n".join([*lines, "</svg>"]) + "\n"


def main() -> None:
    pictures = {
        DOCS / "speed.svg": draw(ratios((DOCS / "performance.md").read_text())),
        DOCS / "recipes.svg": draw_curves(curves((DOCS / "recipes.md").read_text())),
    }
    for path, picture in pictures.items():
        if "--check" not in sys.argv:
            path.write_text(picture)
        elif path.read_text() != picture:
            sys.exit(f"{path} is out of date: run bench/chart.py")


if __name__ == "__main__":
    main()
