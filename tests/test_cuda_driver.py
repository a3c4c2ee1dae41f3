"""What we pass to the CUDA driver, seen by a stand-in for its library."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import ctypes, struct, sys, threading
import pytest
library = ctypes.CDLL("libcuda.so.1")
ctypes.c_int.in_dll(library, "major").value = major = int(sys.argv[1])

from spotweld import BuildError, SpotweldError
from spotweld.targets.cuda.driver import Driver
from spotweld.targets.cuda.packing import Grid

if major < 8:
    with pytest.raises(BuildError, match="Stand-in is sm_70; spotweld needs sm_80"):
        Driver(0, int, None)
    sys.exit()
streams = iter([0, 2**47 + 16, 0])
driver = Driver(0, lambda: next(streams), None)
binary = b"\\x7fELF"
assert driver.spilled_bytes(binary) == 0
launch = driver.load(binary, Grid("", 70000, 256, 100 << 10, b""))
seen = (ctypes.c_int64 * 8).in_dll(library, "last_launch")
overlaps = [6, 1] if major >= 9 else [0, 0]
launch(struct.pack("2q", 0, 5))
assert list(seen) == [70000, 256, 100 << 10, 0, *overlaps, 0, 5]
thread = threading.Thread(target=launch, args=[struct.pack("2q", -3, 2**40)])
thread.start(), thread.join()
assert list(seen) == [70000, 256, 100 << 10, 2**47 + 16, *overlaps, -3, 2**40]
with pytest.raises(SpotweldError, match="CUDA_ERROR_INVALID_VALUE: refused"):
    driver.load(binary, Grid("", 1, 2048, 0, b""))(bytes(16))
"""


@pytest.mark.parametrize("major", [7, 8, 9])
def test_launches_reach_the_driver(tmp_path, major):
    source = Path(__file__).parent / "shim" / "libcuda.c"
    build = ["gcc", "-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1", source]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so.1"], check=True)
    folders = [str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    done = subprocess.run(
        [sys.executable, "-Xfaulthandler", "-c", SCRIPT, str(major)],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
