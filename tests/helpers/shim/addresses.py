"""Checks NVRTC's optimiser: its PTX must touch the addresses that the text does on the host."""

import contextlib
import ctypes
import random

from spotweld.targets.cuda import nvrtc

from . import HOPPER, Shim, load_library
from .ptx import Ptx, Unknowable

# In place of machine.cpp, for one thread alone.
_LONE_THREAD = """
namespace { int own_thread, own_block, count; char memory[1 << 18]; u64* touched; }
#pragma GCC visibility push(hidden)
extern "C" {
int thread_index() { return own_thread; }
int block_index() { return own_block; }
char* shared_memory() { return memory; }
u32 shuffle(u32 x, int) { return x; }
void check_access(const void* at, int) { touched[count++ % (1 << 16)] = u64(at); }
void sync_block() {}
void cluster_arrive() {}
void cluster_wait() {}
void store_in_block(void*, int, u32) {}
}
#pragma GCC visibility pop
extern "C" int follow(const Parameters* parameters, int block, int thread, u64* addresses) {
  own_thread = thread, own_block = block, touched = addresses, count = 0;
  spotweld_kernel(*parameters);
  return count;
}
"""


class AddressChecker(Shim):
    """Follows a few threads of each launch, and counts them. It computes no results."""

    def __init__(self, gpu=HOPPER):
        super().__init__(gpu)
        self.followed = 0

    def load_grid(self, binary, grid):
        flags = [*nvrtc.flags_for(self.gpu.arch)[1:], f"--gpu-architecture=compute_{self.gpu.arch}"]
        ptx = Ptx(nvrtc.compile_program(nvrtc.prelude() + grid.source, flags)[1].decode())
        host = load_library(self.compile(grid.source + _LONE_THREAD))
        touched, rng = (ctypes.c_uint64 * (1 << 16))(), random.Random(0)

        def launch(parameters, ends):
            workspace = range(*ends[-2:])  # whose accesses the host does not report
            for _ in range(8):
                place = rng.randrange(grid.blocks), rng.randrange(grid.threads)
                with contextlib.suppress(Unknowable):
                    optimised = ptx.addresses(parameters, *place)
                    count = host.follow(parameters, *place, touched)
                    odd = [at for at in optimised ^ set(touched[:count]) if at not in workspace]
                    assert not odd, f"{len(odd)} addresses differ at {place} of\n{grid.source}"
                    self.followed += 1

        return launch
