"""What we pass to the CUDA driver, seen by a stand-in for its library."""

import os
import subprocess
import sys

import pytest
from support import ROOT

SCRIPT = """
import ctypes, struct, sys, threading
import pytest
library = ctypes.CDLL("libcuda.so.1")
ctypes.c_int.in_dll(library, "major").value = major = int(sys.argv[1])

from concurrent.futures import Future
from types import SimpleNamespace
from spotweld import BuildError, SpotweldError
from spotweld.native import Memory
from spotweld.targets.cuda.driver import Driver

if major < 8:
    with pytest.raises(BuildError, match="Stand-in is sm_70; spotweld needs sm_80"):
        Driver(0, None)
    sys.exit()
streams = iter([0, 2**47 + 16, 0, 0])
driver = Driver(0, Memory(lambda: next(streams), lambda shape, *_: shape, None, sum))
binary = Future()
binary.set_result(b"\\x7fELF")
assert driver.spilled_bytes(binary.result()) == 0


def load(blocks, threads, shared_bytes=0, cluster=1, workspace_bytes=0):
    grid = SimpleNamespace(**locals(), constants=struct.pack("q", 7), tensor_maps=0)
    return driver.load(SimpleNamespace(binaries=[binary], grids=[grid], words="q", **vars(grid)))


# A function that has once needed more than the least carveout is left to the driver.
for shared_bytes, percent in (1 << 10, 25), (20 << 10, -1), (1 << 10, -1):
    load(70000, 256, shared_bytes)
    assert ctypes.c_int.in_dll(library, "carveout").value == percent * (major >= 9)
launch = load(70000, 256, 100 << 10)
seen = (ctypes.c_int64 * 10).in_dll(library, "last_launch")
overlaps = [6, 1] if major >= 9 else [0, 0]
launch(5)
assert list(seen) == [70000, 256, 100 << 10, 0, *overlaps, 0, 5, 0, 7]
thread = threading.Thread(target=launch, args=[-3])
thread.start(), thread.join()
assert list(seen) == [70000, 256, 100 << 10, 2**47 + 16, *overlaps, 0, -3, 0, 7]
if major >= 9:
    load(8, 32, cluster=4, workspace_bytes=512)(2**40)
    assert list(seen) == [8, 32, 0, 0, *overlaps, 4, 2**40, 512, 7]

# 64 streams can keep counters. A capturing one (13) and a further one zero a workspace first.
zeroing, launches = Future(), ctypes.c_int.in_dll(library, "launches")
zeroing.set_result(b"\\x7fELF spotweld_stream_counters")
grid = SimpleNamespace(blocks=1, threads=1, shared_bytes=0, cluster=1, constants=b"", tensor_maps=0)
counting = driver.load(
    SimpleNamespace(binaries=[zeroing, binary], grids=[grid] * 2, words="q", workspace_bytes=16)
)
others = [(100 + n, 1, 4096 + 16 * n) for n in range(1, 64)]
for stream, *expected in (5, 1, 4096), (13, 2, 16), *others, (7, 2, 16), (5, 1, 4096):
    streams, launches.value = iter([stream]), 0
    counting(0)
    assert [launches.value, seen[8]] == expected
# Beside a larger workspace, their address is the second constant.
grid.constants = bytes(16)
splitting = driver.load(
    SimpleNamespace(binaries=[zeroing, binary], grids=[grid] * 2, words="", workspace_bytes=999)
)
for stream, *expected in (101, 1, 999, 0, 4112), (13, 2, 999, 0, 0):
    streams, launches.value = iter([stream]), 0
    splitting()
    assert [launches.value, *seen[7:]] == expected
streams = iter([0])
library.cuCtxSetCurrent(ctypes.c_void_p(555))
from spotweld.native.loading import engine
parameters = struct.pack("3q", 0, 11, 0)
fits, too_large = (
    engine().foreign_kernel(1, (5, 2, 1, threads, 16), parameters, [2, 0], None)
    for threads in (64, 2048)
)
fits(2**46, 32)
assert list(seen) == [5, 64, 16, 0, 0, 0, 0, 32, 11, 2**46]
with pytest.raises(SpotweldError, match="CUDA error INVALID: refused"):
    too_large(2**46, 32)
with pytest.raises(SpotweldError, match="CUDA error INVALID: refused"):
    load(1, 2048)(0)
context = ctypes.c_void_p()
library.cuCtxGetCurrent(ctypes.byref(context))
assert context.value == 555
"""


