"""Bar charts in one SVG, for light and dark pages."""

import math
from dataclasses import dataclass
from html import escape

COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, MARGIN = 3, 290, 132, 20
NAME_WIDTH, LONGEST_BAR, ROW_HEIGHT = 66, 150, 23
STYLE = """
svg { font: 12px system-ui, sans-serif; --page: #fff; --line: #e1e4e9; --text: #181c23; --faint: #626b7a;
  --ours: #12805c; --peer: #b9c0cb }
@media (prefers-color-scheme: dark) {
  svg { --page: #161a21; --line: #2a303b; --text: #e7eaf0; --faint: #939cab; --ours: #3ecf94; --peer: #4a5362 }
}
text { fill: var(--text) } .faint { fill: var(--faint); font-size: 11px } .title { font-size: 14px; font-weight: 600 }
.page { fill: var(--page); stroke: var(--line) }
.ours { fill: var(--ours); font-weight: 600 } rect.peer { fill: var(--peer) }
"""


@dataclass
class Panel:
    title: str
    unit: str
    figures: dict[str, float]  # The first is ours.
    more_is_better: bool
    ceiling: float | None


def draw_panel(panel):
    note = f"{panel.unit}, less is better" if not panel.more_is_better else panel.unit
    if panel.ceiling:
        note += f" · this machine's ceiling: {panel.ceiling:,.0f}"
    yield f'<text class="title" y="14">{escape(panel.title)}</text>'
    yield f'<text class="faint" y="31">{escape(note)}</text>'
    for row, (name, figure) in enumerate(panel.figures.items()):
        kind, top = "peer" if row else "ours", 42 + row * ROW_HEIGHT
        length = max(LONGEST_BAR * figure / max(panel.figures.values()), 1)
        yield f'<text class="{kind}" y="{top + 12}">{escape(name)}</text>'
        yield f'<rect class="{kind}" x="{NAME_WIDTH}" y="{top}" width="{length:.1f}" height="16" rx="3"/>'
        label = f"{figure:.1f}" if figure < 100 else f"{figure:,.0f}"
        yield f'<text class="{kind}" x="{NAME_WIDTH + length + 6:.1f}" y="{top + 12}">{label}</text>'


def draw_chart(panels, caption):
    width, height = COLUMNS * PANEL_WIDTH + MARGIN, math.ceil(len(panels) / COLUMNS) * PANEL_HEIGHT + 2 * MARGIN + 6
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">',
        f"<title>{escape(caption)}</title><style>{STYLE}</style>",
        f'<rect class="page" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="12"/>',
    ]
    for index, panel in enumerate(panels):
        row, column = divmod(index, COLUMNS)
        place = f"translate({MARGIN + column * PANEL_WIDTH} {MARGIN + row * PANEL_HEIGHT})"
        lines += [f'<g transform="{place}">', *draw_panel(panel), "</g>"]
    return "\n".join([*lines, f'<text class="faint" x="{MARGIN}" y="{height - 16}">{escape(caption)}</text></svg>\n'])
