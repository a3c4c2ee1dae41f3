"""`spotweld.load`: a package as a Python callable. It uses torch only if that is imported."""

from __future__ import annotations

import ctypes
import functools
import math
import numbers
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from spotweld.aot import arrays, structure
from spotweld.aot.arrays import CPU, CUDA, Array, Borrowed, strides_in
from spotweld.aot.folders import Folder
from spotweld.aot.interface import DTYPES, Settings, Tensor, library_of
from spotweld.errors import InputError, SpotweldError

Record = Mapping[str, Any]
_NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def load(
    path: str | os.PathLike[str],
    *,
    gpu: int = 0,
    cuda_graphs: bool = False,
    threads: int | None = None,
    blas: str | os.PathLike[str] | None = None,
) -> Package:
    """Opens a package that `spotweld.export` wrote. It holds native code: trust it like a program.

    `cuda_graphs` replays a CUDA graph when a call's shapes and buffers come again. `threads` are
    those of each call on the CPU, and `blas` is a CBLAS library to use there.
    """
    settings = Settings(gpu, bool(cuda_graphs), threads or 0, os.fsencode(blas) if blas else None)
    return Package(Folder(path), settings)


def _name_of(record: Record) -> str:
    return record.get("name", "forward")


def entry_records(manifest: Record) -> dict[str, Record]:
    return {_name_of(record): record for record in (manifest, *manifest.get("more_entries", ()))}


class _Handle:
    """The C interface's model. Arrays in its memory keep it alive."""

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self.pointer = ctypes.c_void_p()
        self.library = library_of(folder)
        is_gpu = folder.manifest["target"]["device"] == "cuda"
        self.device = (CUDA, settings.gpu) if is_gpu else (CPU, 0)
        self.library.spotweld_create(os.fsencode(folder.path), settings, self.pointer)
        self.records = entry_records(folder.manifest)
        self.pointers = {name: ctypes.c_void_p(self.pointer.value) for name in self.records}
        for name in list(self.records)[1:]:
            self.library.spotweld_entry(self.pointer, name.encode(), self.pointers[name])

    def free(self, data: ctypes.c_void_p) -> None:
        if self.pointer:
            self.library.spotweld_free(self.pointer, data)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self.pointer and not is_finalizing():  # another thread may still be in a call
            pointer, self.pointer = self.pointer, ctypes.c_void_p()
            self.library.spotweld_destroy(pointer)


class _State:
    """The C interface's session. A call keeps it alive, even if another thread closes it."""

    def __init__(self, handle: _Handle) -> None:
        self.handle, self.pointer = handle, ctypes.c_void_p()
        handle.library.spotweld_create_session(handle.pointer, self.pointer)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self.pointer and not is_finalizing():
            self.handle.library.spotweld_destroy_session(self.pointer)


