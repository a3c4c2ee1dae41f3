"""Fusion, and FusionDefinition, which defines one in a `with` block and then runs it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from spotweld.fusion import declarations, ops, schedule
from spotweld.fusion.container import FusionGuard, IrContainer, active_fusion
from spotweld.fusion.datatypes import DataType
from spotweld.fusion.errors import FailedAssertion, FusionError
from spotweld.fusion.executor_cache import FusionExecutorCache
from spotweld.fusion.kernel_executor import KernelExecutor
from spotweld.fusion.nvfuser_direct_version import version
from spotweld.fusion.offline import declared_kernel_text
from spotweld.fusion.parameters import CompileParams, HeuristicParams
from spotweld.fusion.pytorch_utils import torch_dtype_to_nvfuser_dtype
from spotweld.fusion.script import input_source, math_text, repro_script, translate_fusion
from spotweld.fusion.specialization import Definition
from spotweld.fusion.steering import Steering
from spotweld.fusion.validation import validated
from spotweld.fusion.values import TensorView, Val


class Fusion(IrContainer):
    def print_math(self, from_outputs_only: bool = True) -> str:
        return math_text(self, from_outputs_only)

    def print_kernel(self, compile_params: CompileParams | None = None) -> str:
        """The CUDA text for inputs as they are declared, with 1024 for each symbolic size."""
        return declared_kernel_text(self, compile_params)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fusion):
            return NotImplemented
        return translate_fusion(self) == translate_fusion(other)


class FusionDefinition:
    ops, sched = ops, schedule
    fec: FusionExecutorCache  # exists from the first `execute`
    ke: KernelExecutor  # exists from the first `manual_execute`

    def __init__(self) -> None:
        self._fusion: Fusion | None = None
        self._guard: FusionGuard | None = None
        self._saved_inputs: list[str] | None = None

    @property
    def fusion(self) -> Any:
        return self.fec.fusion() if hasattr(self, "fec") else self._fusion

    def __enter__(self) -> FusionDefinition:
        if self._guard is not None:
            raise FusionError("this FusionDefinition is being defined already")
        for executor in ("fec", "ke"):  # they would run the fusion that is being replaced
            vars(self).pop(executor, None)
        self._fusion, self._saved_inputs = Fusion(), None
        self._guard = FusionGuard(self._fusion)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._guard is not None:
            self._guard._holds, self._guard = False, None

    def __repr__(self) -> str:
        return translate_fusion(self.fusion or Fusion())

    # Defining

    def _open(self, user: str) -> IrContainer:
        if (fusion := active_fusion(user)) is not self.fusion:
            raise FusionError(f"{user} needs this definition's fusion to be active, not another")
        return fusion

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """An input. The arguments are those of the module's `define_tensor`."""
        fusion = self._open("define_tensor")
        fusion.add_input(tensor := declarations.define_tensor(*args, **kwargs))
        return tensor

    def define_scalar(self, value: Any = None, dtype: DataType | None = None) -> Val:
        """A constant or, with no value, an input."""
        fusion = self._open("define_scalar")
        if (scalar := declarations.define_scalar(value, dtype)).is_symbolic():
            fusion.add_input(scalar)
        return scalar

    def define_vector(
        self, size: int | Sequence[int | Val], dtype: DataType = DataType.Int
    ) -> list[Val]:
        """This many inputs or, for a list, its scalars, with a constant for each integer."""
        if isinstance(size, list | tuple):
            declarations.integers(
                [n for n in size if not isinstance(n, Val)], "define_vector: size", -1
            )
            return [n if isinstance(n, Val) else self.define_scalar(n, dtype) for n in size]
        if type(size) is not int or size < 0:
            raise FusionError(f"define_vector: size must be an integer of at least 0, not {size!r}")
        return [self.define_scalar(dtype) for _ in range(size)]

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        if not isinstance(tensor, torch.Tensor):
            raise FusionError(f"from_pytorch: tensor must be a tensor, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided:
            raise FusionError(f"from_pytorch: tensor must be strided, not {tensor.layout}")
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=torch_dtype_to_nvfuser_dtype(tensor.dtype),
            static_sizes=static_sizes,
            is_cpu=tensor.is_cpu and not tensor.dim(),
        )

    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        """With `alias_input`, the output overwrites that input and is not returned."""
        self._open("add_output").add_output(output, alias_input)

    def validate_definition(self) -> tuple[bool, str | None]:
        if self.fusion is None:
            return False, "the fusion does not exist: define it in `with FusionDefinition() as fd:`"
        if not self.fusion.outputs():
            return False, "the fusion is empty: it needs a call of add_output"
        return True, None

    def _defined(self) -> Fusion:
        is_valid, problem = self.validate_definition()
        if not is_valid:
            raise NotImplementedError(problem)
        return self.fusion

    # Running

    def _executor_cache(self) -> FusionExecutorCache:
        if not hasattr(self, "fec"):
            if hasattr(self, "ke"):
                raise FailedAssertion("execute cannot follow manual_execute on one definition")
            self.fec = FusionExecutorCache(self._defined())
        return self.fec

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Any = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        programs = (self.fec if hasattr(self, "fec") else self._executor_cache())._programs
        if save_repro_inputs:
            self._saved_inputs = self._sources(inputs)
        return programs.execute(inputs, device, _enable_options, _disable_options)

    def manual_execute(
        self, inputs: Sequence[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[torch.Tensor]:
        """Runs with these parameters, or else with those that `sched.schedule` applied."""
        if hasattr(self, "fec"):
            raise FailedAssertion("manual_execute cannot follow execute on one definition")
        if not hasattr(self, "ke"):
            fusion, self.ke = self._defined(), KernelExecutor()
            self.ke.compile(fusion)
        params = self.fusion._schedule if heuristic_params is None else heuristic_params
        return self.ke._under(Steering.of(params)).execute(inputs, params and params.cparams.device)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Any = None,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """Executes, and raises unless the outputs match the reference, by default torch's."""
        run = partial(self.execute, inputs, device=device, **kwargs)
        return validated(self._defined(), run, inputs, reference_outputs, device)

    def manual_validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        run = partial(self.manual_execute, inputs)
        return validated(self._defined(), run, inputs, reference_outputs)

    # Reproducing

    def _sources(self, inputs: Sequence[Any]) -> list[str]:
        return list(map(input_source, Definition(self._defined()).checked(inputs)))

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A program that defines this fusion, and runs it on random inputs like these."""
        sources = None if inputs is None else self._sources(inputs)
        return repro_script(self._defined(), sources, version())

    def last_repro_script(self) -> str:
        if self._saved_inputs is None:
            raise FailedAssertion(
                "last_repro_script needs a call of execute(save_repro_inputs=True)"
            )
        return repro_script(self._defined(), self._saved_inputs, version())
