"""Very large graphs: checks each against eager, and shows how time and memory grow with it.

    python benchmarks/large_graphs.py [--device cuda] [--sizes 1000 10000] [NAME ...]

"tracing" is torch's share of the first call's processor time, "ours" is spotweld's in this process,
and "compiler" is that of the C++ compilers that it starts. Each row has a process of its own.
"""

import argparse
import multiprocessing
import os
import resource
import time

import torch

import spotweld.driver.compilation


def chain(n):
    def fn(x, y):
        for _ in range(n // 2):
            x = (x * y).sin()
        return x

    return fn, [(8, 16), (8, 16)]


def norms(n):
    def fn(x, weight):
        for _ in range(n // 4):
            x = ((x - x.mean(-1, keepdim=True)) * 0.5) + weight
        return x

    return fn, [(8, 16), (16,)]


def recurrence(n):
    def fn(x):
        states = [x[0]]
        for step in range(n // 3):
            states.append((states[-1] + x[step]).tanh())
        return torch.stack(states)

    return fn, [(n // 3, 32)]


def row_writes(n):
    def fn(x):
        for row in range(1, n // 5):
            x[row] += x[row - 1] * 0.5
        return x.sum(0)

    return fn, [(n // 5, 32)]


def inputs(n):
    return lambda *xs: sum(xs) / n, [(8, 16)] * n


def outputs(n):
    return lambda x: [x * factor for factor in range(n)], [(64,)]


def cat(n):
    return lambda *xs: torch.cat(xs), [(1 + at % 7, 4) for at in range(n)]


def clipping(n):
    def fn(*grads):
        scale = torch.stack([grad.square().sum() for grad in grads]).sum().rsqrt()
        return [grad.mul_(scale) for grad in grads]

    return fn, [(20 + at % 50,) for at in range(n // 3)]


GRAPHS = {
    make.__name__: make
    for make in (chain, norms, recurrence, row_writes, inputs, outputs, cat, clipping)
}


def measure(name, size, device):
    fn, shapes = GRAPHS[name](size)
    args = [torch.randn(shape, device=device) for shape in shapes]
    expected = fn(*(x.clone() for x in args))
    compilation, ours = spotweld.driver.compilation.Compilation, []
    compile_graph = compilation.run

    def timed(self):
        start = time.thread_time()
        executable = compile_graph(self)
        ours.append(time.thread_time() - start)
        return executable

    compilation.run = timed
    options = {"cache.enabled": False}
    compiled = torch.compile(fn, backend="spotweld", fullgraph=True, options=options)
    start, main, wall = os.times(), time.thread_time(), time.perf_counter()
    actual = compiled(*args)
    end, main, wall = os.times(), time.thread_time() - main, time.perf_counter() - wall
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    here, children = sum(end[:2]) - sum(start[:2]), sum(end[2:4]) - sum(start[2:4])
    tracing, peak = main - sum(ours), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    row = f"{wall:8.1f} {tracing:8.1f} {here - tracing:8.1f} {children:8.1f} {peak:8}"
    print(f"{name:12} {size:6} {row}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(GRAPHS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1000, 10_000], help="operations")
    parser.add_argument("--device", default="cpu")
    settings = parser.parse_args()
    print(f"{'graph':12} {'size':>6}   wall s  tracing     ours compiler  peak MB", flush=True)
    failed = False
    for name in settings.names or GRAPHS:
        for size in settings.sizes:
            spawn = multiprocessing.get_context("spawn")
            process = spawn.Process(target=measure, args=(name, size, settings.device))
            process.start()
            process.join()
            failed |= bool(process.exitcode)
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
