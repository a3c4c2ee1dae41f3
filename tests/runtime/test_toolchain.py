"""Which C++ compiler builds CPU kernels, and what happens without one."""

import importlib.util
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from spotweld.cache import building
from spotweld.errors import BuildError
from spotweld.native import toolchain


def a_bit_of_everything(x, half, keep):
    shares = torch.where(keep, F.gelu(x) + half, x.sin()).softmax(-1)
    return shares.cumsum(-1), x.var(0), shares.bfloat16(), x[:, :40] + x[:40, :45].T


def check(cpu, folder, **options):
    options = {"cache.dir": folder, "cpu.threads": 2, "cpu.grain": 1, **options}
    args = cpu.randn(45, 45), cpu.randn(45, 45, dtype=torch.float16), cpu.randn(45) > 0
    cpu.check(a_bit_of_everything, *args, options=options)


@pytest.fixture
def no_system_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
@pytest.mark.parametrize("simd", [128, 256, 512])
def test_clang(cpu, tmp_path, simd):
    check(cpu, tmp_path, **{"build.cxx": "clang++", "cpu.simd": simd})


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs spotweld[toolchain]")
@pytest.mark.usefixtures("no_system_compiler")
@pytest.mark.parametrize("simd", [128, 512])
def test_toolchain_extra(cpu, tmp_path, simd):
    check(cpu, tmp_path, **{"cpu.simd": simd})


@pytest.mark.usefixtures("no_system_compiler")
def test_no_compiler_at_all_says_what_to_install(cpu, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(BuildError, match=r"install g\+\+ or clang.*spotweld\[toolchain\]"):
        check(cpu, tmp_path)


def test_named_compiler_that_is_missing(cpu, tmp_path):
    with pytest.raises(BuildError, match=r"'no-such-compiler', named by build\.cxx or CXX"):
        check(cpu, tmp_path, **{"build.cxx": "no-such-compiler"})


def test_warm_cache_needs_no_compiler(cpu, tmp_path, monkeypatch):
    check(cpu, tmp_path)
    torch.compiler.reset()
    monkeypatch.setattr(building._workshop, "builds", {})
    monkeypatch.setenv("CXX", "no-such-compiler")
    check(cpu, tmp_path)
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        # A processor with fewer instructions must not be served those kernels.
        torch.compiler.reset()
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
        with pytest.raises(BuildError, match="no-such-compiler"):
            check(cpu, tmp_path)


def test_simd_never_exceeds_the_processor():
    widths = [toolchain.instruction_set(name, 512).vector_bytes for name in ("AVX2", "SVE256")]
    assert widths == [32, 16]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_bring_no_second_thread_pool(cpu, tmp_path):
    def runtimes():
        return set(re.findall(r"\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))

    torch.ones(1 << 20).sin()
    before = runtimes()
    check(cpu, tmp_path)
    assert runtimes() == before
