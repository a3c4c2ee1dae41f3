// One run of a routine, with the steps that the engine leaves to its host: see aot/steps.py.
#pragma once

#include "workspace.h"

namespace spotweld {

class Workspace::Call : public Run {
  Workspace& workspace;
  Routine& routine;
  const Json& record;
  std::map<i64, Block> borrowed;  // by slot
  const bool follows_writes;      // to the caller's tensors or the state

 public:
  Call(Workspace& workspace, Routine& routine, const std::shared_ptr<Tape>& sizes, const Addresses& given, char* memory,
       void* on, bool follows_writes)
      : Run(routine.program), workspace(workspace), routine(routine), record(routine.record), follows_writes(follows_writes) {
    tape = sizes, stream = on, arena = memory;
    for (const Words& place : routine.places) addresses.at(place[0]) = (char*)given.of[place[1]].at(place[2]);
  }

  std::shared_ptr<Tape> run() { return execute(), tape; }

 private:
  const Json& detail(i64 step) const { return record["steps"].at(step); }
  i64 size(const Json& number) const { return tape->sizes.at(number.integer()); }
  Words symbols() const { return Words(tape->sizes.begin(), tape->sizes.begin() + program.symbols); }
  bool has_written(i64 step) const { return follows_writes || step > record["first_write"].integer(); }

  Words pointers(const Json& places) const {
    Words all;
    for (const Json& place : places.items) all.push_back(i64(addresses.at(place.at(0).integer())) + size(place.at(1)));
    return all;
  }

  char* scratch(i64 bytes) override { return workspace.room(workspace.scratch, bytes, stream); }
  void release(i64 slot) override { borrowed.erase(slot); }
  i64 number(i64, bool) override { throw Error("a package's kernels take no numbers"); }

  char* allocate(i64 slot) override {
    const auto found = routine.sized_late.find(slot);
    if (found == routine.sized_late.end()) return addresses[slot];  // a result
    return (borrowed[slot] = workspace.borrow(tape->sizes.at(found->second))).get();
  }

  std::shared_ptr<const Kernel> choose(i64 step, const Words&) override {
    return workspace.kernels.launch(record["launches"].at(detail(step).integer()), tape->sizes);
  }

  std::shared_ptr<const Kernel> choose(const Matmul& matmul) override { return workspace.kernels.gemm(matmul); }

  void call(i64 step) override {
    if (program.steps[step].kind == Step::MATMUL) lacks_algorithm(step);
    const std::string& kind = detail(step).optional("kind").text;
    const Words operands = pointers(detail(step)["operands"]);
    if (kind == "Read") read(step, operands.at(0));
    else if (kind == "Check") check(step);
    else if (kind == "Branch") branch(step, operands);
    else if (kind == "Loop") loop(step, operands);
    else if (kind == "Scan") scan(step, operands);
    else if (kind == "GroupedGemm") multiply_groups(step, operands);
    else if (kind == "Fourier") transform(detail(step), operands.at(0));
    else call_cudnn(detail(step), operands);
  }

  [[noreturn]] void lacks_algorithm(i64 step) const {
    fail(SPOTWELD_FAILED, detail(step)["origin"].text, ": cuBLASLt has no algorithm for these sizes");
  }

  template <class... Parts>
  [[noreturn]] void refuse(i64 step, const Parts&... parts) const {
    fail(has_written(step) ? SPOTWELD_FAILED : SPOTWELD_BAD_ARGUMENT, detail(step)["origin"].text, ": ", parts...);
  }

  void call_cudnn(const Json& call, const Words& operands) {
    if (const Json* elements = call.find("elements"); elements && !size(*elements)) return;
    blaming(SPOTWELD_FAILED, call["origin"].text + ": ", [&] {
      const Json& graph = record["graphs"].at(call["graph"].integer());
      const auto plan = workspace.kernels.plan(graph, tape->sizes, workspace.cudnn_handle());
      if (workspace.recording) workspace.recording->plans.push_back(plan);
      plan->launch(*this, workspace.cudnn_handle().get(), operands);
    });
  }

  void transform(const Json& call, i64 from) {
    const auto own = [&](size_t at) { return size(call["sizes"].at(at)); };
    blaming(SPOTWELD_FAILED, call["origin"].text + ": ", [&] {
      workspace.transforms.run({own(0), own(1), own(2), own(3)}, from, pointers(call["results"]).at(0), stream);
    });
  }

  Words fetch(i64 address, size_t count = 1) const {
    Words values(count);
    workspace.device.copy(values.data(), (void*)address, count * sizeof(i64), stream), workspace.device.finish(stream);
    return values;
  }

  // No size in the arena depends on data, so a new tape leaves its temporaries where they are.
  void read(i64 step, i64 address) {
    const Json &call = detail(step), &sizes = call["sizes"];
    const i64 value = fetch(address)[0], low = size(sizes.at(1)), high = size(sizes.at(2));
    const bool fits = value >= low && value <= high;
    if (const Json* binds = call.find("binds"); binds && fits) {
      Words key = symbols();
      key.at(binds->at(0).integer()) = value / binds->at(1).integer();
      tape = routine.tape_for(key);
    }
    if (fits && value == size(sizes.at(0))) return;
    if (!call["text"].text.empty()) refuse(step, call["text"].text);
    const char* const bound = fits ? "" : value < low ? "at least " : "at most ";
    refuse(step, "the data give ", value, ", but the model needs ", bound, fits ? size(sizes.at(0)) : value < low ? low : high);
  }

