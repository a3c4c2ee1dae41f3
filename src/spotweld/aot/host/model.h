// A loaded package.
#pragma once

#include <future>

#include "weights.h"

namespace spotweld {

class Model {
 public:
  const Folder folder;
  const Json program;
  const Signature signature;
  const Device device;

  // Reading the weights, loading NVIDIA's libraries and starting the GPU each take a while.
  static std::unique_ptr<Model> open(const char* path, const spotweld_settings& settings) {
    if (settings.threads < 0) fail(SPOTWELD_BAD_ARGUMENT, "the number of threads cannot be negative");
    const Folder folder(path);
    auto stored = std::async(std::launch::async, [&] { return folder.read(WEIGHTS); });
    folder.check_all_but(WEIGHTS);
    return folder.about("program.json", [&] {
      std::unique_ptr<Model> model(new Model(folder, settings));
      blaming(SPOTWELD_FAILED, "", [&] { model->start(settings, stored); });
      return model;
    });
  }

  ~Model() {
    const Device::Current current(device);
    if (sessions) sessions->wait();
    weights.reset(), sessions.reset(), kernels.reset();
  }

  std::shared_ptr<Tape> shape(const spotweld_tensor* inputs, int input_count, spotweld_tensor* outputs, int output_count) {
    Words key = signature.symbols(inputs, input_count, output_count);
    key.push_back(kernels->team.threads);
    std::shared_ptr<Tape> tape = calls.program.tape_for(key);
    signature.check_relations(inputs, tape->sizes);
    signature.shape_outputs(outputs, tape->sizes);
    return tape;
  }

  void run(const spotweld_tensor* inputs, int input_count, spotweld_tensor* outputs, int output_count, void* stream) {
    const std::shared_ptr<Tape> tape = shape(inputs, input_count, outputs, output_count);
    std::vector<Operand> operands;
    for (int at = 0; at < input_count; ++at) operands.push_back(checked(signature.inputs[at], inputs[at], true));
    for (int at = 0; at < output_count; ++at) operands.push_back(checked(signature.outputs[at], outputs[at], false));
    check_overlaps(operands), check_stream(stream);
    // The kernels need not serve an empty size that leaves nothing to write.
    const auto is_empty = [](const Operand& operand) { return !operand.bytes; };
    const auto is_idle = [](const Operand& operand) { return !operand.is_written || !operand.bytes; };
    if (std::any_of(operands.begin(), operands.begin() + input_count, is_empty) &&
        std::all_of(operands.begin(), operands.end(), is_idle))
      return;
    weights->with_current([&](const WeightSet& set) {
      sessions->with_one(stream, [&](Session& session) { run(session, set, tape, operands, stream); });
    });
  }

  void replace_weights(const NamedTensors& given) { weights->replace(given, *kernels); }

 private:
  static constexpr const char* WEIGHTS = "weights.safetensors";
  static constexpr i64 NEEDED_ALIGNMENT = 16;

  struct Operand {
    const Parameter* parameter;
    char* data;
    i64 bytes;
    bool is_read, is_written;

    i64 staged_bytes() const { return i64(data) % NEEDED_ALIGNMENT ? (bytes + 255) / 256 * 256 : 0; }
  };

  Routine calls;
  const bool uses_graphs;
  std::optional<Kernels> kernels;
  std::optional<Sessions> sessions;
  std::optional<Weights> weights;

  Model(const Folder& opened, const spotweld_settings& settings)
      : folder(opened), program(folder.read_json("program.json")), signature(folder.manifest, program),
        device(folder.manifest["target"], settings.gpu), calls(program["calls"]),
        uses_graphs(settings.cuda_graphs && device.cuda) {}

  template <class Work>
  std::future<void> starting(const char* library, Work work) {
    return std::async(std::launch::async, [=] {
      const Device::Current current(device);
      const std::string preface = std::string("the package needs ") + library + " on the library path: ";
      if (kernels->needs(library)) blaming(SPOTWELD_WRONG_MACHINE, preface, work);
    });
  }

