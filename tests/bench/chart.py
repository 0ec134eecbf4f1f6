"""Draws docs/throughput.svg from the first table of loads in docs/performance.md."""

from tests.servers import ROOT

from .loads import THROUGHPUT_LOADS

LABEL_WIDTH, MAX_BAR_WIDTH, ROW_HEIGHT = 110, 520, 26

if __name__ == "__main__":
    ratios = {}
    for line in (ROOT / "docs/performance.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) > 4 and cells[0] in THROUGHPUT_LOADS and cells[4][:1].isdigit():
            ratios.setdefault(cells[0], float(cells[4]))
    unit_width, height = MAX_BAR_WIDTH / max(ratios.values()), ROW_HEIGHT * (len(ratios) + 1) + 10
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for row, (name, ratio) in enumerate(ratios.items(), 1):
        top, bar_width = ROW_HEIGHT * row, unit_width * ratio
        shapes += [
            f'<text x="{LABEL_WIDTH - 8}" y="{top + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{bar_width:.0f}" height="20" fill="#2f7f86"/>',
            f'<text x="{LABEL_WIDTH + bar_width + 6:.0f}" y="{top + 15}">{ratio:.1f}x</text>',
        ]
    shapes += [
        f'<path d="M{LABEL_WIDTH + unit_width:.0f} 20V{height - 8}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{LABEL_WIDTH + unit_width:.0f}" y="15" text-anchor="middle">llama-server</text>',
    ]
    size = f'width="{LABEL_WIDTH + MAX_BAR_WIDTH + 50}" height="{height}"'
    svg_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (ROOT / "docs/throughput.svg").write_text("\n".join([svg_tag, *shapes, "</svg>\n"]))
