// The pool of large CPU tensors, which runtime/pool.py describes. It is native because it runs
// right after a kernel has emptied the caches, when each line of Python is slow.
#pragma once

#include "objects.h"
// Python's header must come first.
#include <list>
#include <map>
#include <tuple>

namespace spotweld {

class Pool {
  static constexpr size_t REMEMBERED_KINDS = 256;
  using Kind = std::tuple<i64, PyObject*, bool>;  // elements, their type, and whether in inference mode

  struct Block {
    Kind kind;
    i64 bytes;
    Object tensor, storage, users, nbytes, resizable, is_shared;  // the last four are functions
    std::pair<i64, i64> at_rest;

    std::pair<i64, i64> references() const { return {users().integer(), Py_REFCNT(storage.get())}; }
  };
  using Place = std::list<Block>::iterator;

  struct Shelf {
    std::vector<Place> blocks;  // from old to recent
    i64 last_use = 0;
  };

  const i64 smallest, capacity;
  const Object fresh, view, in_inference_mode, user_counter, weak_references, zero = Object::of(0);
  std::list<Block> by_age;
  std::map<Kind, Shelf> shelves;
  std::map<PyObject*, i64> element_bytes;  // torch's dtypes live for ever
  i64 clock = 0;
  bool is_busy = false;

 public:
  i64 bytes = 0;

  explicit Pool(const Object& record)
      : smallest(record.field("smallest").integer()), capacity(record.field("capacity").integer()),
        fresh(record.field("fresh")), view(record.field("view")),
        in_inference_mode(record.field("in_inference_mode")), user_counter(record.field("user_counter")),
        weak_references(record.field("weak_references")) {}

  Object allocate(const Object& shape, const Object& strides, const Object& dtype) {
    i64& each = element_bytes[dtype.get()];
    if (!each) each = dtype.field("itemsize").integer();
    const i64 span = span_of(shape, strides);
    // Freeing a tensor can let another thread in. Never waiting for it is also safe after a fork.
    if (!is_busy && span <= capacity / each && span * each >= smallest) {
      const struct Busy { bool& flag; ~Busy() { flag = false; } } busy{is_busy = true};
      const Kind kind{span, dtype.get(), in_inference_mode().get() == Py_True};
      if (const Block* const block = take(kind, span * each)) return view(block->tensor, shape, strides, zero);
    }
    return fresh(shape, strides, dtype);
  }

 private:
  // In elements. It is zero if there are none, or too many.
  i64 span_of(const Object& shape, const Object& strides) const {
    __int128 span = 1;
    for (i64 dim = 0, rank = shape.size(); dim < rank; ++dim) {
      const i64 size = shape[dim].integer();
      span += __int128(size - 1) * strides[dim].integer();
      if (size <= 0 || span > capacity) return 0;
    }
    return i64(span);
  }

  // A past owner may have resized it, shared it with a process, or be watching it.
  bool is_as_new(const Block& block) const {
    return block.nbytes().integer() == block.bytes && block.resizable().get() == Py_True &&
           block.is_shared().get() == Py_False && !weak_references(block.storage).integer() &&
           !Object::own(PyObject_GenericGetDict(block.storage.get(), nullptr)).size();
  }

  const Block* take(const Kind& kind, i64 wanted) {
    const auto [entry, is_first] = shelves.try_emplace(kind);
    auto& blocks = entry->second.blocks;
    entry->second.last_use = ++clock;
    if (is_first) {  // a size that comes only once is not worth keeping
      if (shelves.size() > REMEMBERED_KINDS) forget_oldest_kind();
      return nullptr;
    }
    const auto is_idle = [](Place block) { return block->references() == block->at_rest; };
    if (const auto idle = std::find_if(blocks.rbegin(), blocks.rend(), is_idle); idle != blocks.rend()) {
      const Place block = *idle;
      if (is_as_new(*block)) {
        std::rotate(blocks.rbegin(), idle, idle + 1);
        by_age.splice(by_age.end(), by_age, block);
        return &*block;
      }
      forget(block);
    }
    while (bytes + wanted > capacity) forget(by_age.begin());
    blocks.push_back(by_age.insert(by_age.end(), new_block(kind, wanted)));
    bytes += wanted;
    return &by_age.back();
  }

  Block new_block(const Kind& kind, i64 wanted) const {
    const Object dtype = Object::share(std::get<1>(kind));
    Block block{kind, wanted, fresh(Object::single(std::get<0>(kind)), Object::single(1), dtype)};
    const Object& storage = block.storage = block.tensor.field("untyped_storage")();
    block.users = user_counter(storage), block.nbytes = storage.field("nbytes");
    block.resizable = storage.field("resizable"), block.is_shared = storage.field("is_shared");
    block.at_rest = block.references();
    return block;
  }

  void forget(Place block) {
    auto& blocks = shelves.at(block->kind).blocks;
    blocks.erase(std::find(blocks.begin(), blocks.end(), block));
    bytes -= block->bytes;
    by_age.erase(block);
  }

  void forget_oldest_kind() {
    const auto is_older = [](const auto& a, const auto& b) { return a.second.last_use < b.second.last_use; };
    const auto oldest = std::min_element(shelves.begin(), shelves.end(), is_older);
    while (!oldest->second.blocks.empty()) forget(oldest->second.blocks.back());
    shelves.erase(oldest);
  }
};

}  // namespace spotweld