  void start(const spotweld_settings& settings, std::future<FileContents>& stored) {
    const Device::Current current(device);
    kernels.emplace(folder, device, program, settings);
    sessions.emplace(device, *kernels);
    weights.emplace(device, folder.manifest, program, signature, calls, *sessions);
    auto cublas = starting("cublasLt", [&] { CublasLt::get().handle_for(device.index); });
    auto cudnn = starting("cudnn", [&] { prepare_for_the_example(); });
    const FileContents file = stored.get();
    const NamedTensors tensors = folder.about(WEIGHTS, [&] { return parse_safetensors(file); });
    std::exception_ptr error;  // a missing library explains it better
    try {
      replace_weights(tensors);
    } catch (...) {
      error = std::current_exception();
    }
    cublas.get(), cudnn.get();
    if (error) std::rethrow_exception(error);
  }

  // cuDNN compiles attention when it first meets it.
  void prepare_for_the_example() {
    Words key = program["example"].words();
    key.push_back(kernels->team.threads);
    const std::shared_ptr<Tape> tape = calls.program.tape_for(key);
    Cudnn::get();
    blaming(SPOTWELD_FAILED, "", [&] {
      sessions->with_one(nullptr, [&](Session& session) {
        for (const Json& graph : calls.record["graphs"].items) kernels->plan(graph, tape->sizes, session.cudnn_handle());
      });
    });
  }

  Operand checked(const Parameter& parameter, const spotweld_tensor& given, bool is_input) const {
    const i64 bytes = parameter.check_buffer(given);
    if (bytes && !device.reaches(given.data))
      fail(SPOTWELD_BAD_ARGUMENT, parameter.title, " is not in memory that GPU ", device.index, " can reach");
    return {&parameter, bytes ? (char*)given.data : nullptr, bytes, is_input, !is_input || parameter.is_overwritten()};
  }

  static void check_overlaps(const std::vector<Operand>& operands) {
    for (const Operand& a : operands)
      for (const Operand& b : operands)
        if (a.is_written && &a != &b && a.data < b.data + b.bytes && b.data < a.data + a.bytes)
          fail(SPOTWELD_BAD_ARGUMENT, a.parameter->title, " is written, and so must not overlap ", b.parameter->title);
  }

  void check_stream(void* stream) const {
    int state = 0;
    if (device.cuda) device.cuda->check(device.cuda->is_capturing(stream, &state));
    if (state) fail(SPOTWELD_BAD_ARGUMENT, "the stream is being captured: use the cuda_graphs setting instead");
  }

  void run(Session& session, const WeightSet& set, const std::shared_ptr<Tape>& tape,
           const std::vector<Operand>& operands, void* stream) {
    i64 staged_bytes = 0;
    for (const Operand& operand : operands) staged_bytes += operand.staged_bytes();
    char* spare = session.staging(staged_bytes, stream);
    Addresses addresses = set.addresses;
    Words used;
    for (const Operand& operand : operands) {
      if (operand.staged_bytes() && operand.is_read) device.copy(spare, operand.data, operand.bytes, stream);
      used.push_back(i64(operand.staged_bytes() ? spare : operand.data));
      addresses.of[operand.is_read ? Routine::INPUT : Routine::OUTPUT].push_back(used.back());
      spare += operand.staged_bytes();
    }
    if (uses_graphs) {
      Words key = used;
      key.insert(key.end(), tape->sizes.begin(), tape->sizes.begin() + calls.program.symbols);
      key.push_back(set.generation);
      session.replay(calls, tape, addresses, stream, key);
    } else {
      session.run(calls, tape, addresses, stream);
    }
    for (size_t at = 0; at < operands.size(); ++at)
      if (operands[at].staged_bytes() && operands[at].is_written)
        device.copy(operands[at].data, (void*)used[at], operands[at].bytes, stream);
  }
};

}  // namespace spotweld
