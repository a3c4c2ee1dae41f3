// The Python module of the engine. `program` and the functions named for kernels each make a callable.

#include "pool.h"
#include "torch_run.h"
// Python's header must come first.
#include <array>

namespace spotweld {
namespace {

struct Held {
  std::unique_ptr<TorchProgram> program;
  std::shared_ptr<const Kernel> kernel;
  std::unique_ptr<Memory> memory;  // of a kernel on a GPU
  std::string format;              // of a kernel's words, as `struct` writes it
};

struct Callable {
  PyObject_HEAD
  Held* held;
};

PyTypeObject* callable_type;
PyObject* spotweld_error;

template <class Body>
PyObject* guarded(Body body) {
  try {
    return body().take();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(spotweld_error, error.what());
  }
  return nullptr;
}

Object wrapped(Held held) {
  Object callable = Object::own(PyType_GenericAlloc(callable_type, 0));
  ((Callable*)callable.get())->held = new Held(std::move(held));
  return callable;
}

// Makes a program's GPU the current one while it runs.
class DeviceScope {
  const TorchProgram& program;
  Object previous;

 public:
  explicit DeviceScope(const TorchProgram& program) : program(program) {
    if (program.device < 0) return;
    Object before = program.enter_device(Object::of(program.device));
    if (before.integer() != program.device) previous = std::move(before);
  }

