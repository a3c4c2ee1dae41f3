// The engine's host inside Python. It reaches torch only through the functions that it is given,
// so one build serves every release of torch. runtime/program.py describes the records.
#pragma once

#include "objects.h"
// Python's header must come first.
#include "cublas.h"
#include "launches.h"

namespace spotweld {

// The functions of one device.
struct Memory {
  Object stream, allocate, byte, data_ptr;  // `stream` is None on the CPU

  explicit Memory(const Object& record)
      : stream(record.field("stream")), allocate(record.field("allocate")),
        byte(record.field("byte")), data_ptr(record.field("data_ptr")) {}

  Object bytes(i64 count) const { return allocate(Object::single(count), Object::single(1), byte); }
  char* address(const Object& tensor) const { return (char*)data_ptr(tensor).word(false); }
};

// Gives up the interpreter's lock for as long as launch follows launch.
class Interpreter {
  PyThreadState* away = nullptr;

 public:
  void leave() { away = away ? away : PyEval_SaveThread(); }
  void enter() {
    if (away) PyEval_RestoreThread(std::exchange(away, nullptr));
  }
};

template <class Base>
class InPython : public Base {
  Object scratch_tensor;
  i64 scratch_bytes = 0;
  char* scratch_address = nullptr;

 protected:
  const Memory* const memory;

  void drop_scratch() { scratch_tensor = Object(), scratch_bytes = 0; }

 public:
  Interpreter interpreter;

  template <class... Args>
  explicit InPython(const Memory* memory, const Args&... args) : Base(args...), memory(memory) {}
  ~InPython() override { interpreter.enter(); }

  void read_stream() {
    if (memory && memory->stream) this->stream = (void*)memory->stream().word(false);
  }

  void leave_host() override { interpreter.leave(); }

  char* scratch(i64 bytes) override {
    if (bytes > scratch_bytes) {
      interpreter.enter();
      drop_scratch();
      scratch_tensor = memory->bytes(bytes);
      scratch_address = memory->address(scratch_tensor), scratch_bytes = bytes;
    }
    return scratch_address;
  }
};

inline void enter_python(Context& context) {
  if (auto* const run = dynamic_cast<InPython<Run>*>(&context)) run->interpreter.enter();
  else static_cast<InPython<Context>&>(context).interpreter.enter();
}

struct PythonCpuKernel : CpuKernel {
  Object error;  // makes the exception for a status, and keeps the schedule's arrays alive

  void fail(Context& context, int status) const override {
    enter_python(context);
    const Object exception = error(Object::of(status));
    PyErr_SetObject((PyObject*)Py_TYPE(exception.get()), exception.get());
    throw PythonError();
  }
};

// The engine's own kernel in a Python object, if it holds one.
std::shared_ptr<const Kernel> native_kernel(const Object& object);

struct PythonCudaKernel : CudaKernel {
  Object without_clusters;  // returns such a kernel, which it builds once

  bool launch_without_clusters(Context& context, const Words& words) const override {
    enter_python(context);
    const auto kernel = native_kernel(without_clusters());
    kernel->launch(context, words);
    enter_python(context);  // `kernel` holds Python objects
    return true;
  }
};

inline Object arguments_of(const Step& launch, const Words& words) {
  return Object::tuple(words.size(), [&](size_t at) {
    double real;
    std::memcpy(&real, &words[at], 8);
    const bool is_real = launch.operands[2 * at + 1] == Step::REAL;
    return is_real ? Object::own(PyFloat_FromDouble(real)) : Object::of(words[at]);
  });
}

// Any Python function of a launch's pointers and arguments.
struct PythonKernel : Kernel {
  Object function;
  const Step& step;

  PythonKernel(Object function, const Step& step) : function(std::move(function)), step(step) {}

  void launch(Context& context, const Words& words) const override {
    enter_python(context);
    Object::own(PyObject_Call(function.get(), arguments_of(step, words).get(), nullptr));
  }
};

// How to build a Python value from the state of a run.
struct Template {
  enum Kind { OBJECT, SIZE, SLOT, VIEW, LIST, TUPLE };
  i64 kind;
  Object object;
  i64 number;                   // of the size or the slot
  std::vector<Template> items;  // of a view: its shape, strides and offset

  explicit Template(const Object& record)
      : kind(record[0].integer()), object(record[1]),
        number(kind == SIZE || kind == SLOT || kind == VIEW ? object.integer() : 0),
        items(record[2].items<Template>()) {}
};

struct SlotRecord {
  Object allocate, dtype;
  Template shape, strides;
  i64 element_bytes;
  bool is_addressed, is_disturbed = false;

