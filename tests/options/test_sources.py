"""Where settings come from: files, variables, overrides and calls."""

import os
import re
import sys
import threading
from dataclasses import replace

import numpy
import pytest
import torch

import spotweld
from spotweld.options import resolve, sources
from spotweld.options.definition import describe
from spotweld.options.environment import variable_for
from spotweld.options.files import NAMING_CODE
from spotweld.options.record import DEFINITIONS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    monkeypatch.setattr(sources, "_process_defaults", [])
    return tmp_path


def size(options=None):
    return resolve(None, options).fusion.max_size


def test_each_source_outranks_those_before_it(folder, monkeypatch):
    assert size() == 256
    sources.set_process_defaults(spotweld.Options().updated({"fusion.max_size": 1}), "a test")
    assert size() == 1
    (folder / "pyproject.toml").write_text(
        "[tool.spotweld.fusion]\nmax_size = 2\npersistent = false"
    )
    assert size() == 2
    (folder / "spotweld.toml").write_text("format = 1\nfusion.max-size = 3")
    assert size() == 3 and not resolve(None, None).fusion.persistent
    monkeypatch.setenv("SPOTWELD_FUSION_MAX_SIZE", "4")
    assert size() == size(spotweld.Options()) == 4
    with spotweld.override({"fusion.max_size": 5}):
        with spotweld.override({"fusion.max_size": 6}):
            assert size() == 6
        assert size() == 5 and size({"fusion.max_size": 7}) == 7
        assert size(spotweld.Options().updated({"fusion.max_size": 256})) == 256
        assert size(spotweld.Options(fusion=replace(spotweld.Options().fusion, max_size=8))) == 8
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(size()))
        thread.start(), thread.join()
    assert elsewhere == [4] and size() == 4


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *(
            ("tune.kernels", text, True)
            for text in ("1", "true", " ON ", "Yes\r", "\ufeff1", "'y'")
        ),
        *(("fusion.horizontal", text, False) for text in ("0", "False", "off\r\n", '"no"')),
        ("fusion.horizontal", " ", True),
        ("fusion.max_size", " 1_000 ", 1000),
        ("cpu.simd", "256", 256),
        ("cpu.threads", "none", None),
        ("cache.tuning", "READ", "read"),
        ("build.debug_info", "0", "off"),
        ("build.cxx", "ccache g++", "ccache g++"),
        ("comm.bandwidth", "2.5", 2.5),
        ("compile.dynamic", "on", True),
        ("compile.methods", "encode, head.project", ("encode", "head.project")),
        ("compile.methods", '["a", "b"]', ("a", "b")),
    ],
)
def test_usual_spellings_work(monkeypatch, name, text, value):
    monkeypatch.setenv(variable_for(name), text)
    assert resolve(None, None).as_dict()[name] == value


def test_a_call_takes_tables_by_group_and_numpys_numbers():
    assert size({"fusion": {"max-size": numpy.int64(3)}}) == 3
    with pytest.raises(spotweld.OptionError, match="fusion must be a FusionOptions"):
        spotweld.Options(fusion={"max_size": 3})


def test_every_option_has_a_variable_of_its_own():
    assert len({variable_for(name) for name in DEFINITIONS}) == len(DEFINITIONS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_any_editor_are_read(folder, encoding):
    text = '[tune]\r\nkernels = "ON"\r\ndescent = 1\r\n[trace]\r\ndir = "dümps"\r\n'
    (folder / "spotweld.toml").write_bytes(text.encode(encoding))
    options = resolve(None, None)
    assert options.tune.kernels and options.tune.descent
    assert options.trace.dir == str(folder / "dümps")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[fusion]\nmax_sise = 1", r"did you mean 'fusion\.max_size'\? \(set in .*spotweld\.toml"),
        ("fusion.max_size = 0", r"fusion\.max_size must be at least 1, not 0 \(set in .*toml"),
        ("fusion.max_size = true", "must be int, not True"),
        ("fusion.max_size = ", r"spotweld\.toml cannot be read"),
        ("format = 2", "has format 2; this spotweld reads format 1"),
        ('"cpu.grain" = 1\ncpu.grain = 2', r"cpu\.grain = 1 .* contradicts cpu\.grain = 2"),
        (
            "compile.blocks = ['Layer']",
            r"toml\) contradicts compile\.region = 'model' \(set in the d",
        ),
    ],
)
def test_a_bad_file_is_named(folder, text, message):
    (folder / "spotweld.toml").write_text(text)
    with pytest.raises(spotweld.OptionError, match=message):
        size()


