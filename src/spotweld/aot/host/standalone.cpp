// The program that `aot.standalone` puts in a package. It uses the C interface, as any program would.

#include <unistd.h>

#include <chrono>
#include <cmath>
#include <fstream>
#include <functional>

#include "saving.h"

using namespace spotweld;

namespace {

constexpr const char* USAGE =
    "usage: run INPUTS.safetensors [--output FILE] [--expect FILE] [--tolerance T] [--benchmark CALLS]\n"
    "           [--entry NAME] [--seed SEED] [--weights FILE] [--cuda-graphs] [--gpu INDEX] [--threads COUNT]\n";

void check(int status) {
  if (status) throw Error(spotweld_error());
}

struct Arguments {
  std::string inputs;
  std::map<std::string, std::string> values;

  Arguments(int count, char** words) {
    for (int at = 1; at < count; ++at) {
      const std::string word = words[at];
      const auto is = [&](auto... names) { return ((word == names) || ...); };
      if (is("--cuda-graphs", "--help")) values[word] = "1";
      else if (is("--output", "--expect", "--tolerance", "--benchmark", "--weights", "--gpu", "--threads", "--entry", "--seed") && at + 1 < count)
        values[word] = words[++at];
      else if (word[0] != '-' && inputs.empty()) inputs = word;
      else throw Error("cannot make sense of " + word + "\n" + USAGE);
    }
  }

  bool has(const char* name) const { return values.count(name); }

  double number(const char* name, double otherwise) const {
    if (!has(name)) return otherwise;
    char* end = nullptr;
    const double value = std::strtod(values.at(name).c_str(), &end);
    if (*end || !(value >= 0 && value < 1e9)) throw Error(name + std::string(" takes a number that is not negative"));
    return value;
  }
};

struct TensorFile {
  std::string path;
  FileContents contents;
  NamedTensors tensors;

  explicit TensorFile(const std::string& path)
      : path(path), contents(blaming(SPOTWELD_BAD_ARGUMENT, path + ": ", [&] { return FileContents(path); })),
        tensors(blaming(SPOTWELD_BAD_ARGUMENT, path + ": ", [&] { return parse_safetensors(contents); })) {}

