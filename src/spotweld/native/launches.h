// Launches our own kernels, on a GPU and on the CPU.
#pragma once

#include <algorithm>

#include "library.h"

namespace spotweld {

struct CudaDriver : Library {
  CudaDriver() : Library({"libcuda.so.1"}) {}
  const Function<> launch = function("cuLaunchKernelEx");
  const Function<> get_context = function("cuCtxGetCurrent");
  const Function<> set_context = function("cuCtxSetCurrent");
  const Function<> error_name = function("cuGetErrorName");
  const Function<> error_text = function("cuGetErrorString");

  static const CudaDriver& get() {
    static const CudaDriver driver;
    return driver;
  }

  void check(int status) const {
    if (!status) return;
    const char *name = nullptr, *text = nullptr;
    error_name(status, &name), error_text(status, &text);
    throw Error("CUDA error " + (name ? name : std::to_string(status)) + ": " + (text ? text : ""));
  }

  // A thread that has made no CUDA call yet has no context. Any other keeps the one that it has.
  template <class Attempt>
  int in_context(void* context, Attempt attempt) const {
    const int status = attempt();
    void* current = nullptr;
    if (!status || get_context(&current) || current) return status;
    check(set_context(context));
    return attempt();
  }
};

struct LaunchAttribute { unsigned id, padding, values[16]; };  // CUlaunchAttribute
struct LaunchConfig {                                          // CUlaunchConfig
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Another compiler's kernel. Each of its parameters is the low end of a word.
struct ForeignKernel : Kernel {
  void* function;
  LaunchConfig config;
  Words parameters;
  Words places;  // among them, of each word of a call
  void* cuda_context = nullptr;

  void launch(Context& context, const Words& words) const override {
    const CudaDriver& driver = CudaDriver::get();
    thread_local Words values;
    thread_local std::vector<void*> pointers;
    values = parameters, pointers.clear();
    for (size_t at = 0; at < places.size(); ++at) values.at(places[at]) = words.at(at);
    for (i64& value : values) pointers.push_back(&value);
    LaunchConfig own = config;
    own.stream = context.stream;
    context.leave_host();
    driver.check(driver.in_context(cuda_context, [&] {
      return driver.launch(&own, function, pointers.data(), (void**)nullptr);
    }));
  }
};

// Each grid's only parameter is the words of the call, the workspace, and then its constants.
struct CudaKernel : Kernel {
  struct Grid {
    void* function;
    unsigned blocks, threads, shared_bytes, cluster;
    Words constants;
    unsigned tensor_maps = 0;  // whose descriptions end the constants
  };
  std::vector<Grid> grids;
  i64 workspace_bytes = 0;
  // Set if the first grid only zeroes counters that the others leave zeroed. Each of the first streams
  // then keeps its own here, which saves that launch. If they are not the whole workspace, their
  // address replaces the last grid's second constant, which is otherwise zero.
  struct Counters { char* first; i64 streams, bytes; } counters{};
  void* cuda_context = nullptr;
  bool starts_early = false;  // overlaps the end of the launch before: see await_previous_launch

  // A MIG slice, a green context or an MPS limit may have no room for a cluster. The largest is in
  // the first grid, or in a GEMM's, so no result is written when that shows. False if there is no other way.
  virtual bool launch_without_clusters(Context&, const Words&) const { return false; }

  void launch(Context& context, const Words& words) const override {
    if (is_refused.value && launch_without_clusters(context, words)) return;
    char* const kept = counters.first ? counters_of(context.stream) : nullptr;
    char* const workspace = workspace_bytes > (kept ? counters.bytes : 0) ? context.scratch(workspace_bytes) : kept;
    context.leave_host();
    for (const Grid& grid : grids) {
      if (kept && &grid == grids.data()) continue;
      const int status = launch(grid, context.stream, words, workspace, kept != workspace && &grid == &grids.back() ? kept : nullptr);
      if (is_too_large(status) && grid.cluster > 1 && (&grid == grids.data() || grid.tensor_maps)) {
        is_refused.value = true;
        if (launch_without_clusters(context, words)) return;
      }
      CudaDriver::get().check(status);
    }
  }

