// The tensors that a model changes from call to call, and each caller's own copy of them.
#pragma once

#include <random>

#include "call.h"
#include "signature.h"

namespace spotweld {

// Where each tensor lies in a session's memory, and how it starts. The seed comes last.
struct StateLayout {
  static constexpr const char* FILE = "state.safetensors";
  const std::vector<Parameter> tensors;
  Words offsets{0};

  explicit StateLayout(const Folder& folder) : tensors(parameters_of(folder.manifest, "state", "state")) {
    for (const Parameter& tensor : tensors)
      offsets.push_back((offsets.back() + tensor.bytes() + Program::ALIGNMENT - 1) / Program::ALIGNMENT * Program::ALIGNMENT);
    if (tensors.empty()) return;
    for (const auto& [name, values] : folder.about(FILE, [&] { return parse_safetensors(file.emplace(folder.read(FILE))); })) {
      const size_t at = index_of(name);
      if (i64(values.bytes) != tensors[at].bytes()) fail(SPOTWELD_BAD_PACKAGE, "the ", tensors[at].title, " has another size");
      initial.emplace_back(offsets[at], values);
    }
  }

  size_t index_of(const std::string& name) const {
    for (size_t at = 0; at < tensors.size(); ++at)
      if (tensors[at].record["name"].text == name) return at;
    fail(SPOTWELD_BAD_ARGUMENT, "the model has no state '", name, "'");
  }

  i64 seed_offset() const { return offsets.back(); }
  i64 bytes() const { return seed_offset() + sizeof(uint64_t); }

  std::optional<FileContents> file;
  std::vector<std::pair<i64, spotweld_tensor>> initial;  // at their offsets. The others are zeros
};

class Session {
 public:
  const StateLayout& layout;

  Session(const Device& device, const StateLayout& layout)
      : layout(layout), device(device), memory(device.allocate(layout.bytes())), finished(device.new_event()),
        stream(device.new_stream()) {
    std::random_device entropy;
    reset(), seed(uint64_t(entropy()) << 32 | entropy());
  }
  ~Session() {
    if (finished) device.cuda->finish_event(finished.get());
  }

  void reset() {
    const std::lock_guard<std::mutex> lock(mutex);
    in_turn([&] {
      is_spoiled = true, device.zero(memory.get(), layout.seed_offset(), stream.get());
      for (const auto& [offset, values] : layout.initial) device.copy(memory.get() + offset, values.data, values.bytes, stream.get());
    });
    is_spoiled = false;
  }

  // Draws count up from the stored number, so close seeds must lead to distant ones.
  void seed(uint64_t number) {
    number = std::mt19937_64(number)();
    const std::lock_guard<std::mutex> lock(mutex);
    in_turn([&] { device.copy(memory.get() + layout.seed_offset(), &number, sizeof(number), stream.get()); });
  }

  void copy_from(Session& other) {
    if (&other.layout != &layout) fail(SPOTWELD_BAD_ARGUMENT, "the sessions belong to different models");
    if (&other == this) return;
    const std::scoped_lock lock(mutex, other.mutex);
    other.check_whole(), other.precede(stream.get()), is_spoiled = true;
    in_turn([&] { device.copy(memory.get(), other.memory.get(), layout.bytes(), stream.get()); });
    is_spoiled = false;
  }

  void read(const std::string& name, void* to, size_t room) {
    const size_t at = layout.index_of(name), bytes = layout.tensors[at].bytes();
    if (room < bytes || (bytes && !to))
      fail(SPOTWELD_BAD_ARGUMENT, layout.tensors[at].title, " needs a buffer of ", i64(bytes), " bytes");
    const std::lock_guard<std::mutex> lock(mutex);
    check_whole(), in_turn([&] { device.copy(to, memory.get() + layout.offsets[at], bytes, stream.get()); });
  }

  // `call` gets the tensors' addresses. Only a call that is refused is sure to have written nothing.
  template <class Call>
  void serve(void* on, bool writes, Call call) {
    const std::lock_guard<std::mutex> lock(mutex);
    check_whole(), precede(on);
    const auto mark = [&](Session*) {
      if (finished) device.cuda->record_event(finished.get(), on);
    };
    const std::unique_ptr<Session, decltype(mark)> marking(this, mark);
    Words addresses = layout.offsets;
    for (i64& address : addresses) address += i64(memory.get());
    try {
      is_spoiled = writes, call(addresses), is_spoiled = false;
    } catch (const Failure& failure) {
      is_spoiled &= failure.status != SPOTWELD_BAD_ARGUMENT;
      throw;
    }
  }

 private:
  const Device& device;
  const Block memory;
  const Handle finished, stream;  // an event after its latest call, and a stream for its copies
  std::mutex mutex;
  bool is_spoiled = false;

  void check_whole() const {
    if (is_spoiled)
      fail(SPOTWELD_BAD_ARGUMENT, "an earlier call failed midway, and may have changed a part of this session's state: reset it");
  }

  void precede(void* later) const {
    if (finished) device.cuda->check(device.cuda->stream_waits(later, finished.get(), 0u));
  }

  template <class Work>
  void in_turn(Work work) {
    precede(stream.get()), work(), device.finish(stream.get());
  }
};

}  // namespace spotweld
