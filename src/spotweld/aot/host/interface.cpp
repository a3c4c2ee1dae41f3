// The functions of spotweld.h. This is the one source file of libspotweld_model.so.

#include "model.h"

using namespace spotweld;

struct spotweld_model {
  std::unique_ptr<Model> model;
  std::mutex mutex;
  std::map<void*, Block> allocated;
};

namespace {

thread_local std::string latest_error;

template <class Work>
int guarded(Work work) {
  try {
    return work(), SPOTWELD_OK;
  } catch (const Failure& failure) {
    return latest_error = failure.what(), failure.status;
  } catch (const std::bad_alloc&) {
    return latest_error = "out of memory", SPOTWELD_FAILED;
  } catch (const std::exception& error) {
    return latest_error = error.what(), SPOTWELD_FAILED;
  }
}

void require(bool holds, const char* name) {
  if (!holds) fail(SPOTWELD_BAD_ARGUMENT, "the argument `", name, "` is null or out of range");
}

template <class Work>
int on_device(const spotweld_model* handle, Work work) {
  return guarded([&] {
    require(handle, "model");
    const Device::Current current(handle->model->device);
    work(*handle->model);
  });
}

const std::vector<Parameter>& parameters(const Model& model, spotweld_role role) {
  const Signature& all = model.signature;
  return role == SPOTWELD_INPUT ? all.inputs : role == SPOTWELD_OUTPUT ? all.outputs : all.weights;
}

// A DLManagedTensor, and then what it points to.
struct Managed {
  void* data;
  int32_t device_type, device, rank;
  uint8_t code, bits;
  uint16_t lanes;
  const i64 *shape, *strides;
  uint64_t offset;
  void* owner;
  void (*deleter)(Managed*);
  Words own_shape, own_strides;
  Block block;
};

}  // namespace

const char* spotweld_error(void) { return latest_error.c_str(); }

int spotweld_create(const char* folder, const spotweld_settings* settings, spotweld_model** model) {
  return guarded([&] {
    require(model, "model"), *model = nullptr, require(folder, "folder");
    *model = new spotweld_model{Model::open(folder, settings ? *settings : spotweld_settings{})};
  });
}

void spotweld_destroy(spotweld_model* handle) {
  if (handle) handle->model.reset();  // its work ends before its buffers do
  delete handle;
}

int32_t spotweld_count(const spotweld_model* handle, spotweld_role role) {
  return handle ? parameters(*handle->model, role).size() : 0;
}

int spotweld_describe(const spotweld_model* handle, spotweld_role role, int32_t index, spotweld_description* out) {
  return on_device(handle, [&](Model& model) {
    require(out, "description"), require(index >= 0 && index < spotweld_count(handle, role), "index");
    *out = parameters(model, role)[index].described();
  });
}

size_t spotweld_element_bytes(int32_t dtype) { return is_dtype(dtype) ? ELEMENT_TYPES[dtype].bytes : 0; }

int spotweld_output_shapes(spotweld_model* handle, const spotweld_tensor* inputs, int32_t input_count,
                           spotweld_tensor* outputs, int32_t output_count) {
  return on_device(handle, [&](Model& model) {
    require(inputs || !input_count, "inputs"), require(outputs || !output_count, "outputs");
    model.shape(inputs, input_count, outputs, output_count);
    for (int at = 0; at < output_count; ++at) outputs[at].bytes = bytes_of(outputs[at].dtype, shape_of(outputs[at]));
  });
}

int spotweld_run(spotweld_model* handle, const spotweld_tensor* inputs, int32_t input_count,
                 spotweld_tensor* outputs, int32_t output_count, void* stream) {
  return on_device(handle, [&](Model& model) {
    require(inputs || !input_count, "inputs"), require(outputs || !output_count, "outputs");
    model.run(inputs, input_count, outputs, output_count, stream);
  });
}

int spotweld_replace_weights(spotweld_model* handle, const char* const* names, const spotweld_tensor* weights,
                             int32_t count) {
  return on_device(handle, [&](Model& model) {
    require(count >= 0, "count"), require(names || !count, "names"), require(weights || !count, "weights");
    NamedTensors given;
    for (int at = 0; at < count; ++at) require(names[at], "names"), given.emplace_back(names[at], weights[at]);
    model.replace_weights(given);
  });
}

int spotweld_load_weights(spotweld_model* handle, const char* path) {
  return on_device(handle, [&](Model& model) {
    require(path, "path");
    const std::string preface = std::string(path) + ": ";
    const FileContents file = blaming(SPOTWELD_BAD_ARGUMENT, preface, [&] { return FileContents(path); });
    model.replace_weights(blaming(SPOTWELD_BAD_ARGUMENT, preface, [&] { return parse_safetensors(file); }));
  });
}

int spotweld_allocate(spotweld_model* handle, size_t bytes, void** data) {
  return on_device(handle, [&](Model& model) {
    require(data, "data"), require(bytes <= INT64_MAX, "bytes");
    const Block block = model.device.allocate(bytes);
    const std::lock_guard<std::mutex> lock(handle->mutex);
    handle->allocated[*data = block.get()] = block;
  });
}

int spotweld_free(spotweld_model* handle, void* data) {
  return on_device(handle, [&](Model&) {
    const std::lock_guard<std::mutex> lock(handle->mutex);
    if (data && !handle->allocated.erase(data)) fail(SPOTWELD_BAD_ARGUMENT, "spotweld_allocate did not give this memory");
  });
}

int spotweld_copy(spotweld_model* handle, void* to, const void* from, size_t bytes, void* stream) {
  return on_device(handle, [&](Model& model) {
    require(to || !bytes, "to"), require(from || !bytes, "from");
    model.device.copy(to, from, bytes, stream), model.device.finish(stream);
  });
}

int spotweld_synchronize(spotweld_model* handle, void* stream) {
  return on_device(handle, [&](Model& model) { model.device.finish(stream); });
}

int spotweld_to_dlpack(spotweld_model* handle, const spotweld_tensor* tensor, const int64_t* strides, void** managed) {
  return on_device(handle, [&](Model& model) {
    require(tensor && is_dtype(tensor->dtype), "tensor"), require(strides, "strides"), require(managed, "managed");
    const std::lock_guard<std::mutex> lock(handle->mutex);
    const auto found = handle->allocated.find(tensor->data);
    if (found == handle->allocated.end()) fail(SPOTWELD_BAD_ARGUMENT, "spotweld_allocate did not give this memory");
    const ElementType& type = ELEMENT_TYPES[tensor->dtype];
    const Words shape = shape_of(*tensor);
    auto* const made = new Managed{
        tensor->data, model.device.cuda ? 2 : 1, model.device.index, int32_t(shape.size()), uint8_t(type.in_dlpack),
        uint8_t(8 * type.bytes), 1, nullptr, nullptr, 0, nullptr, [](Managed* self) { delete self; },
        shape, Words(strides, strides + shape.size()), found->second};
    made->shape = made->own_shape.data(), made->strides = made->own_strides.data();
    *managed = made;
  });
}

// For Python alone: the destructor of a capsule that no consumer has taken. It may run while an
// exception is pending, which a callback in Python could not.
extern "C" __attribute__((visibility("default"))) void spotweld_destroy_capsule(void* capsule) {
  static const Library::Function<> is_named{dlsym(RTLD_DEFAULT, "PyCapsule_IsValid")};
  static const Library::Function<Managed*> content{dlsym(RTLD_DEFAULT, "PyCapsule_GetPointer")};
  const char* const unused = "dltensor";
  if (is_named(capsule, unused)) delete content(capsule, unused);
}
