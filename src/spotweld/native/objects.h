// Python objects with owners, on the stable ABI.
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <utility>

#include "program.h"

namespace spotweld {

struct PythonError {};  // Python's error indicator is set

class Object {
  PyObject* pointer = nullptr;

 public:
  Object() = default;
  Object(const Object& other) : pointer(other.pointer) { Py_XINCREF(pointer); }
  Object(Object&& other) noexcept : pointer(other.take()) {}
  Object& operator=(Object other) { return std::swap(pointer, other.pointer), *this; }
  ~Object() { Py_XDECREF(pointer); }

  static Object own(PyObject* result) {
    if (!result) throw PythonError();
    Object object;
    object.pointer = result;
    return object;
  }
  static Object share(PyObject* borrowed) { return own(Py_XNewRef(borrowed)); }
  static Object of(i64 number) { return own(PyLong_FromLongLong(number)); }

  // A tuple of `count` items, which `item` makes from their positions.
  template <class Item>
  static Object tuple(size_t count, Item item) {
    const Object result = own(PyTuple_New(count));
    for (size_t at = 0; at < count; ++at) PyTuple_SetItem(result.pointer, at, item(at).take());
    return result;
  }

  static Object single(i64 number) { return tuple(1, [&](size_t) { return of(number); }); }

  PyObject* get() const { return pointer; }
  PyObject* take() { return std::exchange(pointer, nullptr); }
  explicit operator bool() const { return pointer && pointer != Py_None; }

  template <class... Args>
  Object operator()(const Args&... args) const {
    return own(PyObject_CallFunctionObjArgs(pointer, args.get()..., nullptr));
  }
  Object operator[](i64 at) const { return own(PySequence_GetItem(pointer, at)); }
  Object field(const char* name) const { return own(PyObject_GetAttrString(pointer, name)); }
  i64 size() const { return checked(PyObject_Size(pointer)); }
  i64 integer() const { return checked(PyLong_AsLongLong(pointer)); }

  // The 8 bytes that a kernel takes for a number or a pointer.
  i64 word(bool real) const {
    if (!real) return checked(i64(PyLong_AsUnsignedLongLongMask(pointer)));
    const double value = checked(PyFloat_AsDouble(pointer));
    i64 bits;
    return std::memcpy(&bits, &value, 8), bits;
  }

  // Of a `bytes`.
  Words words() const {
    char* start;
    Py_ssize_t length;
    checked(PyBytes_AsStringAndSize(pointer, &start, &length));
    Words result(length / 8);
    std::copy_n(start, result.size() * 8, (char*)result.data());
    return result;
  }

  template <class Item>
  std::vector<Item> items() const {
    std::vector<Item> result;
    for (i64 at = 0, count = size(); at < count; ++at) result.emplace_back((*this)[at]);
    return result;
  }

  Words integers() const {
    Words result;
    for (const Object& item : items<Object>()) result.push_back(item.integer());
    return result;
  }

 private:
  template <class Number>
  static Number checked(Number number) {
    if (number == -1 && PyErr_Occurred()) throw PythonError();
    return number;
  }
};

}  // namespace spotweld
