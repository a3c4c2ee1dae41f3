"""Every use of torch's private interfaces. A new torch release should need changes only here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch
from torch._decomp import (
    _core_aten_decompositions_post_autograd,
    core_aten_decompositions,
    get_decompositions,
)
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext
from torch._higher_order_ops.out_dtype import out_dtype
from torch._prims_common import (
    is_contiguous_for_memory_format_or_false,
    is_non_overlapping_and_dense_or_false,
    suggest_memory_format,
)
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy import functions, interp, reference

from spotweld.errors import SpotweldError
from spotweld.torch_shim import autograd, caching, graphs, lean_autograd

Operator = torch._ops.OpOverload
OperatorFamily = torch._ops.OpOverloadPacket
Compiler = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[[list[Any]], Any]]

ROUNDINGS_DOWN, TO_FLOAT = (functions.TruncToInt, functions.FloorToInt), functions.ToFloat
FLOOR_DIVISIONS = (functions.FloorDiv,)
REMAINDERS = (functions.Mod, functions.PythonMod)
MINIMUM, MAXIMUM, IDENTITY = functions.Min, functions.Max, functions.Identity
OUT_DTYPE = out_dtype  # runs an operator with a wider result
_GEMMS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "convolution")


def through_autograd(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Compiler,
    decompositions: Mapping[Any, Callable[..., Any]],
    generated: Collection[Any],
    rewrite_joint: Callable[[torch.fx.GraphModule], None],
    also_saved: Callable[..., list[torch.fx.Node]],
    rewrite_halves: Callable[[torch.fx.GraphModule, torch.fx.GraphModule, int], None],
    is_cached: bool = False,
) -> Callable[..., Any]:
    """Trace to ATen, split into forward and backward, and give each graph to `compiler`."""
    donated: list[int] = []

    def boxed(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        donated[:] = _take_donated_buffers() or donated
        if gradient_positions(graph):
            _mark_donated(graph, donated)
        with _disable_current_modes():
            run: Any = compiler(graph, inputs)
        if is_cached:
            return run
        run = as_backward_pass(gradient_positions(graph), run)
        run._boxed_call = True  # takes a list that it may clear, so saved tensors die early
        return run

    def trace(rewrite: Callable[[torch.fx.GraphModule], None]) -> Callable[..., Any]:
        return aot_autograd(
            fw_compiler=caching.serializable(boxed) if is_cached else boxed,
            bw_compiler=boxed,
            decompositions=dict(decompositions),
            partition_fn=partial(_partition, generated, rewrite, also_saved, rewrite_halves),
            keep_inference_input_mutations=True,
        )(module, example_inputs)

    def without_autocast(joint: torch.fx.GraphModule) -> None:
        _refuse_mixed_gemms(joint)
        rewrite_joint(joint)

    # Otherwise each gradient is first copied to be contiguous, though it mostly comes in the layout
    # of its output. It can be given that layout only if it has no gaps or overlaps.
    outputs = (
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    )
    dense = all(_is_fixed_and_dense(x) for x in outputs if isinstance(x, torch.Tensor))
    with (
        functorch_config.patch(guess_tangent_strides_as_outputs=dense),
        _declining_unknown_formulas(),
        _keeping_alphas(),
        lean_autograd.shortening_wrappers(),
    ):
        is_unset = functorch_config.backward_pass_autocast == "same_as_forward"
        if is_unset and torch._C._is_any_autocast_enabled():
            try:
                # As in eager, where autocast should surround only the forward pass.
                with functorch_config.patch(backward_pass_autocast="off"):
                    return trace(without_autocast)
            except RuntimeError as error:
                # A custom backward that mixes types works only when it is called under autocast.
                if type(error) is not RuntimeError:
                    raise
        return trace(rewrite_joint)


def _refuse_mixed_gemms(joint: torch.fx.GraphModule) -> None:
    """Eager's operators raise this error, and their fake ones do not."""
    for node in joint.graph.nodes:
        if str(node.target).removeprefix("aten.").removesuffix(".default") in _GEMMS:
            operands = (x.meta.get("val") for x in node.all_input_nodes)
            if len({x.dtype for x in operands if isinstance(x, torch.Tensor)}) > 1:
                raise RuntimeError(f"the operands of {node.target} differ in type")


