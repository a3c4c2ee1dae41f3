"""`build.*`, and the names of kernels."""

import re
from types import SimpleNamespace

import pytest
import torch

import spotweld
from spotweld.ir.graph import Origin
from spotweld.native import toolchain
from spotweld.targets.cuda import nvrtc
from spotweld.targets.cuda.compiler import Compiler, entry_name
from spotweld.targets.debugging import kernel_name

SOURCE = """#define spotweld_kernel spotweld_twice
SW_ENTRY void spotweld_kernel(float* x) { x[sw::block_index()] *= 2; }
"""


def compiler(gpu_arch=90, **settings):
    named = {name.replace("_", ".", 1): value for name, value in settings.items()}
    return Compiler(gpu_arch, spotweld.Options().updated(named))


@pytest.mark.option("build.arch")
def test_an_earlier_architecture_is_built_as_ptx():
    assert compiler().compile(SOURCE).startswith(b"\x7fELF")
    assert compiler(89, build_arch=80).compile(SOURCE).startswith(b"\x7fELF")
    ptx = compiler(build_arch=80).compile(SOURCE)
    assert b".target sm_80" in ptx and entry_name(ptx) == b"spotweld_twice"
    assert compiler(build_arch=80).build_key(SOURCE) != compiler(80).build_key(SOURCE)
    with pytest.raises(spotweld.BuildError, match=r"build\.arch is 90, which this sm_86"):
        compiler(86, build_arch=90)


NVRTC_12_6, NVRTC_12_8 = [75, 80, 86, 87, 89, 90], [75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.mark.parametrize(
    ("known", "gpu", "arch", "is_ptx"),
    [(NVRTC_12_8, 103, 100, False), (NVRTC_12_8, 121, 120, False), (NVRTC_12_8, 110, 100, True),
     (NVRTC_12_8, 130, 120, True), (NVRTC_12_8, 87, 87, False), (NVRTC_12_8, 88, 86, True),
     (NVRTC_12_6, 100, 90, True)],
)  # fmt: skip
def test_an_nvrtc_older_than_the_gpu_builds_the_nearest(monkeypatch, known, gpu, arch, is_ptx):
    if arch not in nvrtc.known_archs():
        pytest.skip(f"{nvrtc.version()} does not know sm_{arch}")
    monkeypatch.setattr(nvrtc, "known_archs", lambda: known)
    code = compiler(gpu).compile(SOURCE)
    assert compiler(gpu).arch == arch and entry_name(code) == b"spotweld_twice"
    assert b".target sm_%d\n" % arch in code if is_ptx else code == compiler(arch).compile(SOURCE)


def test_an_architecture_that_does_not_exist_is_refused():
    with pytest.raises(spotweld.BuildError, match=r"build\.arch is 85, which nvrtc"):
        compiler(build_arch=85)


@pytest.mark.parametrize(
    ("level", "section"), [("lines", b".debug_line"), ("full", b".debug_info")]
)
def test_gpu_debug_information_points_at_the_kept_text(tmp_path, level, section):
    folder = tmp_path / 'a "b\n#error'
    binary = compiler(build_debug_info=level, trace_dir=folder).compile(SOURCE)
    (kept,) = folder.glob("sources/*.cu")
    assert section in binary and section not in compiler().compile(SOURCE)
    assert kept.name.encode() in binary and kept.read_text().endswith(SOURCE)
    assert entry_name(binary) == b"spotweld_twice"


def test_a_debug_build_leaves_this_process_nvrtc_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "_compile", None)
    debugging = compiler(build_debug_info="full", trace_dir=tmp_path)
    assert debugging.compile(SOURCE).startswith(b"\x7fELF")
    with pytest.raises(spotweld.BuildError, match=r"(?s)^NVRTC failed.*planted"):
        debugging.compile("#error planted")


@pytest.mark.option("build.ptxas_info")
def test_ptxas_reports_registers_and_spills(tmp_path, capsys):
    reporting = compiler(build_ptxas_info=True, trace_dir=tmp_path)
    reporting.compile(SOURCE)
    assert re.search(r"spotweld_twice: .*0 bytes spill.*Used \d+ reg", capsys.readouterr().err)
    assert ".entry spotweld_twice" in next(tmp_path.glob("sources/*.ptx")).read_text()
    assert reporting.build_key(SOURCE) != compiler().build_key(SOURCE)


@pytest.mark.option("build.opt_level", "build.debug_info")
def test_cpu_builds_take_a_level_and_debug_information(cpu, tmp_path, monkeypatch):
    built, compile_library = [], toolchain.compile_library

    def recording(text, flags, *rest):
        built.append((flags, compile_library(text, flags, *rest)))
        return built[-1][1]

    monkeypatch.setattr(toolchain, "compile_library", recording)
    options = {"build.opt_level": 1, "build.debug_info": "lines", "trace.dir": tmp_path}
    cpu.check(lambda x: x + 1, cpu.randn(9), options=options | {"cache.enabled": False})
    kept = [path.name.encode() for path in tmp_path.glob("sources/*.cpp")]
    assert built and all([f for f in flags if f[:2] == "-O"][-1] == "-O1" for flags, _ in built)
    assert all(any(name in binary for name in kept) for _, binary in built)


def test_a_kernel_is_named_for_its_operations_and_not_their_overloads():
    kernel = SimpleNamespace(origins=map(Origin, ["aten._softmax", "aten.sort.stable", "copy"]))
    assert kernel_name([kernel]) == "spotweld_softmax_sort_copy"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"build.arch": 80}, {"build.debug_info": "full"}], ids=str)
def test_the_profiler_sees_named_kernels(options, tmp_path):
    x, options = torch.randn(64, 300, device="cuda"), options | {"trace.dir": tmp_path}
    compiled = torch.compile(lambda x: x.sin().softmax(1), backend="spotweld", options=options)
    torch.testing.assert_close(compiled(x), x.sin().softmax(1))
    with torch.profiler.profile() as profile:
        compiled(x)
        torch.cuda.synchronize()
    assert "spotweld_sin_softmax" in [event.name for event in profile.events()]
