// Runs kernels on torch's OpenMP threads. This is a library of its own, so kernels hold no
// threading code. launch.py writes the records, as 64-bit words.

using Step = int (*)(const sw::Word* p, const i64* s, char* workspace, i64 task, i64 worker);
using Parallel = void (*)(void (*)(void*), void* data, unsigned threads, unsigned flags);

// One function of one kernel: independent tasks, shared evenly among some workers.
struct Job {
  Step step;
  i64 words, sizes, workspace;  // where its own begin
  i64 tasks, workers, first_thread;
};

// Stages run one after the other.
struct Stage { i64 first_job, last_job, threads; };

struct Schedule {
  Parallel parallel;
  int (*thread_number)();
  int (*team_size)();
  const Stage* stages;
  const Job* jobs;
  const i64* sizes;
  i64 stage_count, workspace_bytes;
};

struct Call {
  const Schedule& schedule;
  const sw::Word* words;
  char* workspace;
  const Stage* stage;
  int fault;  // zero, or a job's number and its fault, as `job << 2 | fault`
};

static void work(Call& call, i64 thread, i64 team) {
  for (i64 n = call.stage->first_job; n < call.stage->last_job; ++n) {
    const Job& job = call.schedule.jobs[n];
    // OpenMP may give us fewer threads than we asked for.
    const i64 first = (thread + team - job.first_thread % team) % team;
    for (i64 worker = first; worker < job.workers; worker += team) {
      const i64 end = SW_SHARE(job.tasks, worker + 1, job.workers);
      for (i64 task = SW_SHARE(job.tasks, worker, job.workers); task < end; ++task) {
        const int fault = job.step(
            call.words + job.words, call.schedule.sizes + job.sizes,
            call.workspace + job.workspace, task, worker);
        if (fault) return __atomic_store_n(&call.fault, int(n << 2 | fault), __ATOMIC_RELAXED);
      }
    }
  }
}

static void work_in_team(void* data) {
  Call& call = *(Call*)data;
  work(call, call.schedule.thread_number(), call.schedule.team_size());
}

// Returns a Call's `fault`, or -1 if there is no memory.
extern "C" int launch(const Schedule* schedule, const sw::Word* words) {
  const i64 bytes = schedule->workspace_bytes;
  char* const memory = bytes ? (char*)__builtin_malloc(bytes + 63) : nullptr;
  if (bytes && !memory) return -1;
  Call call{*schedule, words, (char*)((u64(memory) + 63) / 64 * 64), schedule->stages, 0};
  for (; call.stage < schedule->stages + schedule->stage_count && !call.fault; ++call.stage) {
    if (call.stage->threads > 1) schedule->parallel(work_in_team, &call, call.stage->threads, 0);
    else work(call, 0, 1);
  }
  __builtin_free(memory);
  return call.fault;
}
