"""Hands a Plan to the engine, with the records that native/torch_run.h reads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.errors import SpotweldError
from spotweld.ir.graph import Binding, CallKind, Operand
from spotweld.ir.index import Expr
from spotweld.ir.plan import Buffer, Invoke, Launch, Plan, Step, View, Work, buffer_of, buffers_used
from spotweld.native.loading import engine
from spotweld.ops import triton_launch
from spotweld.ops.gemm import Gemm
from spotweld.options import Options
from spotweld.runtime import alignment, pool
from spotweld.runtime.cpu_gemm import own_gemm
from spotweld.runtime.devices import memory_of
from spotweld.runtime.encoding import LARGEST_PACKED, Encoding, Kind
from spotweld.runtime.launcher import Launcher
from spotweld.torch_shim import running
from spotweld.torch_shim.dtypes import TORCH_DTYPES

Template = tuple[int, Any, tuple[Any, ...]]
_HOOKS_SHIFT, _THREADS_SHIFT = 7, 8  # in the settings, above the bits of the GEMMs' precision


class _Part(IntEnum):
    OBJECT = 0
    SIZE = 1
    SLOT = 2
    VIEW = 3
    LIST = 4
    TUPLE = 5


def gpu_of(step: Step) -> str | None:
    """The GPU that must be the current one for a step."""
    if isinstance(step, Invoke):
        is_launched = is_gpu_gemm(step) or _is_user_kernel(step)
        return buffer_of(step.operands[0]).device if is_launched else None
    return next((b.device for b in buffers_used(step) if b.device.startswith("cuda")), None)


def is_gpu_gemm(step: Work) -> bool:
    """The engine gives these to cuBLASLt itself."""
    is_gemm = isinstance(step, Invoke) and isinstance(step.call.target, Gemm)
    return is_gemm and buffers_used(step)[0].device != "cpu"


def _is_user_kernel(step: Step) -> bool:
    """The engine launches these itself, once Triton has."""
    if not (isinstance(step, Invoke) and isinstance(step.call.target, triton_launch.TritonLaunch)):
        return False
    tensors = (buffer_of(step.operands[x.position]) for x in step.call.args[0])
    return all(tensor.device == f"cuda:{step.call.target.gpu}" for tensor in tensors)


def native_program(
    plan: Plan, launchers: Mapping[int, Launcher], options: Options
) -> Callable[..., list[Any]]:
    """A function of a list of inputs, which it clears, and perhaps one of tensors for the outputs.

    `launchers` go by the `id` of their steps. The plan may use one GPU at most.
    """
    return engine().program(_Recorder(plan, launchers, options).record())


def reader_of(binding: Binding) -> Callable[[Any], int]:
    read: Callable[[Any], int] = int
    if binding.source == "offset":
        read = torch.Tensor.storage_offset
    elif binding.source != "value":
        read = operator.methodcaller(binding.source, binding.dim)
    return read if binding.divisor == 1 else lambda value: read(value) // binding.divisor


def _check_memory(tensor: torch.Tensor) -> None:
    if tensor.numel():
        raise SpotweldError(
            f"an input of shape {tuple(tensor.shape)} has no memory: was its storage freed?"
        )


def _into(function: Callable[..., torch.Tensor], out: torch.Tensor, *args: Any, **kw: Any) -> None:
    out.copy_(function(*args, **kw))


def _allocate_on(device: torch.device, shape: Any, strides: Any, dtype: Any) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _joined(readers: list[Callable[[], int]]) -> int:
    return sum([read() for read in readers])


def _hook_settings() -> int:
    return triton_launch.has_launch_hooks() << _HOOKS_SHIFT


def _thread_settings() -> int:
    return torch.get_num_threads() << _THREADS_SHIFT


class _Recorder:
    def __init__(self, plan: Plan, launchers: Mapping[int, Launcher], options: Options) -> None:
        self.plan, self.launchers, self.options = plan, launchers, options
        self.encoding = Encoding(plan, is_gpu_gemm)
        self.inputs = {received.buffer for received in plan.inputs}
        self.device = torch.device(next(filter(None, map(gpu_of, plan.work)), "cpu"))

    def record(self) -> SimpleNamespace:
        plan, encoding, on_gpu = self.plan, self.encoding, self.device.type == "cuda"
        enter, restore = torch_shim.cuda_device_switch() if on_gpu else (None, None)
        record = SimpleNamespace(
            memory=memory_of(self.device),
            device=self.device.index if on_gpu else -1,
            has_streams=self.options.streams.extra > 0,
            enter_device=enter,
            restore_device=restore,
            settings=self._settings(),
            view=torch_shim.viewer(),
            retype=torch.Tensor.view,
            check_memory=_check_memory,
            inputs=[(encoding.slot(r.buffer), r.path) for r in plan.inputs],
            symbols=[
                (encoding.slot(r.buffer), reader_of(b)) for r in plan.inputs for b in r.bindings
            ],
            calls=[self._call(kind, step) for kind, step, _ in encoding.steps],
            outputs=self._template(list(plan.outputs)),
        )
        allocated = encoding.allocated
        record.slots = [self._slot(buffer, buffer in allocated) for buffer in encoding.slots]
        packable = {b for b in allocated - self._escaping() if b.device == str(self.device)}
        # An arena for one temporary would save nothing.
        pooled = self.options.memory.pool if len(packable) > 1 else "none"
        record.code = encoding.code(packable, LARGEST_PACKED[pooled])
        if not on_gpu and self.options.cpu.pool_mb and pooled != "none":
            record.memory = memory_of(
                self.device, pool.shared_pool(self.options.cpu.pool_mb).allocate
            )
        return record

    def _escaping(self) -> set[Buffer]:
        """What the caller gets, or a call that might keep it."""
        calls = (s for s in self.plan.steps if isinstance(s, Invoke))
        kept = [x for s in calls if s.call.kind is not CallKind.LIBRARY for x in s.operands]
        return {*self.plan.returned, *map(buffer_of, kept)}

    def _settings(self) -> Callable[[], int] | None:
        """What the choice of kernels depends on, besides sizes and alignments."""
        multiplies = any(kind is Kind.MATMUL for kind, _, _ in self.encoding.steps)
        on_cpu = any(isinstance(step, Launch) and step.device == "cpu" for step in self.plan.steps)
        needs = {
            running.matmul_precision: multiplies,
            _thread_settings: on_cpu,
            _hook_settings: any(map(_is_user_kernel, self.plan.steps)),
        }
        readers = [read for read, is_needed in needs.items() if is_needed]
        return partial(_joined, readers) if len(readers) > 1 else next(iter(readers), None)

    def _slot(self, buffer: Buffer, is_allocated: bool) -> tuple[Any, ...]:
        allocate, layout = None, (self._template(None),) * 2
        if is_allocated:
            device = torch.device(buffer.device)
            allocate = pool.allocator_for(buffer, self.options) or torch_shim.allocator(device)
            if device.type == "cuda" and device != self.device:
                allocate = partial(_allocate_on, device)
            layout = self._template(buffer.shape), self._template(buffer.strides)
        dtype, is_addressed = TORCH_DTYPES.get(buffer.dtype), buffer in self.encoding.addressed
        return allocate, dtype, *layout, buffer.dtype.size, is_addressed

    def _call(self, kind: Kind, step: Step) -> tuple[Any, ...] | None:
        slot = self.encoding.slot
        if isinstance(step, Launch):
            launcher = self.launchers[id(step)]
            sizes = self._template(tuple(symbol.expr for symbol in launcher.symbols))
            return launcher.choose, sizes, (), self._template(()), (), (), (), ()
        if not isinstance(step, Invoke):
            return None
        call = step.call
        own = own_gemm(step, self.options) if kind is Kind.CALL else None
        function = own or torch_shim.direct(call.target)
        if alignment.may_fault(step, self.inputs):
            function = partial(alignment.call_aligned, function)
        args = tuple(call.args)
        results = [(slot(result.buffer), result.path) for result in step.results]
        if kind is Kind.MATMUL:  # for the sizes at which the library has nothing
            out = step.operands[-1] if step.overwrites else step.results[0].buffer
            function, args, results = partial(_into, function), (out, *args), []
        names, values = [name for name, _ in call.kwargs], [value for _, value in call.kwargs]
        operands = step.operands if call.kind is not CallKind.LIBRARY else ()
        templates = [self._template(each, step.operands) for each in (args, values)]
        disturbed = [slot(buffer_of(operand)) for operand in operands]
        is_direct = _is_user_kernel(step) and gpu_of(step) == str(self.device)
        words = self.encoding.user_kernel(step) if is_direct else ((), ())
        return function, templates[0], names, templates[1], results, disturbed, *words

    def _template(self, value: Any, operands: tuple[Buffer | View, ...] = ()) -> Template:
        if isinstance(value, Operand):
            value = operands[value.position]
        if isinstance(value, Buffer):
            return _Part.SLOT, self.encoding.slot(value), ()
        if isinstance(value, View):
            offset = _Part.SIZE, self.encoding.size(value.offset), ()
            layout = self._template(value.shape), self._template(value.strides), offset
            return _Part.VIEW, self.encoding.slot(value.buffer), layout
        if isinstance(value, Expr):
            if value.constant is not None:
                return _Part.OBJECT, value.constant, ()
            return _Part.SIZE, self.encoding.size(value), ()
        if not isinstance(value, list | tuple):
            return _Part.OBJECT, value, ()
        items = tuple(self._template(item, operands) for item in value)
        if isinstance(value, list):
            return _Part.LIST, None, items
        if all(item[0] is _Part.OBJECT for item in items):
            return _Part.OBJECT, tuple(item[1] for item in items), ()
        return _Part.TUPLE, None, items