# torch's part is played too: memory comes from the CPU, and each GPU has a stream of its own.
# As in torch, going back to a GPU without a context only notes it, and allocations follow the note.
TORCH = """
import ctypes, torch
library = ctypes.CDLL("libcuda.so.1")
from spotweld import torch_shim
from spotweld.fusion import FusionDefinition, programs
from spotweld.targets.cuda.compiler import Compiler

real, noted, with_context, allocated_on = 0, None, set(), []
seen = (ctypes.c_int64 * 10).in_dll(library, "last_launch")


def current():
    return real if noted is None else noted


def enter(index):
    global real, noted
    before, real, noted = current(), index, None
    with_context.add(index)
    library.cuCtxSetCurrent(ctypes.c_void_p(100 + index))
    return before


def maybe_enter(index):
    global real, noted
    before = real
    if index in with_context:
        real = index
        library.cuCtxSetCurrent(ctypes.c_void_p(100 + index))
    else:
        noted = index
    return before


def allocate(shape, strides, dtype):
    allocated_on.append(current())
    return torch.empty_strided(shape, strides, dtype=dtype)


def executable(fd, args, index):
    definition = programs.Definition(fd.fusion)
    chosen = programs.switches.resolve([], ["nvrtc_caching"])
    made = programs.specialize(definition, args, f"cuda:{index}")
    plan = programs.plan_for(definition, made, chosen)
    return programs.Executable(plan, chosen.options, programs.target_for)


torch._C._cuda_getDevice = current
torch._C._cuda_exchangeDevice, torch._C._cuda_maybeExchangeDevice = enter, maybe_enter
torch_shim.current_stream = lambda index: 500 + index
torch_shim.allocator = lambda device: allocate
Compiler.compile = lambda self, source: b"\\x7fELF"  # NVRTC would ask more of the stand-in
"""

SEVERAL_GPUS = """
with FusionDefinition() as fd:
    fd.add_output(-fd.define_tensor([-1]))
with_context |= {1, 3}
for index in (3, 1, 3, 0, 1):
    executable(fd, [torch.ones(8)], index).run([torch.ones(8)])
    assert list((ctypes.c_int64 * 2).in_dll(library, "last_contexts")) == [100 + index] * 2
    assert seen[3] == 500 + index
    assert allocated_on.pop() == index and current() == 0
"""

SMALL_CONTEXT = """
x = torch.ones(64, 1 << 16)
with FusionDefinition() as fd:
    rows = fd.from_pytorch(x)
    fd.add_output(rows - fd.ops.sum(rows, [1], keepdim=True))
run = executable(fd, [x], 0).run
run([x])
assert seen[6] > 1
ctypes.c_int.in_dll(library, "largest_cluster").value = 1
launches, counts = ctypes.c_int.in_dll(library, "launches"), []
for _ in range(2):
    launches.value = 0
    run([x])
    counts.append(launches.value)
    assert seen[6] == 0
assert counts[0] == counts[1] > 0
"""


@pytest.mark.parametrize("major", [7, 8, 9])
def test_launches_reach_the_driver(tmp_path, major):
    run_with_stand_in(tmp_path, SCRIPT, str(major))


def test_kernels_load_and_launch_on_their_tensors_gpu(tmp_path):
    run_with_stand_in(tmp_path, TORCH + SEVERAL_GPUS)


def test_a_refused_cluster_gives_way_to_plain_blocks(tmp_path):
    run_with_stand_in(tmp_path, TORCH + SMALL_CONTEXT)


def run_with_stand_in(tmp_path, *arguments):
    source = ROOT / "tests" / "helpers" / "shim" / "libcuda.c"
    build = ["gcc", "-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1", source]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so.1"], check=True)
    folders = [str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    done = subprocess.run(
        [sys.executable, "-Xfaulthandler", "-c", *arguments],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
