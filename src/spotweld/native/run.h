// One call of a Program. The host that derives from Run owns the memory and chooses the kernels.
#pragma once

#include <cstring>

#include "program.h"

namespace spotweld {

// `activation(alpha * a @ b + beta * c + bias)` for each of a batch. Strides count elements.
struct Matmul {
  enum Type : i64 { F32, F64, F16, BF16 };
  enum Activation : i64 { NONE, RELU, GELU_TANH };
  enum Word { RESULT, A, C, B, BIAS, WORDS };  // the pointers that its Kernel takes
  struct Strides { i64 batch, row, column; };

  i64 type, activation;
  double alpha, beta;
  i64 batch, m, n, k;
  Strides strides[WORDS];
  bool has_c, has_bias;
  i64 alignment;  // of every pointer, in bytes

  i64 element_bytes() const { return type == F64 ? 8 : type == F32 ? 4 : 2; }
};

// The operands of a MATMUL step. Sizes and strides are given by their numbers.
struct MatmulRecord {
  struct Operand { i64 slot, offset, batch, row, column; };  // no slot is -1; offsets count bytes
  i64 type, activation, alpha, beta, batch, m, n, k;
  i64 siblings;  // GEMMs that share `a`; each adds a `b` and a `bias` to the operands

  const Operand& operand(i64 which, i64 sibling = 0) const {
    return reinterpret_cast<const Operand*>(this + 1)[which + 2 * sibling];
  }
};

class Run : public Context {
 protected:
  const Program& program;
  std::shared_ptr<Tape> tape;
  std::vector<char*> addresses;  // of each slot
  char* arena = nullptr;
  Words words, signature;  // of the current step
  bool is_deterministic = false;  // results must not depend on where the operands lie

  explicit Run(const Program& program) : program(program), addresses(program.packable.size()) {}

  virtual char* allocate(i64 slot) = 0;
  // On first need, unless the host has set `arena`.
  virtual char* allocate_arena() { throw Error("the host gave no arena"); }
  virtual void release(i64 slot) = 0;
  // The bits of the number in a slot.
  virtual i64 number(i64 slot, bool real) = 0;
  virtual std::shared_ptr<const Kernel> choose(i64 step, const Words& words) = 0;
  // With no kernel for it, the step goes to `call`.
  virtual std::shared_ptr<const Kernel> choose(const Matmul& matmul) = 0;
  virtual void call(i64 step) = 0;

  // Needs the tape and the addresses of the inputs.
  void execute() {
    for (size_t at = 0; at < program.steps.size(); ++at) {
      const Words& operands = program.steps[at].operands;
      switch (program.steps[at].kind) {
        case Step::ALLOCATE: {
          const i64 slot = operands[0], offset = tape->offsets[slot];
          if (offset >= 0 && !arena) arena = allocate_arena();
          addresses[slot] = offset < 0 ? allocate(slot) : arena + offset;
          break;
        }
        case Step::RELEASE:
          for (const i64 slot : operands)
            if (tape->offsets[slot] < 0) release(slot);
          break;
        case Step::LAUNCH: launch(at, operands); break;
        case Step::MATMUL: multiply(at, *reinterpret_cast<const MatmulRecord*>(operands.data())); break;
        default: call(at);
      }
    }
  }

 private:
  std::shared_ptr<const Kernel> latest;  // lives until it has run, even if it is not remembered

  template <class Choose>
  const Kernel* chosen(i64 step, Choose choose_now) {
    if (const auto* known = tape->choices[step].find(signature)) return known->get();
    latest = choose_now();
    tape->choices[step].add(signature, latest);
    return latest.get();
  }

  void launch(i64 step, const Words& operands) {
    words.clear(), signature.clear();
    for (size_t at = 0; at < operands.size(); at += 2) {
      const i64 slot = operands[at], kind = operands[at + 1];
      words.push_back(kind <= Step::POINTER ? i64(addresses[slot]) - kind : number(slot, kind == Step::REAL));
      if (kind <= Step::POINTER && words.back() % 16) signature.push_back(at * 16 + words.back() % 16);
    }
    chosen(step, [&] { return choose(step, words); })->launch(*this, words);
  }

  i64 address(const MatmulRecord::Operand& operand) const {
    return operand.slot < 0 ? 0 : i64(addresses[operand.slot]) + tape->sizes[operand.offset];
  }

  // Bytes from each sibling's operand to the next one's, or -1 if these differ or do not suit.
  i64 spacing(const MatmulRecord& record, i64 which) const {
    const i64 first = address(record.operand(which));
    const i64 step = address(record.operand(which, 1)) - first;
    for (i64 n = 2; n < record.siblings; ++n)
      if (address(record.operand(which, n)) != first + n * step) return -1;
    return step % 16 || step < 0 || step >= i64(1) << 31 ? -1 : step;
  }

  Matmul describe(const MatmulRecord& record) const {
    const Words& sizes = tape->sizes;
    Matmul matmul{record.type, record.activation};
    std::memcpy(&matmul.alpha, &record.alpha, 8), std::memcpy(&matmul.beta, &record.beta, 8);
    matmul.batch = sizes[record.batch], matmul.m = sizes[record.m];
    matmul.n = sizes[record.n], matmul.k = sizes[record.k];
    for (int which = 0; which < Matmul::WORDS; ++which) {
      const auto& operand = record.operand(which);
      matmul.strides[which] = {sizes[operand.batch], sizes[operand.row], sizes[operand.column]};
    }
    matmul.has_c = record.operand(Matmul::C).slot >= 0;
    matmul.has_bias = record.operand(Matmul::BIAS).slot >= 0;
    return matmul;
  }

  // Siblings that lie evenly spaced in memory, as weights made in turn often do, are one batch.
  void multiply(i64 step, const MatmulRecord& record) {
    Matmul matmul = describe(record);
    if (!matmul.batch || !matmul.m || !matmul.n) return;
    if (record.siblings > 1 && !is_deterministic) {
      const i64 b = spacing(record, Matmul::B), bias = spacing(record, Matmul::BIAS);
      Matmul whole = matmul;
      whole.batch = record.siblings;
      whole.strides[Matmul::B].batch = b / matmul.element_bytes();
      whole.strides[Matmul::BIAS].batch = bias / matmul.element_bytes();
      if (b > 0 && bias >= 0 && multiply(step, record, whole, 0)) return;
    }
    for (i64 sibling = 0; sibling < record.siblings; ++sibling)
      if (!multiply(step, record, matmul, sibling)) return call(step);
  }

  bool multiply(i64 step, const MatmulRecord& record, Matmul& matmul, i64 sibling) {
    words.clear();
    for (int which = 0; which < Matmul::WORDS; ++which)
      words.push_back(address(record.operand(which, which < Matmul::B ? 0 : sibling)));
    words[Matmul::RESULT] += sibling * matmul.strides[Matmul::RESULT].batch * matmul.element_bytes();
    i64 bits = is_deterministic ? 16 : Program::ALIGNMENT;
    for (const i64 word : words) bits |= word;
    matmul.alignment = bits & -bits;
    signature.assign({matmul.alignment, matmul.batch, matmul.strides[Matmul::B].batch,
                      matmul.strides[Matmul::BIAS].batch});
    const Kernel* const kernel = chosen(step, [&] { return choose(matmul); });
    if (kernel) kernel->launch(*this, words);
    return kernel;
  }
};

}  // namespace spotweld