  ~DeviceScope() {
    if (!previous) return;
    PyObject *type, *value, *trace;
    PyErr_Fetch(&type, &value, &trace);
    Py_XDECREF(PyObject_CallFunctionObjArgs(program.restore_device.get(), previous.get(), nullptr));
    PyErr_Restore(type, value, trace);
  }
};

Object launch_alone(const Held& held, const Object& args) {
  if (size_t(args.size()) != held.format.size()) throw Error("a kernel got too few or too many words");
  Words words;
  for (const char kind : held.format) words.push_back(args[words.size()].word(kind == 'd'));
  InPython<Context> context(held.memory.get());
  context.read_stream();
  held.kernel->launch(context, words);
  context.interpreter.enter();
  return Object::share(Py_None);
}

PyObject* call(PyObject* self, PyObject* arguments, PyObject*) {
  return guarded([&] {
    const Held& held = *((Callable*)self)->held;
    const Object args = Object::share(arguments);
    if (held.kernel) return launch_alone(held, args);
    const DeviceScope scope(*held.program);
    return TorchRun(*held.program)(args[0], args.size() > 1 ? args[1] : Object());
  });
}

void destroy(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  delete ((Callable*)self)->held;
  PyObject_Free(self);
  Py_DECREF(type);
}

std::string text_of(const Object& text) {
  const char* const start = PyUnicode_AsUTF8AndSize(text.get(), nullptr);
  if (!start) throw PythonError();
  return start;
}

PyObject* program(PyObject*, PyObject* record) {
  return guarded([&] { return wrapped({std::make_unique<TorchProgram>(Object::share(record))}); });
}

PyObject* cuda_kernel(PyObject*, PyObject* arguments) {
  return guarded([&] {
    const Object args = Object::share(arguments);
    auto kernel = std::make_shared<PythonCudaKernel>();
    for (const Object& grid : args[1].items<Object>()) {
      const auto count = [&](int at) { return unsigned(grid[at].integer()); };
      kernel->grids.push_back(
          {(void*)grid[0].word(false), count(1), count(2), count(3), count(4), grid[5].words(), count(6)});
    }
    kernel->workspace_bytes = args[2].integer();
    kernel->cuda_context = (void*)args[3].word(false);
    kernel->starts_early = args[4].integer();
    kernel->without_clusters = args[6];
    kernel->counters = {(char*)args[7][0].word(false), args[7][1].integer(), args[7][2].integer()};
    return wrapped({nullptr, kernel, std::make_unique<Memory>(args[5]), text_of(args[0])});
  });
}

PyObject* cpu_kernel(PyObject*, PyObject* arguments) {
  return guarded([&] {
    const Object args = Object::share(arguments);
    auto kernel = std::make_shared<PythonCpuKernel>();
    kernel->entry = reinterpret_cast<decltype(kernel->entry)>(args[1].word(false));
    kernel->schedule = args[2].words();
    kernel->error = args[3];
    return wrapped({nullptr, kernel, nullptr, text_of(args[0])});
  });
}

// It runs in the current context. `owner` keeps the function loaded.
PyObject* foreign_kernel(PyObject*, PyObject* arguments) {
  struct OwnedKernel : ForeignKernel { Object owner; };
  return guarded([&] {
    const Object args = Object::share(arguments);
    const auto count = [&](int at) { return unsigned(args[1][at].integer()); };
    auto kernel = std::make_shared<OwnedKernel>();
    kernel->function = (void*)args[0].word(false);
    kernel->config = {{count(0), count(1), count(2)}, {count(3), 1, 1}, count(4), nullptr, nullptr, 0};
    kernel->parameters = args[2].words(), kernel->places = args[3].integers(), kernel->owner = args[4];
    CudaDriver::get().check(CudaDriver::get().get_context(&kernel->cuda_context));
    return wrapped({nullptr, kernel, nullptr, std::string(kernel->places.size(), 'q')});
  });
}

// Whether no tensor that is written shares a byte with another. For each tensor, `table` has its
// position among `args`, its bytes, and whether it is written.
PyObject* are_apart(PyObject*, PyObject* arguments) {
  return guarded([&] {
    const Object given = Object::share(arguments), address = given[0], args = given[1];
    const Words table = given[2].words();
    std::vector<std::array<i64, 3>> ranges;
    for (size_t at = 0; at < table.size(); at += 3)
      if (table[at + 1]) ranges.push_back({address(args[table[at]]).word(false), table[at + 1], table[at + 2]});
    std::sort(ranges.begin(), ranges.end());
    i64 end_of_any = 0, end_of_written = 0;
    for (const auto& [start, bytes, is_written] : ranges) {
      if (start < (is_written ? end_of_any : end_of_written)) return Object::share(Py_False);
      end_of_any = std::max(end_of_any, start + bytes);
      if (is_written) end_of_written = std::max(end_of_written, start + bytes);
    }
    return Object::share(Py_True);
  });
}

// Returns a function that calls torch's materializer only while a storage is copy-on-write.
PyObject* guarded_materializer(PyObject*, PyObject* arguments) {
  static void (*materialize)(char* storage);
  static bool (*is_copy_on_write)(const char* memory);
  static i64 memory_offset;
  return guarded([&] {
    const Object args = Object::share(arguments);
    materialize = reinterpret_cast<decltype(materialize)>(args[0].word(false));
    is_copy_on_write = reinterpret_cast<decltype(is_copy_on_write)>(args[1].word(false));
    memory_offset = args[2].integer();
    const decltype(materialize) function = [](char* storage) {
      if (is_copy_on_write(storage + memory_offset)) materialize(storage);
    };
    return Object::own(PyLong_FromVoidPtr((void*)function));
  });
}

Pool& pool_in(PyObject* capsule) { return *(Pool*)PyCapsule_GetPointer(capsule, nullptr); }

PyObject* allocate_from_pool(PyObject* capsule, PyObject* arguments) {
  return guarded([&] {
    const Object args = Object::share(arguments);
    return pool_in(capsule).allocate(args[0], args[1], args[2]);
  });
}

PyObject* bytes_in_pool(PyObject* capsule, PyObject*) { return PyLong_FromLongLong(pool_in(capsule).bytes); }

// Returns the two functions of a new pool.
PyObject* pool(PyObject*, PyObject* record) {
  static PyMethodDef methods[] = {{"allocate", allocate_from_pool, METH_VARARGS}, {"bytes", bytes_in_pool, METH_NOARGS}};
  return guarded([&] {
    const auto destroy = [](PyObject* capsule) { delete &pool_in(capsule); };
    const Object capsule = Object::own(PyCapsule_New(new Pool(Object::share(record)), nullptr, destroy));
    return Object::tuple(2, [&](size_t at) { return Object::own(PyCFunction_New(methods + at, capsule.get())); });
  });
}

PyMethodDef functions[] = {
    {"program", program, METH_O, "program(record)"},
    {"cuda_kernel", cuda_kernel, METH_VARARGS,
     "cuda_kernel(format, grids, workspace_bytes, context, starts_early, memory, without_clusters, counters)"},
    {"cpu_kernel", cpu_kernel, METH_VARARGS, "cpu_kernel(format, entry, schedule, error)"},
    {"foreign_kernel", foreign_kernel, METH_VARARGS,
     "foreign_kernel(function, (*grid, threads, shared_bytes), parameters, places, owner)"},
    {"pool", pool, METH_O, "pool(record)"},
    {"are_apart", are_apart, METH_VARARGS, "are_apart(address, args, table)"},
    {"guarded_materializer", guarded_materializer, METH_VARARGS,
     "guarded_materializer(materialize, is_copy_on_write, memory_offset)"},
    {},
};
// The loader looks for the digest in the file, to tell whether it was built from these sources.
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_engine", SPOTWELD_SOURCE_DIGEST, -1, functions};
PyType_Slot slots[] = {{Py_tp_call, (void*)call}, {Py_tp_dealloc, (void*)destroy}, {}};
PyType_Spec spec = {"spotweld.native.Callable", sizeof(Callable), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

}  // namespace

std::shared_ptr<const Kernel> native_kernel(const Object& object) {
  return Py_TYPE(object.get()) == callable_type ? ((Callable*)object.get())->held->kernel : nullptr;
}

}  // namespace spotweld

PyMODINIT_FUNC PyInit__engine() {
  using namespace spotweld;
  return guarded([] {
    callable_type = (PyTypeObject*)Object::own(PyType_FromSpec(&spec)).take();
    spotweld_error = Object::own(PyImport_ImportModule("spotweld.errors")).field("SpotweldError").take();
    return Object::own(PyModule_Create(&definition));
  });
}
