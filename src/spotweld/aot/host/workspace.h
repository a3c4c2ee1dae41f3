// What one call needs to itself: temporaries, cuDNN's handle and CUDA graphs. Calls take turns.
#pragma once

#include <utility>

#include "fourier.h"
#include "kernels.h"

namespace spotweld {

// One Plan of a package.
struct Routine {
  enum Source { INPUT, OUTPUT, WEIGHT, FOLDED, STATE, SOURCES };
  const Json& record;
  Program program;
  std::vector<Words> places;      // a slot, its Source, and its index there
  std::map<i64, i64> sized_late;  // slots whose bytes depend on data, with those sizes
  std::map<const Json*, Routine> bodies;
  bool waits = false;  // the host takes part, so that no CUDA graph can hold it

  explicit Routine(const Json& record) : record(record), program(record["code"].words()) {
    for (const Json& place : record["places"].items) places.push_back(place.words());
    for (const Json& pair : record.optional("sized_late").items) sized_late[pair.at(0).integer()] = pair.at(1).integer();
    for (const Json& step : record["steps"].items) {
      waits |= step.find("kind") != nullptr;
      for (const Json& body : step.optional("bodies").items) bodies.emplace(&body, body);
    }
  }

  // Symbols that are read from data start as zeros.
  std::shared_ptr<Tape> tape_for(Words symbols) { return symbols.resize(program.symbols), program.tape_for(symbols); }
};

struct Addresses {
  Words of[Routine::SOURCES];
};

// The memory that a workspace's recent calls needed. Times count the calls of the whole model.
struct Demand {
  i64 bytes = 0, time = 0, repeats = 0;

  void note(i64 needed, i64 now, i64 window) {
    if (now - time > window || needed > 2 * bytes) *this = {needed, now, 0};
    else if (2 * needed >= bytes) *this = {std::max(bytes, needed), now, repeats + 1};
  }

  bool is_steady(i64 now, i64 window) const { return repeats >= 2 && now - time <= window; }
};

class Workspace {
 public:
  const Handle finished;  // an event after its latest call
  void* latest_stream = nullptr;
  bool is_busy = false;
  Demand demand;
  i64 kept_bytes = 0;  // as of its latest call, for others to read while it is busy

  Workspace(const Device& device, Kernels& kernels) : finished(device.new_event()), device(device), kernels(kernels) {}
  ~Workspace() { wait(); }

  void wait() const {
    if (finished) device.cuda->finish_event(finished.get());
  }

  const Handle& cudnn_handle() {
    if (!cudnn) cudnn = Cudnn::get().new_handle(device);
    return cudnn;
  }

  i64 held_bytes() const { return arena.bytes + scratch.bytes + staged.bytes + pooled.bytes; }

  // Since it was last asked.
  i64 take_needed_bytes() {
    return std::exchange(arena.needed, 0) + std::exchange(scratch.needed, 0) + std::exchange(staged.needed, 0) +
           std::exchange(pooled.needed, 0);
  }

  void release_memory() { wait(), graphs.clear(), arena = {}, scratch = {}, staged = {}, pooled = {}, pool.clear(); }

  // Memory for the copies of buffers that are not aligned.
  char* staging(i64 bytes, void* stream) { return room(staged, bytes, stream); }

  // Gives the sizes as they are at the end.
  std::shared_ptr<Tape> run(Routine& routine, const std::shared_ptr<Tape>& tape, const Addresses& addresses, void* stream);

  // Runs a routine whose one result is `count` integers, and waits for them.
  Words evaluate(Routine& routine, const Words& key, Addresses addresses, size_t count, void* stream) {
    Words values(count);
    char* const result = room(extremes, count * sizeof(i64), stream);
    addresses.of[Routine::OUTPUT] = {i64(result)};
    run(routine, routine.tape_for(key), addresses, stream);
    device.copy(values.data(), result, count * sizeof(i64), stream), device.finish(stream);
    return values;
  }

  // `key` holds all that differs between calls. The first call with it prepares every kernel.
  void replay(Routine& routine, const std::shared_ptr<Tape>& tape, const Addresses& addresses, void* stream,
              const Words& key) {
    auto found = graphs.find(key);
    if (found == graphs.end()) {
      run(routine, tape, addresses, stream);
      if (graphs.size() >= MOST_GRAPHS) forget_one();
      graphs[key] = {tape, nullptr, {}, ++clock, scratch.needed};
      return;
    }
    Graph& graph = found->second;
    if (!graph.instance) record(graph, routine, addresses);
    graph.last_use = ++clock, arena.needed = tape->arena_bytes, scratch.needed = graph.scratch_bytes;
    device.cuda->check(device.cuda->launch_graph(graph.instance.get(), stream));
  }

 private:
  static constexpr size_t MOST_GRAPHS = 64;
  struct Room {
    Block block;
    i64 bytes = 0, needed = 0;
  };
  struct Graph {
    std::shared_ptr<Tape> tape;
    Handle instance;
    std::vector<std::shared_ptr<const CudnnPlan>> plans;  // which own code that it runs
    i64 last_use, scratch_bytes;
  };

  const Device& device;
  Kernels& kernels;
  Room arena, scratch, staged, extremes, pooled;  // the last only counts the pool
  std::multimap<i64, Block> pool;
  Handle cudnn, capture_stream;
  Transforms transforms{device};
  std::map<Words, Graph> graphs;
  Graph* recording = nullptr;
  i64 clock = 0;