  explicit SlotRecord(const Object& record)
      : allocate(record[0]), dtype(record[1]), shape(record[2]), strides(record[3]),
        element_bytes(record[4].integer()), is_addressed(record[5].integer()) {}
};

struct Placement {
  i64 slot;
  Words path;
  explicit Placement(const Object& record) : slot(record[0].integer()), path(record[1].integers()) {}
};

struct Reading {
  i64 slot;
  Object read;
  explicit Reading(const Object& record) : slot(record[0].integer()), read(record[1]) {}
};

struct CallRecord {
  Object function;  // of a launch, what chooses its kernel
  Template args, keyword_values;
  std::vector<Object> keywords;
  std::vector<Placement> results;
  Words disturbed;  // slots whose memory the call may move
  // A user's kernel has pairs of a slot and the size that gives an offset in bytes, and pairs of a
  // slot and a Step::Word. Its call may return the kernel that does the same for the same signature.
  Words pointers, numbers;

  explicit CallRecord(const Object& record)
      : function(record[0]), args(record[1]), keyword_values(record[3]),
        keywords(record[2].items<Object>()), results(record[4].items<Placement>()),
        disturbed(record[5].integers()), pointers(record[6].integers()), numbers(record[7].integers()) {}
};

struct TorchProgram {
  Program program;
  Memory memory;
  i64 device;  // the index of its GPU, or -1
  bool has_streams;  // some steps run on side streams
  Object enter_device, restore_device, settings, view, retype, check_memory;
  std::vector<SlotRecord> slots;
  std::vector<Placement> inputs;
  std::vector<Reading> symbols;
  std::vector<std::unique_ptr<CallRecord>> calls;  // by step
  Template outputs;

  explicit TorchProgram(const Object& record)
      : program(record.field("code").words()), memory(record.field("memory")),
        device(record.field("device").integer()), has_streams(record.field("has_streams").integer()),
        enter_device(record.field("enter_device")),
        restore_device(record.field("restore_device")), settings(record.field("settings")),
        view(record.field("view")), retype(record.field("retype")),
        check_memory(record.field("check_memory")),
        slots(record.field("slots").items<SlotRecord>()),
        inputs(record.field("inputs").items<Placement>()),
        symbols(record.field("symbols").items<Reading>()), outputs(record.field("outputs")) {
    for (const Object& call : record.field("calls").items<Object>())
      calls.push_back(call ? std::make_unique<CallRecord>(call) : nullptr);
    for (const auto& call : calls)
      for (const i64 slot : call ? call->disturbed : Words()) slots[slot].is_disturbed = true;
  }
};

class TorchRun : public InPython<Run> {
  enum : i64 { LIBRARY_CALLS_ONLY = 8, DETERMINISTIC = 16 };  // beside CublasMatmul's allowances

  TorchProgram& owner;
  std::vector<Object> objects;  // of each slot that is not in the arena
  Object arena_tensor;
  std::vector<std::pair<PyObject*, Object>> typed_arenas;
  i64 settings = 0;

 public:
  explicit TorchRun(TorchProgram& owner)
      : InPython(&owner.memory, owner.program), owner(owner), objects(owner.slots.size()) {}
  ~TorchRun() override { interpreter.enter(); }

  // Clears `args`, so that each dies with its last use. `given` has memory for the outputs.
  Object operator()(const Object& args, const Object& given) {
    for (const Placement& input : owner.inputs) place(input, args), check_memory(input.slot);
    if (PyList_SetSlice(args.get(), 0, PY_SSIZE_T_MAX, nullptr)) throw PythonError();
    for (i64 at = 0; given && at < given.size(); ++at)
      objects[owner.outputs.items.at(at).number] = given[at];
    Words key;
    for (const Reading& symbol : owner.symbols)
      key.push_back(symbol.read(objects[symbol.slot]).integer());
    if (owner.settings) key.push_back(settings = owner.settings().integer());
    tape = owner.program.tape_for(key);
    is_deterministic = settings & DETERMINISTIC;
    read_stream();
    // torch's allocator ties memory to the stream that asks for it, which must be the caller's.
    if (owner.has_streams && tape->arena_bytes) arena = allocate_arena();
    execute();
    interpreter.enter();
    return build(owner.outputs);
  }

 private:
  void locate(i64 slot) {
    if (owner.slots[slot].is_addressed && objects[slot])
      addresses[slot] = memory->address(objects[slot]);
  }

  // Freed storage starts at address 0, so its tensors lie where a process has no memory.
  void check_memory(i64 slot) const {
    const SlotRecord& record = owner.slots[slot];
    if (record.is_addressed && !record.is_disturbed && objects[slot] && size_t(addresses[slot]) < 1 << 22)
      owner.check_memory(objects[slot]);
  }

