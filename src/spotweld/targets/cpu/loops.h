// Reductions over lanes, and threads.

namespace sw {

template <class R, class Count, class... T> SW_FN void accumulate(R& total, Count count, T... x) {
  const R before = total;
  total.add(x...);
  if constexpr (!same<Count, Full>)
    total = total.zip(before, [&](auto now, auto old) { return where(first_lanes(count), now, old); });
}

template <class R> SW_FN auto across_lanes(R lanes) {
  auto total = lanes.zip(lanes, [](auto x, auto) { return x[0]; });
  for (int lane = 1; lane < W; ++lane)
    total.merge(lanes.zip(lanes, [&](auto x, auto) { return x[lane]; }));
  return total;
}

// A long float32 sum gathers its blocks in float64.
template <class R, class Block> SW_FN void gather_block(R& total, Block block) {
  if constexpr (same<R, Sum<f64>>) total.add(block.result());
  else total.merge(block);
}

template <class R, class T> SW_FN Vec<T> scan(R& carry, Vec<T> x, int count) {
  return lanewise(count, [&](int lane) { return carry.add(x[lane]), T(carry.result()); });
}

using Task = int (*)(const Word* p, const Word* s, char* workspace, i64 task, i64 tasks);

// Returns the fault of some task that had one, or zero.
static int run(Task task, const Word* p, const Word* s, char* workspace, i64 tasks, int threads) {
  int fault = 0;
  if (threads > 1) {
#pragma omp parallel for num_threads(threads) schedule(static) reduction(max : fault)
    for (i64 i = 0; i < tasks; ++i) fault = max(fault, task(p, s, workspace, i, tasks));
  } else {
    for (i64 i = 0; i < tasks && !fault; ++i) fault = task(p, s, workspace, i, tasks);
  }
  return fault;
}

// Where the share of one of `tasks` begins.
SW_FN i64 share(i64 total, i64 task, i64 tasks) { return total / tasks * task + min(task, total % tasks); }

}  // namespace sw
