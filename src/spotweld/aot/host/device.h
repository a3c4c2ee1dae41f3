// Where a package runs: the check of the hardware, and memory, streams and events on it.
#pragma once

#include "launches.h"
#include "tensors.h"

namespace spotweld {

// What the engine's launches do not already use of the driver.
struct Cuda : CudaDriver {
  const Function<> init = function("cuInit");
  const Function<> device_count = function("cuDeviceGetCount");
  const Function<> device = function("cuDeviceGet");
  const Function<> device_name = function("cuDeviceGetName");
  const Function<> attribute = function("cuDeviceGetAttribute");
  const Function<> retain_context = function("cuDevicePrimaryCtxRetain");
  const Function<> push_context = function("cuCtxPushCurrent_v2");
  const Function<> pop_context = function("cuCtxPopCurrent_v2");
  const Function<> allocate = function("cuMemAlloc_v2");
  const Function<> free = function("cuMemFree_v2");
  const Function<> copy = function("cuMemcpyAsync");
  const Function<> fill = function("cuMemsetD8Async");
  const Function<> pointer_attribute = function("cuPointerGetAttribute");
  const Function<> load_module = function("cuModuleLoadData");
  const Function<> unload_module = function("cuModuleUnload");
  const Function<> module_function = function("cuModuleGetFunction");
  const Function<> set_function = function("cuFuncSetAttribute");
  const Function<> create_stream = function("cuStreamCreate");
  const Function<> destroy_stream = function("cuStreamDestroy_v2");
  const Function<> finish_stream = function("cuStreamSynchronize");
  const Function<> stream_waits = function("cuStreamWaitEvent");
  const Function<> is_capturing = function("cuStreamIsCapturing");
  const Function<> begin_capture = function("cuStreamBeginCapture_v2");
  const Function<> end_capture = function("cuStreamEndCapture");
  const Function<> instantiate = function("cuGraphInstantiateWithFlags");
  const Function<> launch_graph = function("cuGraphLaunch");
  const Function<> destroy_graph = function("cuGraphDestroy");
  const Function<> destroy_instance = function("cuGraphExecDestroy");
  const Function<> create_event = function("cuEventCreate");
  const Function<> destroy_event = function("cuEventDestroy_v2");
  const Function<> record_event = function("cuEventRecord");
  const Function<> query_event = function("cuEventQuery");
  const Function<> finish_event = function("cuEventSynchronize");

  static const Cuda& get() {
    static const Cuda driver;
    return driver;
  }
};

using Handle = std::shared_ptr<void>;
using Block = std::shared_ptr<char>;

inline Block host_block(i64 bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, Program::ALIGNMENT, std::max<i64>(bytes, 1)))
    fail(SPOTWELD_FAILED, "no memory for ", bytes, " bytes");
  return Block((char*)data, std::free);
}

struct Device {
  const Cuda* cuda = nullptr;  // null on the CPU
  void* context = nullptr;
  int index = 0, arch = 0, shared_bytes = 0;

  // Makes the GPU the current one while it lives.
  class Current {
    const Cuda* cuda;

   public:
    explicit Current(const Device& device) : cuda(device.cuda) {
      if (cuda && cuda->push_context(device.context)) cuda = nullptr;  // the next call will say why
    }
    Current(const Current&) = delete;
    ~Current() {
      void* popped;
      if (cuda) cuda->pop_context(&popped);
    }
  };

  Device(const Json& target, int gpu) {
    if (target["device"].text == "cpu") check_processor(target);
    else blaming(SPOTWELD_WRONG_MACHINE, "the package needs an NVIDIA GPU and its driver: ", [&] { open(target, gpu); });
  }

  Handle owning(void* object, Library::Function<> destroy) const {
    return Handle(object, [device = *this, destroy](void* dying) {
      const Current current(device);
      destroy(dying);
    });
  }

  Block allocate(i64 bytes) const {
    if (!cuda) return host_block(bytes);
    void* data = nullptr;
    if (const int status = cuda->allocate(&data, size_t(std::max<i64>(bytes, 1))))
      blaming(SPOTWELD_FAILED, "allocating " + std::to_string(bytes) + " bytes: ", [&] { cuda->check(status); });
    return std::static_pointer_cast<char>(owning(data, cuda->free));
  }

  Handle new_stream() const { return cuda ? made(cuda->create_stream, NON_BLOCKING, cuda->destroy_stream) : nullptr; }
  Handle new_event() const { return cuda ? made(cuda->create_event, NO_TIMING, cuda->destroy_event) : nullptr; }

  void copy(void* to, const void* from, size_t bytes, void* stream) const {
    if (!bytes) return;
    if (cuda) cuda->check(cuda->copy(to, from, bytes, stream));
    else std::memcpy(to, from, bytes);
  }

  void zero(void* data, size_t bytes, void* stream) const {
    if (!bytes) return;
    if (cuda) cuda->check(cuda->fill(data, 0, bytes, stream));
    else std::memset(data, 0, bytes);
  }

  void finish(void* stream) const {
    if (cuda) cuda->check(cuda->finish_stream(stream));
  }

  // A kernel that met the host's ordinary memory would end all use of the GPU in this process.
  bool reaches(const void* data) const {
    void* address = nullptr;
    return !cuda || !cuda->pointer_attribute(&address, DEVICE_POINTER, data);
  }

 private:
  enum { NON_BLOCKING = 1, NO_TIMING = 2, DEVICE_POINTER = 3 };
  enum { MAJOR = 75, MINOR = 76, MOST_SHARED = 97 };

  Handle made(Library::Function<> create, unsigned flags, Library::Function<> destroy) const {
    void* object = nullptr;
    cuda->check(create(&object, flags));
    return owning(object, destroy);
  }

  static bool has_instructions([[maybe_unused]] const std::string& name) {
#if defined(__x86_64__)
#define SW_HAS(set) if (name == set) return __builtin_cpu_supports(set)
    SW_HAS("avx2"); SW_HAS("fma"); SW_HAS("avx512f"); SW_HAS("avx512vl"); SW_HAS("avx512bw"); SW_HAS("avx512dq");
#undef SW_HAS
    if (name == "f16c") return __builtin_cpu_supports("avx2");  // not every compiler knows it
#endif
    return false;
  }

  static void check_processor(const Json& target) {
    for (const Json& set : target["instructions"].items)
      if (!has_instructions(set.text))
        fail(SPOTWELD_WRONG_MACHINE, "the package needs a processor with ", set.text,
             ", which this one lacks: export it with a lower cpu.simd");
  }

  void open(const Json& target, int gpu) {
    const Cuda& driver = Cuda::get();
    int count = 0, handle = 0, major = 0, minor = 0;
    char name[256] = "";
    driver.check(driver.init(0u)), driver.check(driver.device_count(&count));
    if (gpu < 0 || gpu >= count) throw Error("there is no GPU " + std::to_string(gpu));
    driver.check(driver.device(&handle, gpu)), driver.device_name(name, int(sizeof(name)), handle);
    driver.attribute(&major, MAJOR, handle), driver.attribute(&minor, MINOR, handle);
    driver.attribute(&shared_bytes, MOST_SHARED, handle);
    index = gpu, arch = target["arch"].integer();
    if (major != arch / 10 || minor < arch % 10 || shared_bytes < target["shared_bytes"].integer())
      fail(SPOTWELD_WRONG_MACHINE, "the package is for sm_", arch, ", but GPU ", gpu, " (", name, ") is sm_",
           10 * major + minor, ": export it with that as aot.target");
    driver.check(driver.retain_context(&context, handle));
    cuda = &driver;
  }
};

}  // namespace spotweld
