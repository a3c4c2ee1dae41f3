"""Translates torch's control flow into nodes that hold their bodies as Graphs.

A body gets every tensor in the layout that it was traced for, so nothing is checked as it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.associative_scan import associative_scan
from spotweld.frontend.lowering import Unsupported
from spotweld.frontend.values import Body, Values, example_of
from spotweld.ir.graph import (
    Cond,
    Donated,
    For,
    Input,
    Node,
    Overwritten,
    Store,
    While,
    dense_strides,
    leaves,
)
from spotweld.ops import control_flow
from spotweld.ops.operands import is_dense, same_strides
from spotweld.torch_shim.dtypes import is_plain


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(example_of(value), torch.Tensor) and is_plain(example_of(value))


def _as_traced(t: Values, value: Any, placeholder: fx.Node, is_sliced: bool = False) -> Any:
    """A value for a placeholder or, if `is_sliced`, a stack of them."""
    if not _is_plain_tensor(value):
        return t.operand(value, fresh=True)
    given, wanted = example_of(value), example_of(placeholder)
    steps = zip(wanted.shape, wanted.stride(), given.stride()[is_sliced:], strict=True)
    if all(nodes.equal([size], [1]) or nodes.equal([a], [b]) for size, a, b in steps):
        return t.operand(value, fresh=True)
    shape, strides = t.layout(wanted).shape, tuple(map(t.sizes, wanted.stride()))
    if not is_dense(shape, strides) or not isinstance(wanted.storage_offset(), int):
        raise Unsupported("its body was traced for a layout that has gaps or repeats")
    strides = (t.sizes(wanted.numel()), *strides) if is_sliced else strides
    return t.builder.derive(Store, x := t.values[value], inputs=(x,), strides=strides, fresh=True)


def _passed(t: Values, values: Sequence[Any], placeholders: Sequence[fx.Node]) -> list[Any]:
    return [_as_traced(t, *pair) for pair in zip(values, placeholders, strict=True)]


def _returned(body: Body, value: Any, placeholder: fx.Node | None = None) -> Any:
    """In memory of its own. A carried value becomes the next step's `placeholder`."""
    t = body.values
    memory = _as_traced(t, value, placeholder) if placeholder else t.operand(value, fresh=True)
    if _is_plain_tensor(value) and t.base_of(value).op == "placeholder":
        strides = memory.strides if placeholder else dense_strides(memory.shape)
        if not is_dense(memory.shape, strides):
            raise Unsupported("it carries a tensor that has gaps or repeats")
        return t.builder.derive(Store, memory, inputs=(memory,), strides=strides, fresh=True)
    return memory


def _cond(t: Values, example: Any, predicate: Any, yes: Any, no: Any, operands: Any) -> Any:
    bodies = Body(t, yes), Body(t, no)
    graphs = [body.finish([_returned(body, x) for x in body.results]) for body in bodies]
    args = t.operand(predicate, fresh=False), _passed(t, operands, bodies[0].placeholders)
    return t.results(t.control_flow(Cond, control_flow.branch, graphs, args, example), example)


def _while_loop(
    t: Values, example: Any, test_fn: Any, step_fn: Any, initial: Any, fixed: Any,
    stacks: bool = False, **_: Any,
) -> Any:  # fmt: skip
    test, step = Body(t, test_fn), Body(t, step_fn)
    outputs = [_returned(step, *pair) for pair in zip(step.results, step.placeholders)]  # noqa: B905
    overwrites = test.values.overwritten or step.values.overwritten
    if all(map(_is_plain_tensor, step.results)) and not overwrites:
        # Loop rotation: the next test joins the step's kernels.
        arguments = [*step.results, *step.placeholders[len(initial) :]]
        outputs += step.inline(t.values[test_fn], arguments)
    graphs = [test.finish([_returned(test, x) for x in test.results]), step.finish(outputs)]
    operands = _passed(t, [*initial, *fixed], step.placeholders)
    args = operands[: len(initial)], operands[len(initial) :], *[True] * stacks
    return t.results(t.control_flow(While, control_flow.loop, graphs, args, example), example)


def _scan(
    t: Values, example: Any, step_fn: Any, initial: Any, xs: Any, fixed: Any, **_: Any
) -> Any:
    step, count, examples = Body(t, step_fn), len(initial), list(leaves(example))
    inner, carried = step.values, step.placeholders[:count]
    outputs = [_returned(step, *pair) for pair in zip(step.results[:count], carried, strict=True)]
    stacks: dict[int, Donated] = {}
    for at, y in enumerate(step.results[count:], count):
        if y is None:
            continue
        if not _is_plain_tensor(y):
            raise Unsupported("it stacks something other than an ordinary tensor")
        value, whole = inner.values[y], t.layout(examples[at])
        position, strides = len(step.placeholders) + len(stacks), dense_strides(value.shape)
        inner.update(inner.builder.derive(Input, value, position=position, strides=strides), value)
        stacks[at] = t.builder.add(Donated(**vars(whole), strides=dense_strides(whole.shape)))
    sliced = zip(xs, step.placeholders[count:], strict=False)
    args = (
        _passed(t, initial, carried),
        [_as_traced(t, *pair, is_sliced=True) for pair in sliced],
        _passed(t, fixed, step.placeholders[count + len(xs) :]),
        list(stacks.values()),
    )
    graph = step.finish(outputs, more_inputs=len(stacks))
    call = t.control_flow(For, control_flow.scan, [graph], args, example)
    results: list[Any] = t.results(call, examples[:count]) + [None] * (len(examples) - count)
    for at, memory in stacks.items():
        made: Node = t.builder.derive(
            Overwritten, memory, inputs=(call, memory), strides=memory.strides
        )
        strides = tuple(map(t.sizes, examples[at].stride()))
        if not same_strides(made.shape, strides, memory.strides):
            made = t.builder.derive(Store, made, inputs=(made,), strides=strides, fresh=True)
        results[at] = made
    return results


def _map(t: Values, example: Any, step_fn: Any, xs: Any, fixed: Any) -> Any:
    return _scan(t, example, step_fn, [], xs, fixed)


# By the names of torch's higher-order operators. Each takes its operator's arguments after the
# fake results, and returns the results in memory.
BUILDERS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "while_loop_stack_output": partial(_while_loop, stacks=True),
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": associative_scan,
}