  void place(const Placement& placement, Object value) {
    for (const i64 key : placement.path) value = value[key];
    objects[placement.slot] = std::move(value);
    locate(placement.slot);
  }

  const Object& arena_as(const Object& dtype) {
    for (const auto& [type, tensor] : typed_arenas)
      if (type == dtype.get()) return tensor;
    return typed_arenas.emplace_back(dtype.get(), owner.retype(arena_tensor, dtype)).second;
  }

  Object view_of(i64 slot, const Template& shape, const Template& strides, i64 offset) {
    const SlotRecord& record = owner.slots[slot];
    const i64 start = tape->offsets[slot];
    const Object& base = start < 0 ? objects[slot] : arena_as(record.dtype);
    offset += start < 0 ? 0 : start / record.element_bytes;
    return owner.view(base, build(shape), build(strides), Object::of(offset));
  }

  Object build(const Template& wanted) {
    const i64 number = wanted.number;
    const auto& items = wanted.items;
    switch (wanted.kind) {
      case Template::OBJECT: return wanted.object;
      case Template::SIZE: return Object::of(tape->sizes[number]);
      case Template::SLOT:
        if (tape->offsets[number] < 0) return objects[number];
        return view_of(number, owner.slots[number].shape, owner.slots[number].strides, 0);
      case Template::VIEW: return view_of(number, items[0], items[1], tape->sizes[items[2].number]);
    }
    const Object tuple = Object::tuple(items.size(), [&](size_t at) { return build(items[at]); });
    return wanted.kind == Template::LIST ? Object::own(PySequence_List(tuple.get())) : tuple;
  }

  char* allocate(i64 slot) override {
    interpreter.enter();
    drop_scratch();
    const SlotRecord& record = owner.slots[slot];
    if (!objects[slot])
      objects[slot] = record.allocate(build(record.shape), build(record.strides), record.dtype);
    locate(slot);
    return addresses[slot];
  }

  char* allocate_arena() override {
    interpreter.enter();
    return memory->address(arena_tensor = memory->bytes(tape->arena_bytes));
  }

  void release(i64 slot) override {
    interpreter.enter();
    objects[slot] = Object();
  }

  i64 number(i64 slot, bool real) override {
    interpreter.enter();
    return objects[slot].word(real);
  }

  std::shared_ptr<const Kernel> choose(i64 step, const Words& words) override {
    interpreter.enter();
    const CallRecord& chooser = *owner.calls[step];
    Object function = chooser.function(build(chooser.args), arguments_of(program.steps[step], words));
    if (auto kernel = native_kernel(function)) return kernel;
    return std::make_shared<PythonKernel>(std::move(function), program.steps[step]);
  }

  std::shared_ptr<const Kernel> choose(const Matmul& matmul) override {
    interpreter.enter();
    if (owner.device < 0 || settings & LIBRARY_CALLS_ONLY) return nullptr;
    return CublasMatmul::prepare(matmul, owner.device, settings);
  }

  void call(i64 step) override {
    const CallRecord& record = *owner.calls[step];
    if (record.pointers.empty()) return void(call_python(record));
    words.clear(), signature.clear();
    for (size_t at = 0; at < record.pointers.size(); at += 2) {
      words.push_back(i64(addresses[record.pointers[at]]) + tape->sizes[record.pointers[at + 1]]);
      signature.push_back(words.back() % 16);
    }
    for (size_t at = 0; at < record.numbers.size(); at += 2)
      signature.push_back(number(record.numbers[at], record.numbers[at + 1] == Step::REAL));
    const auto* const known = tape->choices[step].find(signature);
    if (known && *known) return (*known)->launch(*this, words);
    const Object result = call_python(record);
    if (!known) tape->choices[step].add(signature, native_kernel(result));
  }

  Object call_python(const CallRecord& record) {
    interpreter.enter();
    drop_scratch();
    const Object keywords = record.keywords.empty() ? Object() : Object::own(PyDict_New());
    for (size_t at = 0; at < record.keywords.size(); ++at) {
      const Object value = build(record.keyword_values.items[at]);
      if (PyDict_SetItem(keywords.get(), record.keywords[at].get(), value.get())) throw PythonError();
    }
    const Object result =
        Object::own(PyObject_Call(record.function.get(), build(record.args).get(), keywords.get()));
    for (const Placement& placement : record.results) place(placement, result);
    for (const i64 slot : record.disturbed) locate(slot);
    read_stream();
    return result;
  }
};

}  // namespace spotweld
