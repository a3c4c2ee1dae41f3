// Convolution and attention through cuDNN's backend. ops/cudnn.py writes the descriptors.
#pragma once

#include "device.h"

namespace spotweld {

struct Cudnn : Library {
  Cudnn() : Library({"libcudnn.so.9"}) {}
  const Function<> create = function("cudnnCreate");
  const Function<> destroy = function("cudnnDestroy");
  const Function<> set_stream = function("cudnnSetStream");
  const Function<> create_descriptor = function("cudnnBackendCreateDescriptor");
  const Function<> destroy_descriptor = function("cudnnBackendDestroyDescriptor");
  const Function<> set = function("cudnnBackendSetAttribute");
  const Function<> get_attribute = function("cudnnBackendGetAttribute");
  const Function<> finalize = function("cudnnBackendFinalize");
  const Function<> execute = function("cudnnBackendExecute");
  const Function<const char*> status_text = function<const char*>("cudnnGetErrorString");
  const Function<void> last_error = function<void>("cudnnGetLastErrorString");

  static const Cudnn& get() {
    static const Cudnn library;
    return library;
  }

  std::string explained(int status) const {
    char detail[512] = "";
    last_error(detail, sizeof(detail));
    return std::string(status_text(status)) + ": " + detail;
  }

  void check(int status) const {
    if (status) throw Error("cuDNN error " + explained(status));
  }

  Handle new_handle(const Device& device) const {
    void* handle = nullptr;
    check(create(&handle));
    return device.owning(handle, destroy);
  }
};

// One graph of operations, at one set of sizes.
class CudnnPlan {
  // The values of cudnn_graph.h.
  enum Type { HANDLE = 0, BOOLEAN = 2, INT64 = 3, FLOAT = 4, DOUBLE = 5, POINTER = 6, MODE = 8, NOTE = 11, DESCRIPTOR = 15 };
  enum Kind { ENGINE = 2, CONFIGURATION = 3, HEURISTIC = 4, PLAN = 5, GRAPH = 15, PACK = 16 };
  enum { HEURISTIC_MODE = 200, HEURISTIC_GRAPH, HEURISTIC_RESULTS, CONFIGURATION_ENGINE = 300 };
  enum { PLAN_HANDLE = 400, PLAN_CONFIGURATION, PLAN_WORKSPACE, GRAPH_HANDLE = 800, GRAPH_OPERATIONS };
  enum { PACK_IDS = 1000, PACK_POINTERS, PACK_WORKSPACE = 1003, ENGINE_NOTES = 1303 };
  static constexpr int MODES[] = {3, 2};  // the quick heuristic, then what runs nearly anything
  static constexpr i64 WORKSPACE_LIMIT = i64(1) << 30;

  const Cudnn& cudnn = Cudnn::get();
  const Handle maker;               // cuDNN's handle, which the descriptors refer to
  std::vector<Handle> descriptors;  // in the order of their making
  void* plan = nullptr;
  i64 workspace_bytes = 0;
  mutable Words scalars;  // the bits of the operands that go by value
  mutable std::mutex mutex;

  Handle loose(int kind) const {
    void* descriptor = nullptr;
    cudnn.check(cudnn.create_descriptor(kind, &descriptor));
    return Handle(descriptor, cudnn.destroy_descriptor);
  }

  void* make(int kind) { return descriptors.emplace_back(loose(kind)).get(); }

  template <class Value>
  void set(void* descriptor, int name, int type, Value value) const {
    cudnn.check(cudnn.set(descriptor, name, type, i64(1), &value));
  }

  // An attribute is its name, its type, and values. One that is no size or descriptor is its bits.
  void set(void* descriptor, const Words& attribute, const Words& sizes) const {
    const int type = attribute.at(1);
    Words values(attribute.begin() + 2, attribute.end());
    for (i64& value : values)
      value = type == INT64 ? sizes.at(value) : type == DESCRIPTOR ? i64(descriptors.at(value).get()) : value;
    cudnn.check(cudnn.set(descriptor, int(attribute[0]), type, i64(values.size()), values.data()));
  }

