"""Exports whole models with a dynamic batch, checks them from C, and times them.

    python benchmarks/packages.py [--device cuda] [--only NAME] [--time package,start,jit,aoti]

`jit` is our own `reduce-overhead` at the model's fixed shape, and `aoti` is AOTInductor with the
same dynamic batch. Their times, and that of `package`, are of calls made back to back from Python.
`start` is the whole life of a C program that makes one call, without the CUDA driver's cache of
compiled code, and then what the package's own program reports.
"""

import argparse
import inspect
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import torch
from measure import seconds_per_call
from safetensors.torch import save_file
from workload import Bench

import spotweld

NAMES = ("bert_batch1", "resnet50", "diffusion_transformer")
CALLER = Path(__file__).parents[1] / "examples" / "call_package.c"
LARGEST_BATCH = 64
AOTI_FIRST_CALL = """
import sys, torch, torch._inductor.codecache
torch._inductor.aoti_load_package(sys.argv[1])(*torch.load(sys.argv[2])).cpu()
"""


class Model(torch.nn.Module):
    """A workload's function, with the modules that it uses."""

    def __init__(self, function):
        super().__init__()
        self.parts = torch.nn.ModuleDict(inspect.getclosurevars(function).nonlocals)
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def with_batch(args, size):
    """Other rows than the example's, in its layout."""

    def resized(x):
        rows = [x[n % len(x)].roll(n + 1, -1) for n in range(size)]
        return x.new_empty_strided((size, *x.shape[1:]), x.stride()).copy_(torch.stack(rows))

    return tuple(map(resized, args))


def c_environment():
    """NVIDIA's wheels have cuBLAS and cuDNN, where the system has not."""
    wheels = [str(p) for place in sys.path for p in Path(place).glob("nvidia/*/lib")]
    paths = [*wheels, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {**os.environ, "LD_LIBRARY_PATH": ":".join(paths)}


def output_of(*command, **variables):
    done = subprocess.run(command, env=c_environment() | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}: {done.stderr}")
    return done.stdout


def build_caller(path, source=CALLER):
    caller, linked = path.with_name("call"), [f"-L{path}", "-lspotweld_model", f"-Wl,-rpath,{path}"]
    output_of("cc", source, f"-I{path}", *linked, "-o", caller)
    if re.search("lib(torch|python|c10)", output_of("ldd", caller)):
        raise RuntimeError("the program needs torch or Python")
    return caller


def from_c(caller, package, args, like, **variables):
    """The result, and the seconds that the process took."""
    files = [caller.with_name(f"tensor{n}") for n in range(len(args) + 1)]
    for file, x, record in zip(files, args, package.inputs, strict=False):
        x.permute(record["order"]).contiguous().view(torch.uint8).cpu().numpy().tofile(file)
    start = time.perf_counter()
    output_of(caller, package.path, str(len(args[0])), *files, **variables)
    seconds, order = time.perf_counter() - start, package.outputs[0]["order"]
    result = torch.empty_permuted(like.shape, order, dtype=like.dtype)
    flat = torch.frombuffer(bytearray(files[-1].read_bytes()), dtype=like.dtype)
    result.permute(order).view(-1).copy_(flat)
    return result.to(like.device), seconds


def error(got, exact):
    return float((got.double() - exact).norm() / exact.double().norm())


def is_right(name, bench, model, example, package, caller):
    """Against the model in the next wider type, as eager itself is."""
    torch.manual_seed(0)
    wide, verdicts = models.SUITE[name](Bench(bench.device, wide=True)), []
    for size in sorted({1, len(example[0]), 3, bench.pick(LARGEST_BATCH, 5)}):
        args = with_batch(example, size)
        eager, exact = model(*args), wide.fn(*with_batch(wide.args, size))
        replayed = max(error(package(*args), exact) for _ in range(bench.pick(3, 1)))
        ours, eagers = error(from_c(caller, package, args, eager)[0], exact), error(eager, exact)
        verdicts.append(all(own <= 3 * eagers + wide.slack for own in (ours, replayed)))
        said = f"{ours:.2g} from C, {replayed:.2g} from Python, {eagers:.2g} in eager"
        print(f"{name}: batch {size}: errors of {said}{'' if verdicts[-1] else ': WRONG'}")
    return all(verdicts)


def time_start(name, package, example, caller):
    inputs, like = caller.with_name("inputs"), package(*example)
    save_file(
        {r["name"]: x.contiguous() for r, x in zip(package.inputs, example, strict=True)}, inputs
    )
    command = package.path / "run", inputs, "--cuda-graphs", "--benchmark"
    seconds = from_c(caller, package, example, like, CUDA_CACHE_DISABLE="1")[1]
    said = output_of(*command, "100" if like.is_cuda else "10", CUDA_CACHE_DISABLE="1")
    print(f"{name}: a C program lives {seconds:.2f} s; run:", "; ".join(said.splitlines()[-2:]))


def microseconds(functions, args, device):
    for function in (*functions.values(),) * 6:
        function(*args)
    times = {label: [] for label in functions}
    for label, function in (*functions.items(),) * 7:
        calls = 20 if device.type == "cuda" else 3
        times[label].append(seconds_per_call(lambda f=function: f(*args), calls, device, True))
    return {label: 1e6 * statistics.median(own) for label, own in times.items()}


def with_aoti(name, model, example, shapes, file):
    start, example = time.perf_counter(), with_batch(example, max(len(example[0]), 2))
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(file))
    print(f"{name}: aoti compiled in {time.perf_counter() - start:.1f} s")
    return torch._inductor.aoti_load_package(str(file))


def measure(name, bench, timed, folder):
    """Says whether the package's results are right."""
    torch.manual_seed(0)
    work, path, verdict = models.SUITE[name](bench), folder / name, True
    model, example = Model(work.fn), work.args
    batch = torch.export.Dim("batch", min=1, max=LARGEST_BATCH)
    shapes, functions = (tuple({0: batch} for _ in example),), {}
    if "package" in timed:
        start, options = time.perf_counter(), {"aot.standalone": True}
        spotweld.export(model, example, path, dynamic_shapes=shapes, options=options)
        print(f"{name}: exported in {time.perf_counter() - start:.1f} s")
        package = functions["package"] = spotweld.load(path, cuda_graphs=True)
        caller = build_caller(path)
        verdict = is_right(name, bench, model, example, package, caller)
        if "start" in timed:
            time_start(name, package, example, caller)
    if "jit" in timed:
        functions["jit"] = torch.compile(work.fn, backend="spotweld", mode="reduce-overhead")
    if "aoti" in timed:
        functions["aoti"] = with_aoti(name, model, example, shapes, folder / "aoti.pt2")
    times = microseconds(functions, example, bench.device)
    print(f"{name}:", ", ".join(f"{label} {t:.0f} us" for label, t in times.items()))
    if "aoti" in timed and "start" in timed:
        torch.save(example, folder / "example")
        start = time.perf_counter()
        output_of(sys.executable, "-c", AOTI_FIRST_CALL, folder / "aoti.pt2", folder / "example")
        print(f"{name}: a Python program with aoti lives {time.perf_counter() - start:.1f} s")
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="*", choices=NAMES, default=NAMES)
    parser.add_argument("--time", default="package,jit", help="of package, start, jit and aoti")
    given, wrong = parser.parse_args(), []
    sys.stdout.reconfigure(line_buffering=True)
    for name in given.only:
        bench = Bench(torch.device(given.device))
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            wrong += [] if measure(name, bench, given.time.split(","), Path(folder)) else [name]
    if wrong:
        raise SystemExit(f"wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
