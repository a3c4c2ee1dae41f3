"""`tune.gemm`: cuts each GEMM out of an FX graph with its epilogue, for the tuner to decide on."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import fx

from spotweld.autotune import records
from spotweld.autotune.choosing import Candidates, Key, always_reads, choose
from spotweld.autotune.gemm import generated_wins
from spotweld.frontend import nodes
from spotweld.frontend.translate import GENERATED, translate
from spotweld.ir.dtypes import HALVES
from spotweld.ir.plan import Run
from spotweld.ir.structured import Dot
from spotweld.ops import gemm
from spotweld.options import Options
from spotweld.targets.interface import Choice

Compile = Callable[[fx.GraphModule, Options], Run]
_MOST_SIBLINGS = 3  # whose sums a block has registers for
_MOST_FOLLOWERS = 64
# What a trial must not do, though the user's own graph does.
_TRIAL_SETTINGS = {
    "tune.gemm": False,
    "rewrite.freeze": False,
    "rewrite.passes": (),
    "rewrite.late_passes": (),
    "cache.tuning": "off",
}


def autotune_gemms(module: fx.GraphModule, options: Options, compile_: Compile | None) -> None:
    """Marks the GEMMs that win as generated. Without `compile_`, only records count."""
    compile_ = compile_ if options.tune.gemm else None
    if options.fusion.matmul is not None or not (compile_ or always_reads(options)):
        return
    decided: dict[str, bool] = {}
    for siblings in _sibling_groups(module, options):
        region, result = _with_followers(siblings), nodes.example(siblings[0])
        machine = _machine(result.device)
        name = _record_name(_copied(region), machine)
        if name not in decided:
            key = Key(name, machine, f"a GEMM of {' x '.join(map(str, result.shape))}")
            search = compile_ and partial(_benchmark, region, options, compile_, key.title)
            choice = choose(key, Candidates({"generated": False}, result.device, search), options)
            decided[name] = bool(choice["generated"])
        for node in siblings if decided[name] else ():
            node.meta[GENERATED] = True


def _machine(device: torch.device) -> str:
    """Empty where there are no tensor cores to autotune for."""
    return records.machine_of(device) if device.type == "cuda" else ""


def _is_fixed(node: fx.Node) -> bool:
    values = nodes.example(node)
    return all(
        isinstance(t, torch.Tensor) and nodes.are_fixed((*t.shape, *t.stride())) and t.numel()
        for t in (values if isinstance(values, list | tuple) else [values])
    )


def _sibling_groups(module: fx.GraphModule, options: Options) -> Iterator[list[fx.Node]]:
    """GEMMs of one shape with one left factor become one kernel, and so are autotuned as one."""
    groups: dict[tuple[fx.Node, torch.Size], list[fx.Node]] = {}
    values = translate(module, options.updated({"compile.fallback": True})).names
    for node in (node for node in module.graph.nodes if node.target in gemm.FROM_ATEN):
        dot, result = values.get(node.name), nodes.example(node)
        is_open = (
            isinstance(dot, Dot) and dot.dtype in HALVES and not gemm.is_generated(dot, options)
        )
        if (
            is_open
            and all(map(_is_fixed, (node, *node.all_input_nodes)))
            and _machine(result.device)
        ):
            key = nodes.before_reshapes(node.args[-2]), result.shape
            groups.setdefault(key, []).append(node)
    return (group for group in groups.values() if len(group) <= _MOST_SIBLINGS)


def _with_followers(siblings: list[fx.Node]) -> list[fx.Node]:
    """The GEMMs, and what our kernels would make of their results before the next call."""
    region, beyond = dict.fromkeys(siblings), set[fx.Node]()
    device = nodes.example(siblings[0]).device
    later = [node for node in siblings[0].graph.nodes if node >= siblings[0]]
    for node in later:
        sources = node.all_input_nodes
        if not beyond.isdisjoint(sources):
            beyond.add(node)
            region.pop(node, None)
        elif node not in region and not region.keys().isdisjoint(sources):
            is_ours = nodes.is_pure(node) and nodes.is_generated(node)
            is_ours = is_ours and all(map(_is_fixed, (node, *sources)))
            outside = (nodes.example(x) for x in sources if x not in region)
            is_ours = is_ours and all(getattr(x, "device", None) == device for x in outside)
            if is_ours and (len(region) < _MOST_FOLLOWERS or nodes.is_view(node)):
                region[node] = None
            else:
                beyond.add(node)
    return sorted(region)


def _copied(region: list[fx.Node]) -> fx.GraphModule:
    graph, new = fx.Graph(), dict[fx.Node, fx.Node]()
    outside = [x for node in region for x in node.all_input_nodes if x not in region]
    for n, source in enumerate(dict.fromkeys(outside)):
        # Named as a backward graph's are, since they too are not the inputs that Dynamo traced.
        new[source] = graph.placeholder(f"tangents_{n}")
        new[source].meta["val"] = nodes.example(source)
    for node in region:
        new[node] = graph.node_copy(node, new.__getitem__)
    used = [node for node in region if any(user not in new for user in node.users)]
    graph.output([new[node] for node in used if nodes.is_tensor(node)])
    return fx.GraphModule({}, graph)


def _record_name(module: fx.GraphModule, machine: str) -> str:
    places = {node: place for place, node in enumerate(module.graph.nodes)}
    steps = [
        [str(node.target), repr(fx.node.map_arg((node.args, node.kwargs), places.get))]
        for node in places
    ]
    inputs = map(nodes.example, module.graph.find_nodes(op="placeholder"))
    layouts = [[str(t.dtype), list(t.shape), t.stride()] for t in inputs]
    return records.hashed_name(json.dumps([machine, steps, layouts]))


def _benchmark(region: list[fx.Node], options: Options, compile_: Compile, title: str) -> Choice:
    library, generated = _copied(region), _copied(region)
    examples = [nodes.example(x) for x in library.graph.find_nodes(op="placeholder")]
    for node in generated.graph.nodes:
        node.meta[GENERATED] = True
    options = options.updated(_TRIAL_SETTINGS)
    runs = compile_(library, options), compile_(generated, options)
    return {"generated": generated_wins(*runs, examples, title)}