  std::vector<void*> suggested(void* graph, int mode) {
    void* const heuristic = make(HEURISTIC);
    set(heuristic, HEURISTIC_GRAPH, DESCRIPTOR, graph), set(heuristic, HEURISTIC_MODE, MODE, mode);
    const auto results = [&](i64 room, void** into) {
      i64 count = 0;
      return cudnn.get_attribute(heuristic, HEURISTIC_RESULTS, DESCRIPTOR, room, &count, into) ? 0 : count;
    };
    std::vector<void*> found(cudnn.finalize(heuristic) ? 0 : results(0, nullptr));
    for (void*& configuration : found) configuration = make(CONFIGURATION);
    if (!found.empty()) found.resize(std::min<i64>(results(found.size(), found.data()), found.size()));
    return found;
  }

  bool is_exact_enough(void* configuration, const Words& refused) const {
    const Handle owned = loose(ENGINE);
    void* engine = owned.get();
    int notes[32];
    i64 count = 0;
    cudnn.check(cudnn.get_attribute(configuration, CONFIGURATION_ENGINE, DESCRIPTOR, i64(1), &count, &engine));
    cudnn.check(cudnn.get_attribute(engine, ENGINE_NOTES, NOTE, i64(10), &count, notes));
    int* const end = notes + std::min<i64>(count, 10);
    return std::find_first_of(notes, end, refused.begin(), refused.end()) == end;
  }

 public:
  CudnnPlan(const Json& record, const Words& sizes, const Handle& maker)
      : maker(maker), scalars(record["scalars"].words()) {
    void* const handle = maker.get();
    for (const Json& described : record["descriptors"].items) {
      void* const descriptor = make(described.at(0).integer());
      for (size_t at = 1; at < described.items.size(); ++at) set(descriptor, described.at(at).words(), sizes);
      cudnn.check(cudnn.finalize(descriptor));
    }
    Words operations = record["operations"].words();
    operations.insert(operations.begin(), {GRAPH_OPERATIONS, DESCRIPTOR});
    void* const graph = make(GRAPH);
    set(graph, operations, sizes), set(graph, GRAPH_HANDLE, HANDLE, handle);
    cudnn.check(cudnn.finalize(graph));
    std::string reason;
    for (const int mode : MODES)
      for (void* const configuration : suggested(graph, mode)) {
        if (!is_exact_enough(configuration, record["refused_notes"].words())) continue;
        plan = make(PLAN);
        set(plan, PLAN_HANDLE, HANDLE, handle), set(plan, PLAN_CONFIGURATION, DESCRIPTOR, configuration);
        if (const int status = cudnn.finalize(plan)) {
          if (reason.empty()) reason = cudnn.explained(status);
          continue;
        }
        i64 count = 0;
        cudnn.check(cudnn.get_attribute(plan, PLAN_WORKSPACE, INT64, i64(1), &count, &workspace_bytes));
        if (workspace_bytes <= WORKSPACE_LIMIT) return;
      }
    throw Error("cuDNN has no engine for these sizes (" + (reason.empty() ? cudnn.explained(3000) : reason) + ")");
  }

  ~CudnnPlan() {
    while (!descriptors.empty()) descriptors.pop_back();
  }

  // Tensors are numbered from 1: first `pointers`, then the scalars.
  void launch(Context& context, void* handle, Words pointers) const {
    for (i64& scalar : scalars) pointers.push_back(i64(&scalar));
    Words ids;
    while (ids.size() < pointers.size()) ids.push_back(ids.size() + 1);
    const Handle pack = loose(PACK);
    cudnn.check(cudnn.set(pack.get(), PACK_IDS, INT64, i64(ids.size()), ids.data()));
    cudnn.check(cudnn.set(pack.get(), PACK_POINTERS, POINTER, i64(ids.size()), pointers.data()));
    set(pack.get(), PACK_WORKSPACE, POINTER, workspace_bytes ? context.scratch(workspace_bytes) : nullptr);
    cudnn.check(cudnn.finalize(pack.get()));
    cudnn.check(cudnn.set_stream(handle, context.stream));
    const std::lock_guard<std::mutex> lock(mutex);  // a plan may not run on two threads at once
    cudnn.check(cudnn.execute(handle, plan, pack.get()));
  }
};

}  // namespace spotweld
