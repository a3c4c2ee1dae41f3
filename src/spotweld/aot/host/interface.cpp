// The functions of spotweld.h. This is the one source file of libspotweld_model.so.

#include "model.h"

using namespace spotweld;

namespace {
struct Opened;
}

// An entry point. The first stands for the whole model.
struct spotweld_model {
  Opened* opened;
  Entry* entry;
};

struct spotweld_session {
  std::shared_ptr<Model> model;
  Session session;
};

namespace {

struct Opened {
  std::shared_ptr<Model> model;
  std::vector<spotweld_model> entries;
  std::mutex mutex;
  std::map<void*, Block> allocated;
};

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
    const Device::Current current(handle->opened->model->device);
    work(*handle->opened->model);
  });
}

template <class Work>
int in_session(spotweld_session* handle, Work work) {
  return guarded([&] {
    require(handle, "session");
    const Device::Current current(handle->model->device);
    work(handle->session);
  });
}

const std::vector<Parameter>& parameters(const spotweld_model& handle, spotweld_role role) {
  if (role == SPOTWELD_INPUT) return handle.entry->signature.inputs;
  if (role == SPOTWELD_OUTPUT) return handle.entry->signature.outputs;
  return role == SPOTWELD_STATE ? handle.opened->model->state.tensors : handle.opened->model->parameters;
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
    auto* const opened = new Opened{Model::open(folder, settings ? *settings : spotweld_settings{})};
    for (Entry& entry : opened->model->entries) opened->entries.push_back({opened, &entry});
    *model = opened->entries.data();
  });
}

void spotweld_destroy(spotweld_model* handle) {
  if (!handle) return;
  on_device(handle, [](Model& model) { model.wait(); });  // its work ends before its buffers do
  delete handle->opened;
}

const char* spotweld_entry_name(const spotweld_model* handle, int32_t index) {
  const bool exists = handle && size_t(index) < handle->opened->entries.size();
  return exists ? handle->opened->entries[index].entry->name.c_str() : nullptr;
}

int spotweld_entry(spotweld_model* handle, const char* name, spotweld_model** entry) {
  return on_device(handle, [&](Model&) {
    require(entry, "entry"), *entry = nullptr, require(name, "name");
    std::string names;
    for (spotweld_model& own : handle->opened->entries) {
      if (own.entry->name == name) return void(*entry = &own);
      names += (names.empty() ? "" : ", ") + own.entry->name;
    }
    fail(SPOTWELD_BAD_ARGUMENT, "the model has no entry point '", name, "', only ", names);
  });
}

int32_t spotweld_count(const spotweld_model* handle, spotweld_role role) {
  return handle ? parameters(*handle, role).size() : 0;
}

int spotweld_describe(const spotweld_model* handle, spotweld_role role, int32_t index, spotweld_description* out) {
  return on_device(handle, [&](Model&) {
    require(out, "description"), require(index >= 0 && index < spotweld_count(handle, role), "index");
    *out = parameters(*handle, role)[index].described();
  });
}

size_t spotweld_element_bytes(int32_t dtype) { return is_dtype(dtype) ? ELEMENT_TYPES[dtype].bytes : 0; }

int spotweld_output_shapes(spotweld_model* handle, const spotweld_tensor* inputs, int32_t input_count,
                           spotweld_tensor* outputs, int32_t output_count) {
  return on_device(handle, [&](Model& model) {
    require(inputs || !input_count, "inputs"), require(outputs || !output_count, "outputs");
    model.shape(*handle->entry, inputs, input_count, outputs, output_count);
    for (int at = 0; at < output_count; ++at) outputs[at].bytes = bytes_of(outputs[at].dtype, shape_of(outputs[at]));
  });
}

int spotweld_run(spotweld_model* handle, const spotweld_tensor* inputs, int32_t input_count,
                 spotweld_tensor* outputs, int32_t output_count, void* stream) {
  return spotweld_run_session(handle, nullptr, inputs, input_count, outputs, output_count, stream);
}

int spotweld_run_session(spotweld_model* handle, spotweld_session* session, const spotweld_tensor* inputs,
                         int32_t input_count, spotweld_tensor* outputs, int32_t output_count, void* stream) {
  return on_device(handle, [&](Model& model) {
    require(inputs || !input_count, "inputs"), require(outputs || !output_count, "outputs");
    model.run(*handle->entry, session ? &session->session : nullptr, inputs, input_count, outputs, output_count, stream);
  });
}

int spotweld_create_session(spotweld_model* handle, spotweld_session** session) {
  return on_device(handle, [&](Model& model) {
    require(session, "session"), *session = nullptr;
    *session = new spotweld_session{handle->opened->model, {model.device, model.state}};
  });
}

void spotweld_destroy_session(spotweld_session* session) {
  if (!session) return;
  const Device::Current current(session->model->device);
  delete session;
}

int spotweld_reset_session(spotweld_session* handle) {
  return in_session(handle, [](Session& session) { session.reset(); });
}

int spotweld_seed_session(spotweld_session* handle, uint64_t seed) {
  return in_session(handle, [&](Session& session) { session.seed(seed); });
}

int spotweld_copy_session(spotweld_session* to, spotweld_session* from) {
  return in_session(to, [&](Session& session) { require(from, "from"), session.copy_from(from->session); });
}

int spotweld_read_state(spotweld_session* handle, const char* name, void* to, size_t bytes) {
  return in_session(handle, [&](Session& session) { require(name, "name"), session.read(name, to, bytes); });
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
    const std::lock_guard<std::mutex> lock(handle->opened->mutex);
    handle->opened->allocated[*data = block.get()] = block;
  });
}

int spotweld_free(spotweld_model* handle, void* data) {
  return on_device(handle, [&](Model&) {
    const std::lock_guard<std::mutex> lock(handle->opened->mutex);
    if (data && !handle->opened->allocated.erase(data)) fail(SPOTWELD_BAD_ARGUMENT, "spotweld_allocate did not give this memory");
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
    const std::lock_guard<std::mutex> lock(handle->opened->mutex);
    const auto found = handle->opened->allocated.find(tensor->data);
    if (found == handle->opened->allocated.end()) fail(SPOTWELD_BAD_ARGUMENT, "spotweld_allocate did not give this memory");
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