def _declining_unknown_formulas() -> AbstractContextManager[Any]:
    """torch turns floats made of sizes into tensors, and skips a formula that it declines.

    But it crashes on an operation that it has no rule for, such as Python's `%`.
    """

    def decline(*_: Any) -> NoReturn:
        raise NotImplementedError

    rules = reference.TensorReferenceAnalysis
    missing: dict[str, Any] = {
        name: decline for name in interp.handlers().values() if not hasattr(rules, name)
    }
    return mock.patch.multiple(rules, create=True, **missing) if missing else nullcontext()


def _keeping_alphas() -> AbstractContextManager[Any]:
    """Where torch turns the float of `add(x, number, alpha=a)` into a tensor, it drops `alpha`.

    Called by its family's name, the operator is left alone, and the float becomes a constant.
    """
    tensorify = graph_compile.tensorify_python_scalars
    sums = torch.ops.aten.add.Tensor, torch.ops.aten.sub.Tensor

    def hiding(module: torch.fx.GraphModule, *args: Any) -> None:
        hidden = {n: n.target for n in module.graph.nodes if n.kwargs and n.target in sums}
        for node, op in hidden.items():
            graphs.retarget(node, family(op))
        try:
            tensorify(module, *args)
        finally:
            for node, op in hidden.items():
                if not node._erased:
                    graphs.retarget(node, op)

    return mock.patch.object(graph_compile, "tensorify_python_scalars", hiding)


def _take_donated_buffers() -> list[int]:
    """We check on each call who else holds them, so torch need not refuse `retain_graph`."""
    context = TracingContext.try_get()
    listed = (context and context.fw_metadata and context.fw_metadata.bw_donated_idxs) or []
    taken = list(listed)
    listed.clear()
    return taken


def _mark_donated(backward: torch.fx.GraphModule, positions: Collection[int]) -> None:
    """Those that share their memory with no other input."""
    sharers = defaultdict(list)
    for at, node in enumerate(backward.graph.find_nodes(op="placeholder")):
        if isinstance(value := node.meta.get("val"), FakeTensor) and value.layout is torch.strided:
            sharers[value.untyped_storage()._cdata].append((at, node))
    for (at, node), *others in sharers.values():
        node.meta["is_donated"] = at in positions and not others


def is_donated(placeholder: torch.fx.Node) -> bool:
    """Whether it is a tensor that the forward pass made only for this backward pass."""
    return placeholder.meta.get("is_donated", False)


def _is_fixed_and_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor._has_symbolic_sizes_strides:
        return False
    return is_non_overlapping_and_dense_or_false(tensor)


def has_a_format(tensor: torch.Tensor) -> bool:
    """Whether it is known to be contiguous or channels-last."""
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(is_contiguous_for_memory_format_or_false(tensor, memory_format=f) for f in formats)


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether it is known to be dense in that format."""
    formats = (torch.channels_last, torch.channels_last_3d)
    return any(is_contiguous_for_memory_format_or_false(tensor, memory_format=f) for f in formats)


def nearest_format(tensor: torch.Tensor) -> torch.memory_format:
    """Channels-last if its strides are in that order, as eager's kernels judge it."""
    return suggest_memory_format(tensor)


_PAD = torch.ops.aten.constant_pad_nd.default  # to our kernels, only a view with a mask


