// A Plan as the engine holds it, and what the engine remembers of it for each set of sizes.
// runtime/encoding.py writes the words that a Program is read from.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace spotweld {

using i64 = int64_t;
using Words = std::vector<i64>;

struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};

// What a launch needs from whoever runs it.
struct Context {
  void* stream = nullptr;
  // Memory on the device that stays this launch's own until the launch has run.
  virtual char* scratch(i64 bytes) = 0;
  // Comes before work that may take long and calls nothing of the host's.
  virtual void leave_host() {}
  virtual ~Context() = default;
};

// Work on a device, prepared for one set of sizes and alignments.
struct Kernel {
  virtual void launch(Context& context, const Words& words) const = 0;
  virtual ~Kernel() = default;
};

// Sizes are numbered: first the symbols, then one for each formula.
struct Formula {
  enum Op : i64 { CONSTANT, ADD, MULTIPLY, FLOORDIV, MOD, MIN, MAX };
  i64 op, left, right;

  i64 evaluate(const Words& sizes) const {
    if (op == CONSTANT) return left;
    const i64 a = sizes.at(left), b = sizes.at(right);
    if (op == ADD) return i64(uint64_t(a) + uint64_t(b));
    if (op == MULTIPLY) return i64(uint64_t(a) * uint64_t(b));
    if (op == MIN || op == MAX) return op == MIN ? std::min(a, b) : std::max(a, b);
    const i64 divisor = b ? b : 1;
    const i64 quotient = a / divisor - (a % divisor != 0 && (a < 0) != (divisor < 0));
    return op == FLOORDIV ? quotient : a - quotient * divisor;
  }
};

struct Step {
  enum Kind : i64 { ALLOCATE, RELEASE, LAUNCH, MATMUL, CALL };
  enum Word : i64 { POINTER, INTEGER, REAL };  // a negative one is a pointer, so many bytes into its slot
  i64 kind;
  // Slots to allocate or release; pairs of a slot and a Word; or a MatmulRecord.
  Words operands;
};

// The kernels chosen for one step. Threads read the list while others add to it.
class Choices {
  struct Entry {
    Words signature;
    std::shared_ptr<const Kernel> kernel;
    Entry* next;
  };
  static constexpr int MOST = 64;
  std::atomic<Entry*> first{nullptr};
  std::atomic<int> count{0};

 public:
  const std::shared_ptr<const Kernel>* find(const Words& signature) const {
    for (const Entry* entry = first.load(); entry; entry = entry->next)
      if (entry->signature == signature) return &entry->kernel;
    return nullptr;
  }

  void add(const Words& signature, std::shared_ptr<const Kernel> kernel) {
    if (count >= MOST) return;
    ++count;
    Entry* const entry = new Entry{signature, std::move(kernel), first.load()};
    while (!first.compare_exchange_weak(entry->next, entry)) continue;
  }

  ~Choices() {
    while (Entry* const entry = first.load()) first = entry->next, delete entry;
  }
};

// A Program at one set of sizes.
struct Tape {
  Words sizes;
  Words offsets;  // of each slot in the arena, or -1
  i64 arena_bytes = 0;
  std::unique_ptr<Choices[]> choices;  // of each step
  i64 last_use = 0;
};

class Program {
 public:
  static constexpr i64 ALIGNMENT = 256;

  i64 symbols;
  i64 largest_packed;  // bytes
  std::vector<Formula> formulas;
  Words packable;  // for each slot, the size that gives its bytes, or -1 if the host must own it
  std::vector<Step> steps;

  explicit Program(const Words& code) {
    size_t at = 0;
    const auto next = [&] { return code.at(at++); };
    symbols = next(), largest_packed = next();
    for (i64 n = next(); n > 0; --n) formulas.push_back({next(), next(), next()});
    for (i64 n = next(); n > 0; --n) packable.push_back(next());
    for (i64 n = next(); n > 0; --n) {
      steps.push_back({next(), {}});
      for (i64 k = next(); k > 0; --k) steps.back().operands.push_back(next());
    }
    capacity = std::clamp<size_t>((1 << 16) / (steps.size() + 1), 32, 512);
  }

  // `key` holds the symbols, and then whatever else the choice of kernels depends on.
  std::shared_ptr<Tape> tape_for(const Words& key) {
    std::shared_ptr<Tape> evicted;  // outlives the lock, since freeing it may call the host
    const std::lock_guard<std::mutex> lock(mutex);
    auto found = tapes.find(key);
    if (found == tapes.end()) {
      if (tapes.size() >= capacity) {
        const auto oldest = std::min_element(tapes.begin(), tapes.end(), [](auto& a, auto& b) {
          return a.second->last_use < b.second->last_use;
        });
        evicted = oldest->second;
        tapes.erase(oldest);
      }
      found = tapes.emplace(key, instantiate(key)).first;
    }
    found->second->last_use = ++clock;
    return found->second;
  }

 private:
  std::mutex mutex;
  std::map<Words, std::shared_ptr<Tape>> tapes;
  size_t capacity;
  i64 clock = 0;

  std::shared_ptr<Tape> instantiate(const Words& key) const {
    auto tape = std::make_shared<Tape>();
    tape->sizes.assign(key.begin(), key.begin() + symbols);
    for (const Formula& formula : formulas) tape->sizes.push_back(formula.evaluate(tape->sizes));
    tape->choices.reset(new Choices[steps.size()]);
    pack(*tape);
    return tape;
  }

  // Gives each temporary the tightest gap among those that live when it is made.
  void pack(Tape& tape) const {
    tape.offsets.assign(packable.size(), -1);
    std::map<i64, i64> live;  // from start to end
    for (const Step& step : steps) {
      if (step.kind == Step::RELEASE)
        for (const i64 slot : step.operands) live.erase(tape.offsets.at(slot));
      if (step.kind != Step::ALLOCATE) continue;
      const i64 slot = step.operands.at(0);
      if (packable.at(slot) < 0 || tape.sizes.at(packable[slot]) > largest_packed) continue;
      const i64 wanted = std::max<i64>(tape.sizes[packable[slot]], 1);
      const i64 bytes = (wanted + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
      i64 best = -1, best_gap = INT64_MAX, end = 0;
      for (const auto& [start, next_end] : live) {
        if (start - end >= bytes && start - end < best_gap) best = end, best_gap = start - end;
        end = next_end;
      }
      tape.offsets[slot] = best = best < 0 ? end : best;
      live[best] = best + bytes;
      tape.arena_bytes = std::max(tape.arena_bytes, best + bytes);
    }
  }
};

}  // namespace spotweld
