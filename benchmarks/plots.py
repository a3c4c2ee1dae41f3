"""Draws the manual's plots from the tables of docs/performance.md, where the figures stand.

python plots.py
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DOCS = Path(__file__).parents[1] / "docs"
GREY, BLUE = "#a0a4aa", "#1f6fc5"

Table = dict[str, dict[str, float]]


def table_under(heading: str) -> Table:
    """The measured rows of the first table after a heading, by column."""
    text = (DOCS / "performance.md").read_text().partition(f"# {heading}\n")[2]
    lines = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)[0].splitlines()
    (_, *columns), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    rows = [row for row in rows if " " not in row[0]]
    return {
        column: {name: float(cells[at].replace(",", "")) for name, *cells in rows if cells[at]}
        for at, column in enumerate(columns)
        if column not in columns[:at]  # later ones of that name are not times of a call
    }


def draw(panel: Axes, table: Table, title: str, base: str, suffix: str = "") -> None:
    """Each row's speed under both compilers, as a multiple of the `base` column's."""
    names = list(table[base])
    for shift, compiler, colour in ((-0.2, "Inductor", GREY), (0.2, "spotweld", BLUE)):
        times = table[f"{compiler} {suffix}".strip()]
        speeds = [table[base][name] / times[name] for name in names]
        places = [at + shift for at in range(len(names))]
        panel.barh(places, speeds, 0.4, color=colour, label=compiler)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_yticks(range(len(names)), names)
    panel.set(title=title, xlabel=f"Speed against {base.lower()}", ylim=(len(names) - 0.5, -0.5))


def save(name: str, height: float, *panels: tuple) -> None:
    figure, axes = plt.subplots(1, len(panels), figsize=(12, height), layout="constrained")
    for at, (axis, panel) in enumerate(zip(axes, panels, strict=True)):
        draw(axis, *panel)
        axis.tick_params(labelleft=at == 0 or panel[0] is not panels[at - 1][0])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(DOCS / name, dpi=80)


def main() -> None:
    gpu, cpu = table_under("Fusions on an H100"), table_under("Fusions on a CPU")
    save(
        "fusions-h100.png", 8,
        (gpu, "Fixed shapes", "Floor"),
        (gpu, "Symbolic batch and length", "Floor", "`--dynamic`"),
        (gpu, "Every size symbolic", "Floor", "`all`"),
    )  # fmt: skip
    save(
        "fusions-cpu.png", 8,
        (cpu, "Fixed shapes", "Eager"),
        (cpu, "Symbolic batch and length", "Eager", "`--dynamic`"),
    )  # fmt: skip
    gpu, cpu = table_under("On an H100"), table_under("On a CPU")
    save(
        "models.png", 3.5,
        (gpu, "H100", "Eager"),
        (gpu, "H100, CUDA graphs", "Eager", "`reduce-overhead`"),
        (cpu, "Two CPU cores", "Eager"),
    )  # fmt: skip


if __name__ == "__main__":
    main()
