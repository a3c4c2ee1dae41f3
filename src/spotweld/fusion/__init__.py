"""nvFuser's explicit Python API, on GPUs and CPUs. docs/fusion.md is its manual."""

from spotweld.fusion import multidevice, ops, pytorch_utils, schedule
from spotweld.fusion.container import FusionGuard
from spotweld.fusion.datatypes import DataType
from spotweld.fusion.declarations import compute_tensor_descriptor, define_scalar, define_tensor
from spotweld.fusion.definition import Fusion, FusionDefinition
from spotweld.fusion.domains import IterDomain
from spotweld.fusion.errors import FusionError, NotSupported
from spotweld.fusion.executor_cache import FusionExecutorCache
from spotweld.fusion.kernel_executor import KernelExecutor
from spotweld.fusion.lru import LRUCache, LruFusionCache
from spotweld.fusion.multidevice import (
    CommunicatorBackend,
    DeviceMesh,
    Sharding,
    execute_with_dtensors,
)
from spotweld.fusion.nvfuser_direct_version import __getattr__, version  # noqa: F401
from spotweld.fusion.parameters import (
    CacheOp,
    CompileParams,
    HeuristicParams,
    LaunchParams,
    LoadStoreOpType,
    MatmulParams,
    MemoryType,
    ParallelType,
    PointwiseParams,
    ReductionParams,
    SchedulerType,
)
from spotweld.fusion.profiler import PythonProfiler
from spotweld.fusion.script import translate_fusion
from spotweld.fusion.validation import get_val_tolerances
from spotweld.fusion.values import TensorView, Val

__all__ = [
    "CacheOp",
    "CommunicatorBackend",
    "CompileParams",
    "DataType",
    "DeviceMesh",
    "Fusion",
    "FusionDefinition",
    "FusionError",
    "FusionExecutorCache",
    "FusionGuard",
    "HeuristicParams",
    "IterDomain",
    "KernelExecutor",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MatmulParams",
    "MemoryType",
    "NotSupported",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "SchedulerType",
    "Sharding",
    "TensorView",
    "Val",
    "compute_tensor_descriptor",
    "define_scalar",
    "define_tensor",
    "execute_with_dtensors",
    "get_val_tolerances",
    "multidevice",
    "ops",
    "pytorch_utils",
    "schedule",
    "translate_fusion",
    "version",
]