class Entry:
    """An entry point: call it like the module. `inputs` and `outputs` are from the manifest."""

    def __init__(self, handle: _Handle, record: Record, states: list[_State] | None) -> None:
        """In a session, `states` holds one until the session is closed."""
        self._handle, self._record, self._states = handle, record, states
        self.inputs, self.outputs = record["inputs"], record["outputs"]
        self.device, self.needs_session = (
            _device_name(handle.device),
            record.get("needs_session", False),
        )
        self._is_sized_late = any(own.get("is_sized_by_data") for own in self.outputs)
        self._written = [at for at, own in enumerate(self.inputs) if own.get("is_overwritten")]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = structure.bind(self._record["arguments"], args, kwargs)
        results = self.run([given.tensors[at] for at in range(len(given.tensors))])
        return structure.assemble(self._record["results"], results, iter(given.caches))

    def __getitem__(self, name: str) -> Entry:
        """Another entry point of the same package, in the same session."""
        if name not in (records := self._handle.records):
            raise InputError(f"the model has no entry point {name!r}, only {', '.join(records)}")
        return Entry(self._handle, records[name], self._states)

    def _state(self) -> _State:
        if state := next(iter(self._states or ()), None):
            return state
        raise InputError("the session is closed")

    def run(self, values: Sequence[Any]) -> list[Any]:
        """Like a call, but from a list in the order of `inputs` to one in that of `outputs`."""
        if len(values) != len(self.inputs):
            raise InputError(f"the model has {len(self.inputs)} inputs, not {len(values)}")
        library, torch = self._handle.library, sys.modules.get("torch")
        pointer = self._handle.pointers[_name_of(self._record)]
        if self._states is not None:
            state = self._state()
            run = functools.partial(library.spotweld_run_session, pointer, state.pointer)
        elif self.needs_session:
            raise InputError(
                f"{_name_of(self._record)!r} has state or draws random numbers, so it must be"
                " called in a session: create one with package.session()"
            )
        else:
            run = functools.partial(library.spotweld_run, pointer)
        if torch and values and not any(isinstance(value, torch.Tensor) for value in values):
            torch = None
        inputs, outputs = (Tensor * len(values))(), (Tensor * len(self.outputs))()
        held = [
            self._input(value, record) for value, record in zip(values, self.inputs, strict=True)
        ]
        for at in self._written:
            self._check_writable(at, values[at], held)
        for (_, laid_out), tensor in zip(held, inputs, strict=True):
            laid_out.fill(tensor)
        library.spotweld_output_shapes(pointer, inputs, len(inputs), outputs, len(outputs))
        wants_numpy = self.device == "cpu" and all(_is_numpy(value) for value in values)
        results = [
            self._output(record, tensor, torch, wants_numpy)
            for record, tensor in zip(self.outputs, outputs, strict=True)
        ]
        stream = None
        if torch and self.device != "cpu":
            stream = torch.cuda.current_stream(self._handle.device[1]).cuda_stream
        is_foreign = not (torch and all(isinstance(value, torch.Tensor) for value in values))
        if is_foreign and stream:
            library.spotweld_synchronize(pointer, None)  # DLPack readied them for that stream
        try:
            run(inputs, len(inputs), outputs, len(outputs), stream)
        except SpotweldError as error:
            if not isinstance(error, InputError):  # some kernels may have run
                self._count_writes(values)
            raise
        if is_foreign:
            library.spotweld_synchronize(pointer, stream)
        for at in self._written:
            _copy_back(*held[at])
        self._count_writes(values)
        if self._is_sized_late:
            results = list(map(_cut_to_size, results, outputs, self.outputs))
        return results

    def _check_device(self, own: Borrowed, title: str) -> None:
        if own.device != self._handle.device:
            raise InputError(
                f"{title} must be on {self.device}, but is on {_device_name(own.device)}"
            )

    def _input(self, value: Any, record: Record) -> tuple[Borrowed, Borrowed]:
        """As it is, and in the order that the package reads."""
        title = f"input {record['name']!r}"
        own = _borrowed(value, title)
        self._check_device(own, title)
        has_rank = len(own.shape) == len(record["order"])  # if not, the library says so
        return own, _in_order(own, record["order"], title) if has_rank else own

    def _check_writable(self, at: int, value: Any, held: list[tuple[Borrowed, Borrowed]]) -> None:
        title, (own, laid_out) = f"input {self.inputs[at]['name']!r}", held[at]
        if not own.is_writable:
            raise InputError(f"{title} is overwritten, but is read-only")
        if _is_torch(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise InputError(
                f"{title} is overwritten, but requires a gradient, and a package has no backward"
                " pass: call it under torch.no_grad()"
            )
        if laid_out is not own and own.overlaps_itself():
            raise InputError(f"{title} is written, and so its elements must not overlap each other")
        for place, (other, its_copy) in enumerate(held):
            is_hidden = laid_out is not own or its_copy is not other  # from the library's own check
            if is_hidden and place != at and own.overlaps(other):
                name = self.inputs[place]["name"]
                raise InputError(f"{title} is written, and so must not overlap input {name!r}")

    def _count_writes(self, values: Sequence[Any]) -> None:
        """Autograd then refuses a backward pass that needs the old values."""
        for at in self._written:
            if _is_torch(values[at]):
                sys.modules["torch"].autograd.graph.increment_version(values[at])

    def _output(self, record: Record, tensor: Tensor, torch: Any, wants_numpy: bool) -> Any:
        shape, dtype, order = tuple(tensor.shape[: tensor.rank]), record["dtype"], record["order"]
        if torch:
            kind = {"dtype": getattr(torch, dtype), "device": self.device}
            result = torch.empty_strided(shape, strides_in(order, shape), **kind)
            tensor.data = result.data_ptr()
        elif wants_numpy and dtype not in _NOT_IN_NUMPY:
            import numpy as np

            memory = np.empty(math.prod(shape), dtype)
            strides = [step * memory.itemsize for step in strides_in(order, shape)]
            result, tensor.data = np.ndarray(shape, dtype, memory, 0, strides), memory.ctypes.data
        else:
            result = Array(self._handle, dtype, shape, order)
            tensor.data = result._tensor.data
        return result


class Package(Entry):
    """A loaded package, which stands for its first entry point. `entries` are their names."""

    def __init__(self, folder: Folder, settings: Settings) -> None:
        manifest = folder.manifest
        super().__init__(_Handle(folder, settings), manifest, None)
        self.path, self.entries = folder.path, list(self._handle.records)
        self.weights, self.state = manifest["weights"], manifest.get("state", [])
        self._unused = set(manifest["unused_weights"])

    def __repr__(self) -> str:
        return f"<spotweld package {self.path} on {self.device}>"

    def session(self, seed: int | None = None) -> Session:
        """A new copy of the state. Without a seed, its random numbers get one from the system."""
        if self._record["format"] < 2:
            raise InputError("a package of format 1 has no sessions: call it directly")
        session = Session(self._handle, self._record)
        if seed is not None:
            session.seed(seed)
        return session

    def replace_weights(self, weights: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Takes some or all weights by their names, as in a `state_dict`, or a safetensors file.

        Calls go on meanwhile, and each uses only the old weights or only the new.
        """
        library, pointer = self._handle.library, self._handle.pointer
        if isinstance(weights, str | os.PathLike):
            library.spotweld_load_weights(pointer, os.fsencode(weights))
            return
        names = [name for name in weights if name not in self._unused]
        held, tensors = [], (Tensor * len(names))()
        for name, tensor in zip(names, tensors, strict=True):
            own = _borrowed(weights[name], f"weight {name!r}")
            if own.device != (CPU, 0):
                self._check_device(own, f"weight {name!r}")
            held.append(_in_order(own, range(len(own.shape)), f"weight {name!r}"))
            held[-1].fill(tensor)
        if any(own.device[0] == CUDA for own in held):
            library.spotweld_synchronize(pointer, None)
            if on_gpu := [own for own in held if own.device[0] == CUDA and _is_torch(own.owner)]:
                sys.modules["torch"].cuda.current_stream(on_gpu[0].device[1]).synchronize()
        texts = (ctypes.c_char_p * len(names))(*(str(name).encode() for name in names))
        library.spotweld_replace_weights(pointer, texts, tensors, len(names))


class Session(Entry):
    """One copy of a package's state. Call it, or `session[name]`, as you would the package."""

    def __init__(self, handle: _Handle, manifest: Record) -> None:
        super().__init__(handle, manifest, [_State(handle)])

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees its memory, once the calls in progress have ended."""
        if self._states:
            self._states.clear()

    def reset(self) -> None:
        """Returns to the state that was exported. The random numbers carry on."""
        state = self._state()
        self._handle.library.spotweld_reset_session(state.pointer)

    def seed(self, seed: int) -> None:
        if not (isinstance(seed, numbers.Integral) and -(2**63) <= int(seed) < 2**64):
            raise InputError(f"a seed must be an integer of at most 64 bits, not {seed!r}")
        state = self._state()
        self._handle.library.spotweld_seed_session(state.pointer, int(seed))

    def copy(self) -> Session:
        """A new session that goes on from here, with the same random numbers."""
        state, twin = self._state(), Session(self._handle, self._record)
        self._handle.library.spotweld_copy_session(twin._state().pointer, state.pointer)
        return twin

    __copy__ = copy

    def read(self, name: str) -> Array:
        """A copy of one tensor of the state, for any library's `from_dlpack`."""
        state = self._state()
        record = next((own for own in self._record["state"] if own["name"] == name), None)
        if record is None:
            raise InputError(f"the model has no state {name!r}")
        made = Array(self._handle, record["dtype"], tuple(record["shape"]), record["order"])
        to = made._tensor
        self._handle.library.spotweld_read_state(state.pointer, name.encode(), to.data, to.bytes)
        return made


def _cut_to_size(result: Any, tensor: Tensor, record: Record) -> Any:
    """It had room for the largest shape, and its elements lie at the start."""
    shape = tuple(tensor.shape[: tensor.rank])
    strides = strides_in(record["order"], shape)
    if isinstance(result, Array):
        result.set_shape(shape)
        return result
    if _is_torch(result):
        return result.as_strided(shape, strides)
    steps = [step * result.itemsize for step in strides]
    return type(result)(shape, result.dtype, result.base, 0, steps)


def _device_name(device: tuple[int, int]) -> str:
    return {CPU: "cpu", CUDA: f"cuda:{device[1]}"}.get(device[0], "another kind of device")


def _is_numpy(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _borrowed(value: Any, title: str) -> Borrowed:
    if not _is_torch(value):
        return arrays.borrow(value, title)
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in DTYPES or value.layout is not sys.modules["torch"].strided or value.is_nested:
        raise InputError(f"{title} is {dtype} and {value.layout}, which no package takes")
    device = (CUDA, value.get_device()) if value.is_cuda else (CPU if value.is_cpu else 0, 0)
    return Borrowed(value, value.data_ptr(), device, dtype, value.shape, value.stride())


def _in_order(own: Borrowed, order: Sequence[int], title: str) -> Borrowed:
    if own.has_order(order) and not (_is_torch(own.owner) and own.owner.is_neg()):
        return own
    strides = strides_in(order, own.shape)
    if _is_torch(own.owner):
        return _borrowed(
            own.owner.new_empty_strided(own.shape, strides).copy_(own.owner.detach()), title
        )
    if own.device[0] != CPU:
        raise InputError(f"{title} must have the strides {strides}, but has {tuple(own.strides)}")
    return own.reordered(order)


def _copy_back(own: Borrowed, laid_out: Borrowed) -> None:
    if laid_out is own:
        return
    if _is_torch(own.owner):
        own.owner.detach().copy_(laid_out.owner)
    else:
        own.on_the_host()[...] = laid_out.on_the_host()