  void check(i64 step) const {
    if (size(detail(step)["sizes"].at(0)) < 0) refuse(step, detail(step)["text"].text);
  }

  void run_body(i64 step, size_t which, const Words& inputs, const Words& results) {
    Routine& body = routine.bodies.at(&detail(step)["bodies"].at(which));
    const std::shared_ptr<Tape> sizes = body.tape_for(symbols());
    const Block memory = workspace.borrow(sizes->arena_bytes);
    Call(workspace, body, sizes, {{inputs, results}}, memory.get(), stream, has_written(step)).run();
  }

  // The buffers for a body's results: the step's own where it has them, and else new ones.
  Words results(i64 step, std::vector<Block>& held, bool are_all_new = false) {
    Words all;
    for (const Json& result : detail(step)["results"].items) {
      const i64 slot = are_all_new ? -1 : result.at(0).integer();
      all.push_back(i64(slot < 0 ? held.emplace_back(workspace.borrow(size(result.at(1)))).get() : addresses.at(slot)));
    }
    return all;
  }

  void branch(i64 step, Words operands) {
    const auto& sizes = detail(step)["sizes"].items;
    const i64 choice = sizes.empty() ? fetch(operands.at(0))[0] : size(sizes[0]);
    if (sizes.empty()) operands.erase(operands.begin());
    std::vector<Block> held;
    run_body(step, choice < 0, operands, results(step, held));
  }

  void loop(i64 step, Words operands) {
    std::vector<Block> held{workspace.borrow(sizeof(i64))};
    const i64 goes_on = i64(held[0].get());
    const Words buffers[] = {results(step, held), results(step, held, true)};  // which take turns
    for (int turn = 0; run_body(step, 0, operands, {goes_on}), fetch(goes_on)[0]; turn ^= 1) {
      run_body(step, 1, operands, buffers[turn]);
      std::copy(buffers[turn].begin(), buffers[turn].end(), operands.begin());
    }
    settle(step, buffers[0], operands, buffers[0].size());
  }

  i64 result_bytes(i64 step, size_t at) const { return size(detail(step)["results"].at(at).at(1)); }

  // Brings the last carried values into the step's own results.
  void settle(i64 step, const Words& own, const Words& carried, size_t count) {
    for (size_t at = 0; at < count; ++at)
      if (carried[at] != own[at]) workspace.device.copy((void*)own[at], (void*)carried[at], result_bytes(step, at), stream);
  }

  void scan(i64 step, Words operands) {
    constexpr i64 SLICE_ALIGNMENT = 16;
    const auto own = [&](size_t at) { return size(detail(step)["sizes"].at(at)); };
    const size_t carried = own(1);
    std::vector<Block> held;
    Words made = results(step, held), spare;  // their carried values take turns
    const Words first = made;
    for (size_t at = 0; at < carried; ++at) spare.push_back(i64(held.emplace_back(workspace.borrow(result_bytes(step, at))).get()));
    for (i64 left = own(0); left > 0; --left) {
      run_body(step, 0, operands, made);
      for (size_t at = 0; at < carried; ++at) operands[at] = made[at], std::swap(made[at], spare[at]);
      for (size_t at = carried; at < operands.size(); ++at) operands[at] += own(2 + at);
      for (size_t at = carried; at < made.size(); ++at)
        if (detail(step)["results"].at(at).at(0).integer() >= 0)  // or nothing reads it, and it has one slice
          made[at] += (result_bytes(step, at) + SLICE_ALIGNMENT - 1) / SLICE_ALIGNMENT * SLICE_ALIGNMENT;
    }
    settle(step, first, operands, carried);
  }

  void multiply_groups(i64 step, const Words& operands) {
    const auto own = [&](size_t at) { return size(detail(step)["sizes"].at(at)); };
    const i64 rows = own(1), k = own(3), n = own(4), result = pointers(detail(step)["results"]).at(0);
    Matmul matmul{own(0), Matmul::NONE, 1, 1, 1, 0, n, k, {{0, n, 1}, {0, k, 1}, {}, {0, own(6), own(7)}}};
    const i64 unit = matmul.element_bytes();
    i64 start = 0, group = 0;
    for (const i64 end : fetch(operands.at(2), own(2))) {
      if (end < start || end > rows) refuse(step, "the groups' ends must ascend to at most ", rows, ", but ", end, " follows ", start);
      const Words words{result + start * n * unit, operands[0] + start * k * unit, 0, operands[1] + group++ * own(5) * unit, 0};
      const i64 bits = Program::ALIGNMENT | words[Matmul::RESULT] | words[Matmul::A] | words[Matmul::B];
      matmul.m = end - start, start = end, matmul.alignment = bits & -bits;
      if (!matmul.m || !n) continue;
      const std::shared_ptr<const Kernel> kernel = choose(matmul);
      kernel ? kernel->launch(*this, words) : lacks_algorithm(step);
    }
    workspace.device.zero((void*)(result + start * n * unit), (rows - start) * n * unit, stream);
  }
};

inline std::shared_ptr<Tape> Workspace::run(Routine& routine, const std::shared_ptr<Tape>& tape, const Addresses& addresses,
                                            void* stream) {
  return Call(*this, routine, tape, addresses, room(arena, tape->arena_bytes, stream), stream, false).run();
}

}  // namespace spotweld
