"""Exports a package whose kernels stay text, and runs it on the stand-in of running_driver.cpp."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

from safetensors.torch import load_file, save_file

import spotweld
from shim import ENTRY, FLAGS, HERE, Shim, default_builder
from spotweld.aot import machines
from spotweld.native.toolchain import compile_library

# Each file of inputs is run until it is replayed. A file of weights is loaded.
SERVE = """
import ctypes, pathlib, sys, spotweld
from spotweld.aot import tensor_files
driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
ctypes.c_int.in_dll(driver, "major").value = int(sys.argv[2])
ctypes.c_int.in_dll(driver, "largest_cluster").value = cluster = int(sys.argv[3])
package = spotweld.load(sys.argv[1], cuda_graphs=True)
handle, (library, pointer) = package._handle, (package._handle.library, package._handle.pointer)
for path in map(pathlib.Path, sys.argv[4:]):
    if path.suffix == ".weights":
        package.replace_weights(path)
        continue
    inputs = tensor_files.read_tensors(package, path, package.inputs, True)
    results = package.run(inputs)
    first = [result.tobytes() for result in results]
    arrays = [(type(xs[0]._tensor) * len(xs))(*(x._tensor for x in xs)) for xs in (inputs, results)]
    for result, own in zip(results, first):
        result.fill_with(bytes(len(own)))
    library.spotweld_run(pointer, arrays[0], len(inputs), arrays[1], len(results), None)
    assert first == [result.tobytes() for result in results]
    tensor_files.write_tensors(path, {str(at): result for at, result in enumerate(results)})
    assert ctypes.c_int.in_dll(driver, "graph_launches").value
    ctypes.c_int.in_dll(driver, "graph_launches").value = 0
    assert cluster == 8 or ctypes.c_int.in_dll(driver, "refused_clusters").value
    ctypes.c_int.in_dll(driver, "refused_clusters").value = 0
"""


class _Texts(Shim):
    def __init__(self, gpu, options):
        super().__init__(replace(gpu, multiprocessors=4))

    def build_key(self, source):
        return ["text", *super().build_key(source)]

    def compile(self, source):
        return (self.prelude + source + ENTRY).encode()


def export(model, args, path, shapes=None, options=None):
    options = {"aot.target": "sm_90", **(options or {})}
    with mock.patch.object(machines, "_AbsentGpu", _Texts):
        return spotweld.export(model, args, path, dynamic_shapes=shapes, options=options)


def serve(path, *requests, major=9, cluster=8):
    """A request is a name and tensors: "inputs", which give a list of results, or "weights"."""
    folder, source = path.parent, (HERE / "running_driver.cpp").read_text()
    flags = [*FLAGS, "-O1", f"-I{HERE}", "-Wl,-soname,libcuda.so.1"]
    key = [source, (HERE / "machine.cpp").read_text()]
    build = default_builder()(key, lambda: compile_library(source, flags, None))
    (folder / "libcuda.so.1").write_bytes(build.result())
    files = [folder / f"{at}.{kind}" for at, (kind, _) in enumerate(requests)]
    for file, (_, tensors) in zip(files, requests, strict=True):
        save_file({name: x.contiguous().clone() for name, x in tensors.items()}, file)
    variables = {"LD_LIBRARY_PATH": str(folder), "KERNEL_COMPILER": " ".join(["g++", *FLAGS])}
    done = subprocess.run(
        [sys.executable, "-Xfaulthandler", "-c", SERVE, path, str(major), str(cluster), *files],
        env=os.environ | variables, cwd=folder, capture_output=True, text=True,
    )  # fmt: skip
    if done.returncode:
        raise RuntimeError(done.stderr)
    answers = (load_file(file) for file in files if file.suffix == ".inputs")
    return [[tensors[str(at)] for at in range(len(tensors))] for tensors in answers]