  const spotweld_tensor& operator[](const char* name) const {
    for (const auto& [own, tensor] : tensors)
      if (own == name) return tensor;
    throw Error(path + " has no tensor named " + name);
  }
};

// Between a file's row-major elements and those in the order that the package has.
std::string reordered(const char* from, const spotweld_tensor& tensor, const int32_t* order, bool to_package) {
  const i64 size = spotweld_element_bytes(tensor.dtype), bytes = bytes_of(tensor.dtype, shape_of(tensor));
  i64 strides[SPOTWELD_MAX_RANK];
  for (i64 at = tensor.rank, step = size; at--; step *= tensor.shape[order[at]]) strides[order[at]] = step;
  std::string to(bytes, 0);
  for (i64 plain = 0; plain < bytes; plain += size) {
    i64 own = 0;
    for (i64 dim = tensor.rank, rest = plain / size; dim--; rest /= tensor.shape[dim])
      own += rest % tensor.shape[dim] * strides[dim];
    std::memcpy(&to[to_package ? own : plain], from + (to_package ? plain : own), size);
  }
  return to;
}

template <class Type>
double read(const char* at) {
  Type value;
  return std::memcpy(&value, at, sizeof(value)), value;
}

double narrow_float(unsigned bits, int exponent_bits, int fraction_bits, bool has_infinity = true) {
  const unsigned top = (1u << exponent_bits) - 1, ones = (1u << fraction_bits) - 1;
  const unsigned exponent = bits >> fraction_bits & top, fraction = bits & ones;
  double size = std::ldexp(fraction + (exponent ? ones + 1 : 0), int(std::max(exponent, 1u) - top / 2) - fraction_bits);
  if (exponent == top && (has_infinity || fraction == ones)) size = fraction ? NAN : INFINITY;
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

double real_at(const char* at, int dtype) {
  switch (dtype) {
    case SPOTWELD_FLOAT8_E4M3FN: return narrow_float(read<uint8_t>(at), 4, 3, false);
    case SPOTWELD_FLOAT8_E5M2: return narrow_float(read<uint8_t>(at), 5, 2);
    case SPOTWELD_FLOAT16: return narrow_float(read<uint16_t>(at), 5, 10);
    case SPOTWELD_BFLOAT16: return narrow_float(read<uint16_t>(at), 8, 7);
    case SPOTWELD_FLOAT32: return read<float>(at);
    default: return read<double>(at);
  }
}

// The norm of the difference, over that of what was expected.
double relative_error(const std::string& got, const spotweld_tensor& wanted) {
  if (wanted.dtype < SPOTWELD_FLOAT8_E4M3FN) return std::memcmp(got.data(), wanted.data, got.size()) ? INFINITY : 0;
  double difference = 0, whole = 0;
  for (size_t at = 0; at < got.size(); at += spotweld_element_bytes(wanted.dtype)) {
    const double x = real_at(&got[at], wanted.dtype), y = real_at((char*)wanted.data + at, wanted.dtype);
    if (x != y && !(std::isnan(x) && std::isnan(y))) difference += (x - y) * (x - y);
    if (std::isfinite(y)) whole += y * y;
  }
  return difference == 0 ? 0 : std::sqrt(difference / whole);
}

std::string as_json(const std::string& text) {
  std::string quoted = "\"";
  for (const unsigned char letter : text) {
    char escaped[8];
    std::snprintf(escaped, sizeof(escaped), letter < 32 || letter == '"' || letter == '\\' ? "\\u%04x" : "%c", letter);
    quoted += escaped;
  }
  return quoted + '"';
}

struct Result {
  std::string name, elements;
  spotweld_tensor tensor;
};

void save(const std::string& path, const std::vector<Result>& results) {
  std::string header = "{", data;
  for (const auto& [name, elements, tensor] : results) {
    std::string shape;
    append(shape, shape_of(tensor)), shape.front() = '[', shape.back() = ']';
    header += (header.size() > 1 ? "," : "") + as_json(name) + ":{\"dtype\":\"" + ELEMENT_TYPES[tensor.dtype].in_safetensors +
              "\",\"shape\":" + shape + ",\"data_offsets\":[" + std::to_string(data.size()) + "," +
              std::to_string(data.size() + elements.size()) + "]}";
    data += elements;
  }
  header += "}" + std::string(7 - header.size() % 8, ' ');
  const uint64_t length = header.size();
  save_file(path, std::string((const char*)&length, 8) + header + data);
}

// Those of the arguments, and those that the package's checksums list.
std::vector<std::string> files_read(const Arguments& arguments, const std::string& package) {
  std::vector<std::string> paths{arguments.inputs};
  for (const char* flag : {"--expect", "--weights"})
    if (arguments.has(flag)) paths.push_back(arguments.values.at(flag));
  std::ifstream list(package + "/checksums.txt");
  for (std::string sum, size, name; std::getline(list >> sum >> size >> std::ws, name);) paths.push_back(package + "/" + name);
  return paths;
}

bool matches(const Result& result, const spotweld_tensor& wanted, const Arguments& arguments) {
  const bool is_alike = wanted.dtype == result.tensor.dtype && shape_of(wanted) == shape_of(result.tensor);
  const double error = is_alike ? relative_error(result.elements, wanted) : INFINITY;
  const double tolerance = arguments.number("--tolerance", spotweld_element_bytes(wanted.dtype) < 4 ? 3e-2 : 1e-3);
  if (is_alike) std::printf("  relative error %.3g: %s\n", error, error <= tolerance ? "matches" : "DIFFERS");
  else std::printf("  DIFFERS in type or shape\n");
  return error <= tolerance;
}

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int run(const Arguments& arguments) {
  char own[4096] = "";
  if (readlink("/proc/self/exe", own, sizeof(own) - 1) < 0) throw Error("cannot find the package of this program");
  *std::strrchr(own, '/') = 0;
  if (arguments.has("--output")) check_is_none_of(arguments.values.at("--output"), files_read(arguments, own));
  const spotweld_settings settings{int32_t(arguments.number("--gpu", 0)), arguments.has("--cuda-graphs"),
                                   int32_t(arguments.number("--threads", 0))};
  const TensorFile given(arguments.inputs);
  spotweld_model* model = nullptr;
  const double loading = seconds_of([&] { check(spotweld_create(own, &settings, &model)); });
  const std::unique_ptr<spotweld_model, void (*)(spotweld_model*)> owner(model, spotweld_destroy);
  if (arguments.has("--weights")) check(spotweld_load_weights(model, arguments.values.at("--weights").c_str()));
  if (arguments.has("--entry")) check(spotweld_entry(model, arguments.values.at("--entry").c_str(), &model));
  spotweld_session* session = nullptr;
  check(spotweld_create_session(model, &session));
  const std::unique_ptr<spotweld_session, void (*)(spotweld_session*)> session_owner(session, spotweld_destroy_session);
  if (arguments.has("--seed")) check(spotweld_seed_session(session, arguments.number("--seed", 0)));
  const auto described = [&](spotweld_role role, size_t at) {
    spotweld_description description;
    return check(spotweld_describe(model, role, at, &description)), description;
  };

  std::vector<spotweld_tensor> inputs, outputs(spotweld_count(model, SPOTWELD_OUTPUT));
  for (int at = 0; at < spotweld_count(model, SPOTWELD_INPUT); ++at) inputs.push_back(given[described(SPOTWELD_INPUT, at).name]);
  check(spotweld_output_shapes(model, inputs.data(), inputs.size(), outputs.data(), outputs.size()));
  for (size_t at = 0; at < inputs.size(); ++at) {
    const std::string elements = reordered((char*)inputs[at].data, inputs[at], described(SPOTWELD_INPUT, at).order, true);
    check(spotweld_allocate(model, elements.size(), &inputs[at].data));
    check(spotweld_copy(model, inputs[at].data, elements.data(), elements.size(), nullptr));
  }
  for (spotweld_tensor& output : outputs) check(spotweld_allocate(model, output.bytes, &output.data));
  const auto call = [&](i64 times) {
    while (times--)
      check(spotweld_run_session(model, session, inputs.data(), inputs.size(), outputs.data(), outputs.size(), nullptr));
    check(spotweld_synchronize(model, nullptr));
  };
  const double first = seconds_of([&] { call(1); });

  std::vector<Result> results;
  const auto expected = arguments.has("--expect") ? std::make_unique<TensorFile>(arguments.values.at("--expect")) : nullptr;
  bool all_match = true;
  for (size_t at = 0; at < outputs.size(); ++at) {
    const spotweld_description description = described(SPOTWELD_OUTPUT, at);
    std::string elements(outputs[at].bytes, 0), shape;
    check(spotweld_copy(model, elements.data(), outputs[at].data, elements.size(), nullptr));
    results.push_back({description.name, reordered(elements.data(), outputs[at], description.order, false), outputs[at]});
    append(shape, shape_of(outputs[at]));
    std::printf("%s: %s %s\n", as_json(description.name).c_str(), dtype_name(description.dtype), shape.c_str());
    if (expected) all_match &= matches(results.back(), (*expected)[description.name], arguments);
  }
  std::fflush(stdout);
  if (arguments.has("--output")) save(arguments.values.at("--output"), results);
  if (const i64 calls = arguments.number("--benchmark", 0)) {
    call(3);
    std::printf("%.3f s to load, and %.3f s for the first call\n", loading, first);
    std::printf("%.1f us a call, over %lld calls\n", seconds_of([&] { call(calls); }) * 1e6 / calls, (long long)calls);
  }
  return !all_match;
}

}  // namespace

int main(int count, char** words) {
  try {
    const Arguments arguments(count, words);
    if (!arguments.has("--help") && !arguments.inputs.empty()) return run(arguments);
    return std::fputs(USAGE, stdout), arguments.has("--help") ? 0 : 2;
  } catch (const std::exception& error) {
    return std::fprintf(stderr, "run: %s\n", error.what()), 2;
  }
}
