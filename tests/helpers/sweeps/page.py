"""Writes the manual's table of operators from the log of a sweep."""

import textwrap
from collections import defaultdict

import torch

from spotweld.frontend.decompositions import decompositions
from spotweld.frontend.lowering import LOWERINGS
from spotweld.ir.graph import CallKind
from spotweld.ops import library

_INTRODUCTION = """\
# Operator table

How each entry of PyTorch's operator database runs, gradient included, with torch {torch}. An
operator is listed with the slowest way that any of its samples took. This page is written by
`python tests/helpers/sweep.py operators {limit}--page docs/operator-table.md`;
see [testing](testing.md).
"""


def core_operators():
    """The core ATen operators that are not library calls: those that we generate, and the rest."""
    names = (name[6:] for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::")
    parts = (name.partition(".") for name in sorted(names))
    ops = (getattr(getattr(torch.ops.aten, name), kind or "default") for name, _, kind in parts)
    generated, others = [], []
    for op in ops:
        # Those about sizes and Python numbers make no tensor, and `out` ones never reach a backend.
        is_called = library.classify(op) is not CallKind.FALLBACK or op.__name__.startswith("sym_")
        if torch.Tag.core in op.tags and not is_called and op._overloadname != "out":
            is_ours = op in LOWERINGS or op in decompositions() or op._can_decompose()
            (generated if is_ours else others).append(op)
    return generated, others


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def _paragraph(text):
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n"


def _short(call):
    return call.split(".")[1] if call.startswith("aten.") else call


def _rows(variants_by_op, kind):
    for name, variants in variants_by_op.items():
        used = {variant: record[kind] for variant, record in variants.items() if record[kind]}
        when = "all" if len(used) == len(variants) else ", ".join(sorted(used))
        calls = _listed(_short(call) for calls in used.values() for call in calls)
        yield f"| `{name}` | {calls} | {when} |"


def page(records, samples=None):
    by_op, excluded = defaultdict(dict), defaultdict(set)
    for case, record in sorted(records.items()):
        name, variant = case.rsplit(":", 1)
        if variant == "errors":
            continue
        if record.get("agree") or record.get("random"):
            by_op[name][variant] = record
        for reason in record.get("excluded", ()):
            excluded[reason.partition(":")[0]].add(name)
    kinds = defaultdict(dict)
    for name, variants in by_op.items():
        ways = (k for k in ("fallback", "library") if any(r[k] for r in variants.values()))
        kinds[next(ways, "generated")][name] = variants
    generated, others = core_operators()
    version = next(iter(records.values()))["torch"].partition("+")[0]
    head = "| Operator | ATen calls | Variants |\n|---|---|---|"
    sections = [
        _INTRODUCTION.format(torch=version, limit=f"--samples {samples} " if samples else ""),
        _paragraph(
            f"Of the {len(generated) + len(others)} core ATen operators that make a tensor and are"
            f" not library calls, {len(generated)} are generated. The others are"
            f" {_listed(_short(str(op)) for op in others)}."
        ),
        f"## Generated ({len(kinds['generated'])})\n",
        _paragraph(_listed(kinds["generated"])),
        f"## Library calls ({len(kinds['library'])})\n",
        "\n".join([head, *_rows(kinds["library"], "library"), ""]),
        f"## Fallbacks ({len(kinds['fallback'])})\n",
        "\n".join([head, *_rows(kinds["fallback"], "fallback"), ""]),
        "## Operators with samples left out\n",
        *(_paragraph(f"Because {why}: {_listed(names)}") for why, names in excluded.items()),
    ]
    return "\n".join(sections)