def _partition(
    generated: Collection[Any],
    rewrite: Callable[..., None],
    also_saved: Callable[..., Any],
    rewrite_halves: Callable[..., None],
    joint: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Min-cut, told that what we generate fuses: its own list is of what Inductor's graphs hold."""
    rewrite(joint)
    kinds = partitioners.get_default_op_list()
    for op in generated:
        kinds.fusible_ops.add(family(op))
        if op.is_view:
            kinds.view_ops.add(family(op))
        if op.is_view or torch.Tag.pointwise in op.tags or op is _PAD:
            kinds.recomputable_ops.add(family(op))
    choose = partitioners.choose_saved_values_set

    def choose_saved(graph: Any, nodes: Any, *args: Any, **kwargs: Any) -> Any:
        saved = choose(graph, nodes, *args, **kwargs)
        backward, is_forward = nodes.required_bw_nodes, nodes.is_required_fw
        return also_saved(joint, saved, backward, is_forward, _is_replayed)

    with mock.patch.multiple(
        partitioners, get_default_op_list=lambda: kinds, choose_saved_values_set=choose_saved
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)
    rewrite_halves(forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward


def has_version_check(saved: torch.fx.Node) -> bool:
    """Such saved tensors come first, and are the only ones whose number may change."""
    return not saved.meta.get("saved_tensor_with_no_vc_check", False)


def replace_saved(forward: torch.fx.GraphModule, returned: int, saved: list[torch.fx.Node]) -> None:
    """The first `returned` outputs stay. Some tensors with version checks may have gone."""
    output = forward.graph.output_node()
    gone = len(output.args[0]) - returned - len(saved)
    output.args = (type(output.args[0])([*output.args[0][:returned], *saved]),)
    if "desc" in output.meta:
        del output.meta["desc"][returned : returned + gone]
    forward.recompile()


def _is_replayed(draw: torch.fx.Node) -> bool:
    return isinstance(draw.target, Operator) and partitioners.must_recompute(draw)


def mutated_inputs() -> list[bool]:
    """Which inputs the forward graph that is being compiled overwrites."""
    context = TracingContext.try_get()
    metadata = context and context.fw_metadata
    return [info.mutates_data for info in metadata.input_info] if metadata else []


def torch_decompositions(extra: Sequence[Any], for_export: bool) -> dict[Any, Callable[..., Any]]:
    """AOTAutograd takes composite operators apart unasked, and listing them slows every start."""
    core = core_aten_decompositions if for_export else _core_aten_decompositions_post_autograd
    return {**core(), **get_decompositions(extra)}


def real_tensors() -> AbstractContextManager[Any]:
    """Suspends tracing, so that torch's functions compute."""
    return _disable_current_modes()


def sympy_of(value: Any) -> Any:
    """The sympy expression of a SymInt."""
    return value.node.expr


def traced_value(value: Any) -> int | None:
    """A SymInt's value in the call that was traced, unless it depends on data."""
    hint = value.node.hint
    return None if hint is None else int(hint)


def symbol_facts(value: Any, symbol: Any) -> tuple[int | None, int | None, list[Any]]:
    """A lower bound and an example of a symbol in `value`, and the remainders known to be zero."""
    shapes = value.node.shape_env
    bounds = shapes.var_to_range.get(symbol)
    low = int(bounds.lower) if bounds is not None and bounds.lower.is_Integer else None
    examples = getattr(shapes, "backed_var_to_val", None)
    example = (shapes.var_to_val if examples is None else examples).get(symbol)
    hint = int(example) if example is not None and example.is_Integer else None
    return low, hint, [*shapes.divisible, *_zero_remainders(shapes, symbol)]


def _zero_remainders(shapes: Any, symbol: Any) -> Iterator[Any]:
    """What a reshape leaves behind when k divides s: a guard such as `n*s == k*n*(s // k)`."""
    for equality in (guard.expr for guard in shapes.guards if guard.expr.is_Equality):
        for quotient in equality.atoms(functions.FloorDiv):
            dividend, divisor = quotient.args
            if dividend != symbol or not divisor.is_Integer:
                continue
            factor = (equality.lhs - equality.rhs).coeff(quotient)
            rest = equality.lhs - equality.rhs - factor * (quotient - symbol / divisor)
            if factor.is_nonzero and rest.expand() == 0:
                yield sympy.Mod(symbol, divisor, evaluate=False)


def family(op: Any) -> Any:
    """`aten.add` for `aten.add.Tensor`."""
    return getattr(op, "_overloadpacket", op)


def writes_arguments(op: Any) -> bool:
    return isinstance(op, Operator) and op._schema.is_mutable


def all_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """In the order of the schema, with its defaults."""
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def returns_nothing(op: Any) -> bool:
    return isinstance(op, Operator) and not op._schema.returns


def current_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def cuda_device_switch() -> tuple[Callable[[int], int], Callable[[int], int]]:
    """Functions that enter a CUDA device and that go back to one. Each returns the device before.

    Going back makes no context on a device that has none, and only entering undoes that.
    """
    return torch._C._cuda_exchangeDevice, torch._C._cuda_maybeExchangeDevice


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
    """`empty_strided` without the dispatcher. On CUDA it uses the current device."""
    guards = torch._C._dynamo.guards
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu


def viewer() -> Callable[..., torch.Tensor]:
    """`as_strided` with a relative offset, and without the dispatcher."""
    return torch._C._dynamo.guards._reinterpret_tensor


def direct(op: Any) -> Callable[..., Any]:
    """The quickest way to call an operator from Python."""
    for name in ("mm", "addmm", "bmm", "baddbmm", "convolution"):
        if op is getattr(torch.ops.aten, name).default:
            return getattr(torch, name)  # its binding does not box the arguments
    return op._op if type(op) is Operator else op


def user_counter(storage: torch.UntypedStorage) -> Callable[[], int]:
    """Counts the tensors and other C++ objects that hold a storage, which must outlive it."""
    return partial(torch._C._storage_Use_Count, storage._cdata)


def storage_users(storage: torch.UntypedStorage) -> int:
    return user_counter(storage)()


def fake_result(op: Any, args: Any, kwargs: Any) -> Any:
    """What an operator returns for fake arguments of the graph that is being compiled."""
    with torch._guards.detect_fake_mode(args):
        return op(*args, **kwargs)


def makes_sizes(node: torch.fx.Node) -> bool:
    """Whether a node's result has sizes or an offset that are known only once it has run."""
    return bool(node.meta.get("unbacked_bindings"))


def views_of_mutated_inputs(graph: torch.fx.Graph) -> dict[int, tuple[torch.fx.Node, Any]]:
    """For such outputs of a forward graph, by position: the input, and its new value."""
    placeholders = graph.find_nodes(op="placeholder")
    context = TracingContext.try_get()
    metadata = context and context.fw_metadata
    if not metadata or any(node.name.startswith("tangents") for node in placeholders):
        return {}
    if metadata.tokens or len(metadata.input_info) != len(placeholders):
        return {}  # the graph's signature is not the one that the metadata describes
    if any(hasattr(kind, "attrs") for kind in metadata.subclass_fw_graph_out_meta):
        return {}  # a tensor subclass takes several positions
    outputs = enumerate(metadata.output_info, start=metadata.num_mutated_inp_runtime_indices)
    # A new value is copied back either in the graph, or afterwards from a leading output.
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    afterwards = (placeholders[at] for at in metadata.mutated_inp_runtime_indices)
    new = dict(zip(afterwards, graph.output_node().args[0], strict=False))
    new |= {copy.args[0]: copy.args[1] for copy in copies}
    return {
        position: (placeholders[info.base_idx], new.get(placeholders[info.base_idx]))
        for position, info in outputs
        if info.output_type.name in ("alias_of_input", "is_input")
        and metadata.input_info[info.base_idx].mutates_data
    }


def gradient_positions(graph: torch.fx.GraphModule) -> list[int]:
    """Among the inputs. Only a backward pass has any."""
    inputs = graph.graph.find_nodes(op="placeholder")
    return [at for at, node in enumerate(inputs) if node.name.startswith("tangents")]


def as_backward_pass(gradients: list[int], run: Callable[..., Any]) -> Any:
    """Autograd may pass a gradient whose values are not in its memory, as `sgn`'s zeros are not.

    It also leaves autocast on, if `backward` is called inside it and the forward pass was not.
    """

    def backward(args: list[Any]) -> Any:
        if autograd.dual_level() >= 0:
            _refuse_tangents([args[at] for at in gradients])
        for at in gradients:
            if isinstance(args[at], torch.Tensor):
                args[at] = autograd.materialized(args[at])
        if not torch._C._is_any_autocast_enabled():
            return run(args)
        with torch._C._DisableAutocast():
            return run(args)

    return backward if gradients else run


def _refuse_tangents(gradients: Sequence[Any]) -> None:
    tensors = (x for x in gradients if isinstance(x, torch.Tensor))
    if any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise SpotweldError(
            "a compiled backward pass got a gradient with a tangent, which it would lose: run the"
            " forward pass with torch.compiler.set_stance('force_eager')"
        )


def same_kind_as(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A fast test that its arguments have these tensors' types, devices, sizes and strides."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