  char* room(Room& room, i64 bytes, void* stream) {
    room.needed = std::max(room.needed, bytes);
    if (bytes <= room.bytes) return room.block.get();
    if (recording) throw Error("a library asked for more scratch memory while a CUDA graph was recorded");
    if (room.block) device.finish(stream), graphs.clear();
    const i64 wanted = std::max(bytes, room.bytes + room.bytes / 4);
    room = {};
    room = {device.allocate(wanted), wanted, bytes};
    return room.block.get();
  }

  // Memory for what is sized as a call goes. It is free again once the pool alone holds it.
  Block borrow(i64 bytes) {
    i64 size = Program::ALIGNMENT;
    while (size < bytes && size < i64(1) << 62) size *= 2;
    auto found = pool.lower_bound(size);
    while (found != pool.end() && found->second.use_count() > 1) ++found;
    if (found == pool.end()) found = pool.emplace(size, device.allocate(size)), pooled.bytes += size;
    pooled.needed = std::min(pooled.needed + size, pooled.bytes);
    return found->second;
  }

  void forget_one() {
    const auto oldest = std::min_element(graphs.begin(), graphs.end(), [](auto& a, auto& b) {
      return a.second.last_use < b.second.last_use;
    });
    if (oldest->second.instance) wait();
    graphs.erase(oldest);
  }

  // On a stream of our own: the caller's may be the default one, which cannot be captured.
  void record(Graph& graph, Routine& routine, const Addresses& addresses) {
    constexpr int RELAXED = 2;
    const Cuda& cuda = *device.cuda;
    if (!capture_stream) capture_stream = device.new_stream();
    void *const stream = capture_stream.get(), *captured = nullptr, *instance = nullptr;
    std::exception_ptr error;
    cuda.check(cuda.begin_capture(stream, RELAXED));
    try {
      recording = &graph, run(routine, graph.tape, addresses, stream);
    } catch (...) {
      error = std::current_exception();
    }
    recording = nullptr;
    const int status = cuda.end_capture(stream, &captured);
    const Handle owned = captured ? device.owning(captured, cuda.destroy_graph) : nullptr;
    if (error) std::rethrow_exception(error);
    cuda.check(status), cuda.check(cuda.instantiate(&instance, captured, uint64_t(0)));
    graph.instance = device.owning(instance, cuda.destroy_instance);
  }

  class Call;
};

// Hands each call a workspace, and makes its stream wait for that workspace's previous call.
class Workspaces {
  static constexpr size_t ENOUGH = 8;  // beyond which a call queues behind another stream's
  static constexpr i64 ALWAYS_KEPT = i64(256) << 20;  // bytes, in all workspaces together
  static constexpr i64 WINDOW = 16;                   // calls, for each workspace
  const Device& device;
  Kernels& kernels;
  std::mutex mutex;
  std::vector<std::unique_ptr<Workspace>> all;
  i64 calls = 0, kept_bytes = 0;

  void count_memory(Workspace& workspace) {
    kept_bytes += workspace.held_bytes() - std::exchange(workspace.kept_bytes, workspace.held_bytes());
  }

  // Beyond ALWAYS_KEPT, memory stays only while calls keep needing it.
  void put_back(Workspace& used) {
    std::unique_lock<std::mutex> lock(mutex);
    const i64 window = WINDOW * all.size();
    used.demand.note(used.take_needed_bytes(), ++calls, window);
    count_memory(used), used.is_busy = false;
    for (size_t at = 0; at < all.size() && kept_bytes > ALWAYS_KEPT; ++at) {
      Workspace& workspace = *all[at];
      if (workspace.is_busy || !workspace.kept_bytes || workspace.demand.is_steady(calls, window)) continue;
      workspace.is_busy = true;
      lock.unlock(), workspace.release_memory(), lock.lock();
      count_memory(workspace), workspace.is_busy = false;
    }
  }

  Workspace& take(void* stream) {
    const std::lock_guard<std::mutex> lock(mutex);
    const auto idle = [&](auto suits) -> Workspace* {
      for (const auto& workspace : all)
        if (!workspace->is_busy && suits(*workspace)) return workspace.get();
      return nullptr;
    };
    Workspace* found = idle([&](Workspace& s) { return !device.cuda || s.latest_stream == stream; });
    if (!found) found = idle([&](Workspace& s) { return !device.cuda->query_event(s.finished.get()); });
    if (!found) found = idle([&](Workspace&) { return all.size() >= ENOUGH; });
    if (!found) found = all.emplace_back(new Workspace(device, kernels)).get();
    found->is_busy = true, found->latest_stream = stream;
    return *found;
  }

 public:
  Workspaces(const Device& device, Kernels& kernels) : device(device), kernels(kernels) {}

  template <class Work>
  void with_one(void* stream, Work work) {
    const auto give_back = [&](Workspace* workspace) {
      if (device.cuda) device.cuda->record_event(workspace->finished.get(), stream);
      put_back(*workspace);
    };
    const std::unique_ptr<Workspace, decltype(give_back)> workspace(&take(stream), give_back);
    if (device.cuda) device.cuda->check(device.cuda->stream_waits(stream, workspace->finished.get(), 0u));
    work(*workspace);
  }

  // For the device's work of the calls that have returned.
  void wait() {
    std::unique_lock<std::mutex> lock(mutex);
    for (size_t at = 0; at < all.size(); ++at) {
      const Workspace& workspace = *all[at];
      lock.unlock(), workspace.wait(), lock.lock();
    }
  }
};

}  // namespace spotweld
