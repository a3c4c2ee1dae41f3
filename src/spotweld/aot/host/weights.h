// The weights that calls use, and their replacement by a second set that is made beside them.
#pragma once

#include <condition_variable>
#include <utility>

#include "session.h"

namespace spotweld {

struct WeightSet {
  i64 generation = 0;
  // What only folding reads waits in the host's memory. Sets share what was not replaced.
  std::vector<Block> stored, folded;
  Addresses addresses;
};

class Weights {
  const Device& device;
  const Json& program;
  const std::vector<Parameter>& parameters;
  Workspaces& workspaces;
  Routine folding;
  std::map<std::string, i64> numbers;  // -1 for a weight that the model never reads
  std::vector<bool> is_in_calls, is_in_folding;
  const Handle stream;
  std::mutex replacing, mutex;
  std::condition_variable returned;
  std::unique_ptr<const WeightSet> current;
  std::map<i64, i64> users;  // by generation

  std::vector<bool> read_by(const std::vector<const Routine*>& routines) const {
    std::vector<bool> found(parameters.size());
    for (const Routine* routine : routines)
      for (const Words& place : routine->places)
        if (place[1] == Routine::WEIGHT) found.at(place[2]) = true;
    return found;
  }

  std::string on_the_host(const spotweld_tensor& tensor) const {
    std::string copy(bytes_of(tensor.dtype, shape_of(tensor)), 0);
    device.copy(copy.data(), tensor.data, copy.size(), stream.get()), device.finish(stream.get());
    return copy;
  }

  void fold(WeightSet& set, Kernels& kernels) {
    std::vector<Block> uploaded;
    Addresses addresses = set.addresses;
    for (size_t at = 0; at < parameters.size(); ++at) {
      if (!device.cuda || is_in_calls[at]) continue;
      const i64 bytes = parameters[at].bytes();
      char* const copy = uploaded.emplace_back(device.allocate(bytes)).get();
      device.copy(copy, set.stored[at].get(), bytes, stream.get());
      addresses.of[Routine::WEIGHT][at] = i64(copy);
    }
    set.folded.clear(), addresses.of[Routine::FOLDED].clear();
    for (const i64 bytes : program["folded_bytes"].words())
      addresses.of[Routine::FOLDED].push_back(i64(set.folded.emplace_back(device.allocate(bytes)).get()));
    set.addresses.of[Routine::FOLDED] = addresses.of[Routine::FOLDED];
    Workspace workspace(device, kernels);
    workspace.run(folding, folding.program.tape_for({kernels.team.threads}), addresses, stream.get());
    device.finish(stream.get());
  }

 public:
  Weights(const Device& device, const Json& manifest, const Json& program, const std::vector<Parameter>& parameters,
          const std::vector<const Routine*>& calls, Workspaces& workspaces)
      : device(device), program(program), parameters(parameters), workspaces(workspaces),
        folding(program["folding"]), is_in_calls(read_by(calls)), is_in_folding(read_by({&folding})),
        stream(device.new_stream()) {
    for (const Json& name : manifest["unused_weights"].items) numbers[name.text] = -1;
    auto empty = std::make_unique<WeightSet>();
    for (size_t at = 0; at < parameters.size(); ++at) {
      numbers[parameters[at].record["name"].text] = at;
      for (const Json& name : parameters[at].record["aliases"].items) numbers[name.text] = at;
      empty->stored.emplace_back(), empty->addresses.of[Routine::WEIGHT].push_back(0);
    }
    current = std::move(empty);
  }

  template <class Work>
  void with_current(Work work) {
    const auto give_back = [&](const WeightSet* set) {
      const std::lock_guard<std::mutex> lock(mutex);
      if (!--users[set->generation]) returned.notify_all();
    };
    std::unique_lock<std::mutex> lock(mutex);
    ++users[current->generation];
    const std::unique_ptr<const WeightSet, decltype(give_back)> set(current.get(), give_back);
    lock.unlock();
    work(*set);
  }

  void replace(const NamedTensors& given, Kernels& kernels) {
    std::map<i64, const spotweld_tensor*> changed;
    for (const auto& [name, tensor] : given) {
      const auto found = numbers.find(name);
      if (found == numbers.end()) fail(SPOTWELD_BAD_ARGUMENT, "the model has no weight '", name, "'");
      if (found->second < 0) continue;
      parameters[found->second].check_type_and_range(tensor), parameters[found->second].check_buffer(tensor);
      const spotweld_tensor*& known = changed[found->second];
      if (known && known->data != tensor.data && on_the_host(*known) != on_the_host(tensor))
        fail(SPOTWELD_BAD_ARGUMENT, "the names of the ", parameters[found->second].title, " are tied, but '", name,
             "' has other values");
      known = &tensor;
    }
    const std::lock_guard<std::mutex> alone(replacing);
    auto next = std::make_unique<WeightSet>(*current);
    bool refolds = !next->generation++;
    for (const auto& [at, tensor] : changed) {
      const i64 bytes = bytes_of(tensor->dtype, shape_of(*tensor));
      next->stored[at] = is_in_calls[at] ? device.allocate(bytes) : host_block(bytes);
      device.copy(next->stored[at].get(), tensor->data, bytes, stream.get());
      next->addresses.of[Routine::WEIGHT][at] = i64(next->stored[at].get());
      refolds |= is_in_folding[at];
    }
    device.finish(stream.get());
    for (size_t at = 0; at < parameters.size(); ++at)
      if (!next->stored[at]) fail(SPOTWELD_BAD_PACKAGE, "the package lacks the ", parameters[at].title);
    if (refolds) fold(*next, kernels);
    std::unique_lock<std::mutex> lock(mutex);
    const std::unique_ptr<const WeightSet> old = std::exchange(current, std::move(next));
    returned.wait(lock, [&] { return !users[old->generation]; });
    users.erase(old->generation), lock.unlock();
    workspaces.wait();
  }
};

}  // namespace spotweld