def test_which_file_is_read(folder, monkeypatch):
    (folder / "spotweld.toml").write_text("fusion.max_size = 3")
    (folder / "inner" / "pyproject.toml").write_text("someone else's [broken file")
    assert size() == 3
    (folder / "inner" / "spotweld.toml").write_text("")
    assert size() == 256
    monkeypatch.setenv("SPOTWELD_CONFIG", "../spotweld.toml")
    assert size() == 3
    monkeypatch.setenv("SPOTWELD_CONFIG", "absent.toml")
    with pytest.raises(spotweld.OptionError, match=r"absent\.toml cannot be read"):
        size()


@pytest.mark.skipif(os.getuid() != 0, reason="needs to give a file away")
def test_a_strangers_file_in_a_public_folder_is_ignored(folder):
    (folder / "spotweld.toml").write_text("fusion.max_size = 3")
    os.chown(folder / "spotweld.toml", 12345, 12345)
    folder.chmod(0o1777)
    with pytest.warns(UserWarning, match="another user left"):
        assert size() == 256


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("SPOTWELD_TUNE_KERNEL", "1", "did you mean SPOTWELD_TUNE_KERNELS"),
        ("SPOTWELD_TUNE_KERNELS", "maybe", r"must be bool, not 'maybe' \(set in SPOTWELD_TUNE_K"),
        ("SPOTWELD_CPU_SIMD", "64", "must be 128 or 256 or 512"),
        ("SPOTWELD_CACHE_ENABLED", "0", r"the call\) contradicts .* SPOTWELD_CACHE_ENABLED\)"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variable, text, message):
    monkeypatch.setenv(variable, text)
    with pytest.raises(spotweld.OptionError, match=message):
        size({"cache.tuning": "require"})


def test_someone_elses_variable_is_only_a_warning(monkeypatch):
    monkeypatch.setenv("SPOTWELD_SERVICE_PORT", "80")
    with pytest.warns(UserWarning, match="SPOTWELD_SERVICE_PORT"):
        assert size() == 256


def test_a_higher_source_may_remove_what_a_lower_one_needs(folder):
    (folder / "spotweld.toml").write_text("[compile]\nregion = 'blocks'\nblocks = ['Layer']")
    assert resolve(None, {"compile.region": "model"}).compile.region == "model"


def test_an_override_reaches_a_function_that_was_compiled_before(cpu):
    plans, x = cpu.plans(), cpu.randn(8)
    compiled = cpu.compile(lambda x: x + 1)
    for _ in range(2):
        compiled(x)
        with spotweld.override({"fusion.max_size": 9}):
            compiled(x)
    assert len(plans) == 2
    with spotweld.override({"compile.enabled": False}):
        assert torch.equal(compiled(x), x + 1) and len(plans) == 2


def test_options_that_cannot_change_code_stay_out_of_keys():
    plain = spotweld.Options()
    assert plain.updated({"trace.dir": "x"}).affecting_code() == plain.affecting_code()
    assert plain.updated({"cpu.simd": 128}).affecting_code() != plain.affecting_code()


@pytest.mark.parametrize("name", NAMING_CODE)
@pytest.mark.parametrize("file", ["spotweld.toml", "pyproject.toml"])
def test_only_a_named_file_chooses_code(folder, monkeypatch, name, file):
    (folder / "planted.py").write_text("def edit(graph): pass")
    monkeypatch.syspath_prepend(folder), monkeypatch.delitem(sys.modules, "planted", False)
    monkeypatch.delenv(variable_for(name), False)
    text = f"[tool.spotweld]\n{name.replace('_', '-')} = 'planted:edit'\nfusion.max_size = 3"
    (folder / file).write_text(text)
    with pytest.warns(UserWarning, match=f"ignores {name} .* name it in SPOTWELD_CONFIG"):
        options = resolve(None, None)
    assert options.chosen().keys() & {name, "fusion.max_size"} == {"fusion.max_size"}
    assert "planted" not in sys.modules
    monkeypatch.setenv("SPOTWELD_CONFIG", str(folder / file))
    assert resolve(None, None).as_dict()[name]


def test_every_option_that_takes_free_text_or_a_function_was_weighed_for_found_files():
    free = {n for n, own in DEFINITIONS.items() if re.search("str|function", describe(own.kind))}
    harmless = {"compile.blocks", "compile.methods", "aot.target", "trace.dir"}
    harmless.add("cudagraphs.custom_ops")  # names that are only compared
    assert free == {*NAMING_CODE, *harmless}


@pytest.mark.parametrize("place", ["..", "/elsewhere", "~/dumps", "link/dumps"])
def test_a_found_file_keeps_dumps_in_its_own_folder(folder, place):
    (folder / "link").symlink_to(folder.parent)
    (folder / "spotweld.toml").write_text(f"trace.dir = '{place}'")
    with pytest.warns(UserWarning, match=r"ignores trace\.dir"):
        assert resolve(None, None).trace.dir is None