 private:
  struct Flag {  // that can be copied
    std::atomic<bool> value{false};
    Flag() = default;
    Flag(const Flag& other) : value(other.value.load()) {}
  };
  mutable Flag is_refused;

  // None during a capture, since the graph may be replayed on any stream.
  char* counters_of(void* stream) const {
    static const auto is_capturing = CudaDriver::get().function("cuStreamIsCapturing");
    static const auto get_id = CudaDriver::get().function("cuStreamGetId");
    static std::mutex mutex;
    static std::map<uint64_t, i64> numbers;  // handles are used again, but ids are not
    int captures = 0;
    uint64_t id = 0;
    if (is_capturing(stream, &captures) || captures || get_id(stream, &id)) return nullptr;
    const std::lock_guard lock(mutex);
    if (i64(numbers.size()) < counters.streams) numbers.try_emplace(id, numbers.size());
    const auto found = numbers.find(id);
    return found == numbers.end() ? nullptr : counters.first + found->second * counters.bytes;
  }

  static bool is_too_large(int status) {
    constexpr int INVALID_VALUE = 1, OUT_OF_RESOURCES = 701, INVALID_CLUSTER_SIZE = 912;
    return status == INVALID_VALUE || status == OUT_OF_RESOURCES || status == INVALID_CLUSTER_SIZE;
  }

  int launch(const Grid& grid, void* stream, const Words& words, char* workspace, char* kept) const {
    constexpr unsigned CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6;
    const CudaDriver& driver = CudaDriver::get();
    thread_local Words parameter;
    parameter = words;
    parameter.push_back(i64(workspace));
    parameter.insert(parameter.end(), grid.constants.begin(), grid.constants.end());
    if (kept) parameter[words.size() + 2] = i64(kept);
    alignas(8) LaunchAttribute attributes[] = {{PROGRAMMATIC_STREAM_SERIALIZATION, 0, {1}},
                                               {CLUSTER_DIMENSION, 0, {grid.cluster, 1, 1}}};
    const LaunchConfig config{{grid.blocks, 1, 1}, {grid.threads, 1, 1}, grid.shared_bytes, stream,
                              attributes + !starts_early, unsigned(starts_early + (grid.cluster > 1))};
    void* parameters[] = {parameter.data()};
    return driver.in_context(cuda_context, [&] {
      for (unsigned n = grid.tensor_maps; n > 0; --n) {
        const i64* const description = &grid.constants[grid.constants.size() - MAP_WORDS * n];
        if (const int status = encode(description, parameter, &parameter[parameter.size() - MAP_WORDS * n])) return status;
      }
      return driver.launch(&config, grid.function, parameters, (void**)nullptr);
    });
  }

  // A TMA tensor map of halves, in four dimensions. Its description has the number of the pointer's
  // word, an offset in bytes, four sizes from the fastest, three strides, and the lines of a box.
  static constexpr unsigned MAP_WORDS = 16;
  static int encode(const i64* description, const Words& words, i64* to) {
    constexpr int UINT16 = 1, NOT_INTERLEAVED = 0, SWIZZLE_128B = 3, PROMOTE_128B = 2, FILL_ZEROS = 0;
    static const auto encode_tiled = CudaDriver::get().function("cuTensorMapEncodeTiled");
    const unsigned box[] = {64, unsigned(description[9]), 1, 1}, steps[] = {1, 1, 1, 1};
    alignas(64) i64 map[MAP_WORDS];
    const int status = encode_tiled(&map[0], UINT16, 4u, words[description[0]] + description[1], description + 2,
                                    description + 6, &box[0], &steps[0], NOT_INTERLEAVED, SWIZZLE_128B, PROMOTE_128B, FILL_ZEROS);
    std::copy(map, map + MAP_WORDS, to);
    return status;
  }
};

// `entry` and `schedule` are the function and the record of targets/cpu/launch.h.
struct CpuKernel : Kernel {
  int (*entry)(const void* schedule, const i64* words) = nullptr;
  Words schedule;

  virtual void fail(Context& context, int status) const = 0;

  void launch(Context& context, const Words& words) const override {
    context.leave_host();
    if (const int status = entry(schedule.data(), words.data())) fail(context, status);
  }
};

}  // namespace spotweld
