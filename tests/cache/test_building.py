import threading

import pytest

from spotweld import Options
from spotweld.cache.building import CachingBuilder


@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.option("build.jobs")
def test_jobs_sets_how_many_builds_run_at_once(jobs):
    build = CachingBuilder(Options().updated({"build.jobs": jobs, "cache.enabled": False}))
    together, workers = threading.Barrier(jobs), set()

    def compile_():
        workers.add(threading.get_ident())
        together.wait(timeout=60)  # breaks unless `jobs` builds are under way
        return b"built"

    builds = [build([__name__, str(jobs), str(n)], compile_) for n in range(2 * jobs)]
    assert [future.result() for future in builds] == [b"built"] * 2 * jobs
    assert len(workers) == jobs
