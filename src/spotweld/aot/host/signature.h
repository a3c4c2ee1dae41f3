// What a package takes and gives, and the checks of a call against that.
#pragma once

#include "tensors.h"

namespace spotweld {

struct Parameter {
  const Json& record;
  const std::string title;  // for messages
  const int dtype;
  const Words smallest, largest;

  Parameter(const char* role, const Json& record)
      : record(record), title(role + (" '" + record["name"].text + "'")), dtype(dtype_named(record["dtype"].text)),
        smallest(record["smallest"].words()), largest(record["largest"].words()) {
    if (dtype < 0 || largest.size() > SPOTWELD_MAX_RANK || smallest.size() != largest.size())
      throw Error("the description of " + title + " is malformed");
  }

  bool is_overwritten() const { return record.find("is_overwritten"); }

  i64 bytes() const { return bytes_of(dtype, largest); }  // of one whose shape is fixed

  spotweld_description described() const {
    spotweld_description made{record["name"].text.c_str(), dtype, int32_t(largest.size())};
    for (int dim = 0; dim < made.rank; ++dim) {
      made.smallest[dim] = smallest[dim], made.largest[dim] = largest[dim];
      made.order[dim] = record["order"].at(dim).integer();
    }
    made.largest_bytes = std::max<i64>(bytes_of(dtype, largest), 0), made.is_overwritten = is_overwritten();
    return made;
  }

  void check_type_and_range(const spotweld_tensor& given) const {
    if (given.dtype != dtype)
      fail(SPOTWELD_BAD_ARGUMENT, title, " must be ", dtype_name(dtype), ", but is ", dtype_name(given.dtype));
    if (given.rank != int(largest.size()))
      fail(SPOTWELD_BAD_ARGUMENT, title, " must have ", largest.size(), " dimensions, but has ", given.rank);
    for (int dim = 0; dim < given.rank; ++dim) {
      const i64 size = given.shape[dim], low = smallest[dim], high = largest[dim];
      if (size >= low && (high < 0 || size <= high)) continue;
      const std::string from = std::to_string(low);
      fail(SPOTWELD_BAD_ARGUMENT, title, " has shape ", shape_of(given), ", but dimension ", dim, " must be ",
           low == high ? from : "in the declared range, from " + from + (high < 0 ? " up" : " to " + std::to_string(high)));
    }
    if (bytes_of(dtype, shape_of(given)) < 0)
      fail(SPOTWELD_BAD_ARGUMENT, title, " has shape ", shape_of(given), ", which no memory holds");
  }

  // Gives the bytes that the shape takes.
  i64 check_buffer(const spotweld_tensor& given) const {
    const i64 bytes = bytes_of(dtype, shape_of(given));
    if (bytes < 0 || given.bytes < size_t(bytes))
      fail(SPOTWELD_BAD_ARGUMENT, title, " of shape ", shape_of(given), " needs ", bytes, " bytes, but its buffer has ",
           given.bytes);
    if (bytes && !given.data) fail(SPOTWELD_BAD_ARGUMENT, title, " has a null pointer");
    return bytes;
  }
};

inline std::vector<Parameter> parameters_of(const Json& record, const char* field, const char* role) {
  std::vector<Parameter> all;
  for (const Json& own : record.optional(field).items) all.emplace_back(role, own);
  return all;
}

// Of one entry point.
struct Signature {
  const Json& program;
  const std::vector<Parameter> inputs, outputs;

  Signature(const Json& manifest, const Json& program)
      : program(program), inputs(parameters_of(manifest, "inputs", "input")),
        outputs(parameters_of(manifest, "outputs", "output")) {}

  Words symbols(const spotweld_tensor* given, int input_count, int output_count) const {
    if (input_count != int(inputs.size()) || output_count != int(outputs.size()))
      fail(SPOTWELD_BAD_ARGUMENT, "the model has ", inputs.size(), " inputs and ", outputs.size(), " outputs, not ",
           input_count, " and ", output_count);
    for (int at = 0; at < input_count; ++at) inputs[at].check_type_and_range(given[at]);
    Words values;
    for (const Json& place : program["symbols"].items)  // an input, its dimension, and a divisor
      values.push_back(given[place.at(0).integer()].shape[place.at(1).integer()] / place.at(2).integer());
    return values;
  }

  void check_relations(const spotweld_tensor* given, const Words& sizes) const {
    for (size_t at = 0; at < inputs.size(); ++at)
      for (int dim = 0; dim < given[at].rank; ++dim)
        if (const i64 wanted = size("input_shapes", at, dim, sizes); given[at].shape[dim] != wanted)
          fail(SPOTWELD_BAD_ARGUMENT, inputs[at].title, " has shape ", shape_of(given[at]), ", but dimension ", dim,
               " is declared as ", inputs[at].record["shape"].at(dim).text, ", which is ", wanted, " in this call");
    for (const Json& check : program["checks"].items)
      if (sizes.at(check.at(0).integer()) < 0)
        fail(SPOTWELD_BAD_ARGUMENT, "the inputs' shapes are outside what was exported, which needs ", check.at(1).text);
  }

  // Before a call, a size that depends on data is at its largest.
  void shape_outputs(spotweld_tensor* given, const Words& sizes, bool is_final) const {
    if (is_final && program.optional("final_shapes").items.empty()) return;
    for (size_t at = 0; at < outputs.size(); ++at) {
      given[at].dtype = outputs[at].dtype, given[at].rank = outputs[at].largest.size();
      for (int dim = 0; dim < given[at].rank; ++dim)
        given[at].shape[dim] = size(is_final ? "final_shapes" : "output_shapes", at, dim, sizes);
    }
  }

 private:
  i64 size(const char* shapes, size_t at, int dim, const Words& sizes) const {
    return sizes.at(program[shapes].at(at).at(dim).integer());
  }
};

}  // namespace spotweld
