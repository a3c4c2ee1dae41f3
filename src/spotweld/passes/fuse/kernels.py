"""Makes the Kernel for a group of aligned stages."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from spotweld.ir.graph import Node
from spotweld.ir.index import ZERO, Axis, Expr, product
from spotweld.ir.kernel import Access, Indexed, Kernel, Reduction, Slot, Value, stride_along
from spotweld.ir.plan import BoundKernel, Buffer
from spotweld.passes.fuse.body import BodyBuilder
from spotweld.passes.fuse.domain import arrange
from spotweld.passes.fuse.stage import Home, Stage


def make_kernel(
    stages: Sequence[Stage], homes: Mapping[Node, Home], wanted: Container[Buffer]
) -> BoundKernel:
    """Only the buffers in `wanted` are written; other results stay in registers."""
    domain, body = arrange(stages), BodyBuilder(homes)
    writes = [body.add_stage(stage, *domain.levels(stage)) for stage in stages]
    kernel = Kernel(
        domain.batch,
        domain.rows,
        domain.columns,
        body=tuple(body.values.values()),
        buffers=(),
        arguments=tuple(dtype for _, dtype in body.arguments),
        segment=domain.columns[-1].extent.hint if domain.segmented else 0,
        origins=tuple(dict.fromkeys(node.origin for node in body.computed if node.origin.op)),
    )
    made = list(zip(writes, stages, strict=True))
    kept = [write for write, stage in made if stage.target.buffer in wanted]
    if live := set(kernel.needed(kept)):
        # Inlining can show that a reduction is never read. It stays, for it has shaped the domain.
        kept += [write for write, stage in made if stage.reduced and write.args[0] not in live]
    kernel = kernel.only(kept)

    slots = {old: new for new, old in enumerate(dict.fromkeys(a.slot for a in kernel.accesses))}
    kernel = kernel.rewritten(
        lambda v: replace(v, slot=slots[v.slot]) if isinstance(v, Access) else v
    )
    every_buffer = list(body.buffers)
    buffers = tuple(every_buffer[old] for old in slots)
    kernel = replace(kernel, buffers=tuple(Slot(buffer.dtype, buffer.span) for buffer in buffers))
    return BoundKernel(_coalesced(kernel), buffers, tuple(buffer for buffer, _ in body.arguments))


def _coalesced(kernel: Kernel) -> Kernel:
    """Join neighbouring axes wherever every index walks them as one."""
    indices = {value.index for value in kernel.body if isinstance(value, Indexed)}
    indices |= {value.place for value in kernel.body if isinstance(value, Reduction)}

    def joins(slow: Axis, fast: Axis) -> bool:
        steps = ((stride_along(index, slow), stride_along(index, fast)) for index in indices)
        return all(a is not None and b is not None and a == b * fast.extent for a, b in steps)

    values: dict[Axis, Expr] = {}
    parts = []
    for part in (kernel.batch, kernel.rows, kernel.columns):
        runs: list[list[Axis]] = []
        for axis in part:
            is_segment = kernel.segment and axis is kernel.columns[-1]
            if runs and not is_segment and joins(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        joined = [Axis(product(axis.extent for axis in run)) for run in runs]
        for run, whole in zip(runs, joined, strict=True):
            values |= dict.fromkeys(run, ZERO) | {run[-1]: whole.expr}
        parts.append(tuple(joined))

    def rule(value: Value) -> Value:
        if isinstance(value, Indexed):
            return replace(value, index=value.index.substitute(values))
        if isinstance(value, Reduction):
            return replace(value, place=value.place.substitute(values))
        return value

    return replace(kernel.rewritten(rule), batch=parts[0], rows=parts[1], columns=parts[2])
