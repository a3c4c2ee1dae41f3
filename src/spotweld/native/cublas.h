// GEMMs through cuBLASLt. It is column-major, so it computes `result^T = b^T @ a^T`.
#pragma once

#include "library.h"
#include "run.h"

namespace spotweld {

struct CublasLt : Library {
  CublasLt() : Library({"libcublasLt.so.13", "libcublasLt.so.12"}) {}
  const Function<> create = function("cublasLtCreate");
  const Function<> create_operation = function("cublasLtMatmulDescCreate");
  const Function<> set_operation = function("cublasLtMatmulDescSetAttribute");
  const Function<> destroy_operation = function("cublasLtMatmulDescDestroy");
  const Function<> create_layout = function("cublasLtMatrixLayoutCreate");
  const Function<> set_layout = function("cublasLtMatrixLayoutSetAttribute");
  const Function<> destroy_layout = function("cublasLtMatrixLayoutDestroy");
  const Function<> create_preference = function("cublasLtMatmulPreferenceCreate");
  const Function<> set_preference = function("cublasLtMatmulPreferenceSetAttribute");
  const Function<> destroy_preference = function("cublasLtMatmulPreferenceDestroy");
  const Function<> suggest = function("cublasLtMatmulAlgoGetHeuristic");
  const Function<> matmul = function("cublasLtMatmul");
  const Function<const char*> status_text = function<const char*>("cublasLtGetStatusString");

  static CublasLt& get() {
    static CublasLt library;
    return library;
  }

  void check(int status) const {
    if (status) throw Error(std::string("cuBLASLt error: ") + status_text(status));
  }

  // `device` must be the current one.
  void* handle_for(i64 device) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!handles[device]) check(create(&handles[device]));
    return handles[device];
  }

 private:
  std::mutex mutex;
  std::map<i64, void*> handles;
};

class CublasMatmul : public Kernel {
 public:
  // What a GEMM may give up for speed.
  enum Allowance : i64 { TF32 = 1, F16_PARTIAL_SUMS = 2, BF16_PARTIAL_SUMS = 4 };

  // Null where cuBLASLt has no algorithm for the sizes and layouts.
  static std::shared_ptr<const Kernel> prepare(const Matmul& matmul, i64 device, i64 allowed) {
    std::shared_ptr<CublasMatmul> made(new CublasMatmul(matmul, device));
    return made->describe(allowed) && made->find_algorithm(allowed) ? made : nullptr;
  }

  void launch(Context& context, const Words& words) const override {
    const size_t bytes = algorithm.workspace_bytes;
    char* const workspace = bytes ? context.scratch(bytes) : nullptr;
    context.leave_host();
    const float narrow[] = {float(matmul.alpha), matmul.has_c ? float(matmul.beta) : 0};
    const double wide[] = {matmul.alpha, matmul.has_c ? matmul.beta : 0};
    const auto scale = [&](int n) {
      return matmul.type == Matmul::F64 ? (const void*)&wide[n] : &narrow[n];
    };
    const auto pointer = [&](int which) { return (void*)words[which]; };
    // The bias is part of the description, which threads share.
    const std::lock_guard<std::mutex> lock(mutex);
    if (matmul.has_bias) set(lt.set_operation, operation, BIAS_POINTER, pointer(Matmul::BIAS));
    lt.check(lt.matmul(
        handle, operation, scale(0), pointer(Matmul::B), layouts[Matmul::B], pointer(Matmul::A),
        layouts[Matmul::A], scale(1), pointer(added()), layouts[added()], pointer(Matmul::RESULT),
        layouts[Matmul::RESULT], &algorithm, workspace, bytes, context.stream));
  }

  ~CublasMatmul() override {
    if (operation) lt.destroy_operation(operation);
    if (preference) lt.destroy_preference(preference);
    for (void* const layout : layouts)
      if (layout) lt.destroy_layout(layout);
  }

 private:
  // The values of cublasLt.h.
  enum { TRANSA = 3, TRANSB = 4, EPILOGUE = 7, BIAS_POINTER = 8, BIAS_BATCH_STRIDE = 10 };
  enum { BATCH_COUNT = 5, BATCH_STRIDE = 6 };
  enum { MAX_WORKSPACE = 1, REDUCTION_SCHEMES = 3, ALIGNMENT_A = 5, ALIGNMENT_D = 8 };
  enum : uint32_t { PLAIN = 1, RELU = 2, BIAS = 4, GELU = 32, SUMS_IN_COMPUTE_TYPE = 2 };
  enum { COMPUTE_F32 = 68, COMPUTE_F64 = 70, COMPUTE_TF32 = 77 };
  static constexpr int DATA_TYPES[] = {0, 1, 2, 14};  // by Matmul::Type
  static constexpr uint64_t WORKSPACE_LIMIT = 32 << 20;

  struct Algorithm {  // cublasLtMatmulHeuristicResult_t
    uint64_t opaque[8];
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
  };

  CublasLt& lt = CublasLt::get();
  Matmul matmul;
  void *handle, *operation = nullptr, *preference = nullptr, *layouts[Matmul::BIAS] = {};
  Algorithm algorithm{};
  mutable std::mutex mutex;

  CublasMatmul(const Matmul& matmul, i64 device) : matmul(matmul), handle(lt.handle_for(device)) {}

  int added() const { return matmul.has_c ? Matmul::C : Matmul::RESULT; }

  template <class Value>
  void set(Library::Function<> setter, void* object, int attribute, Value value) const {
    lt.check(setter(object, attribute, &value, sizeof(value)));
  }

  // `transposes` is the attribute that lets the operand be column-major, or zero.
  bool lay_out(int which, i64 rows, i64 columns, int transposes) {
    Matmul::Strides strides = matmul.strides[which];
    const auto by_rows = [&] {
      return (strides.column == 1 || columns == 1) && (strides.row >= columns || rows == 1);
    };
    if (!by_rows()) {
      std::swap(rows, columns), std::swap(strides.row, strides.column);
      if (!transposes || !by_rows()) return false;
      set(lt.set_operation, operation, transposes, int32_t(1));
    }
    const i64 leading = rows == 1 ? columns : strides.row;
    if (std::max({rows, columns, leading, matmul.batch}) > INT32_MAX) return false;
    lt.check(lt.create_layout(&layouts[which], DATA_TYPES[matmul.type], columns, rows, leading));
    if (matmul.batch > 1) {
      set(lt.set_layout, layouts[which], BATCH_COUNT, int32_t(matmul.batch));
      set(lt.set_layout, layouts[which], BATCH_STRIDE, strides.batch);
      if (const i64 odd = strides.batch * matmul.element_bytes() % 16)
        matmul.alignment = std::min(matmul.alignment, odd & -odd);
    }
    return true;
  }

  bool describe(i64 allowed) {
    const bool is_wide = matmul.type == Matmul::F64;
    const bool in_tf32 = matmul.type == Matmul::F32 && allowed & TF32;
    const int compute = is_wide ? COMPUTE_F64 : in_tf32 ? COMPUTE_TF32 : COMPUTE_F32;
    lt.check(lt.create_operation(&operation, compute, DATA_TYPES[is_wide]));
    constexpr uint32_t ACTIVATIONS[] = {0, RELU, GELU};
    const uint32_t epilogue = ACTIVATIONS[matmul.activation] | (matmul.has_bias ? BIAS : 0u);
    set(lt.set_operation, operation, EPILOGUE, epilogue ? epilogue : uint32_t(PLAIN));
    if (matmul.has_bias) {
      // The heuristic looks at its alignment.
      set(lt.set_operation, operation, BIAS_POINTER, (void*)matmul.alignment);
      if (matmul.batch > 1)
        set(lt.set_operation, operation, BIAS_BATCH_STRIDE, matmul.strides[Matmul::BIAS].batch);
    }
    return matmul.k > 0 && lay_out(Matmul::B, matmul.k, matmul.n, TRANSA) &&
           lay_out(Matmul::A, matmul.m, matmul.k, TRANSB) &&
           lay_out(Matmul::RESULT, matmul.m, matmul.n, 0) &&
           (!matmul.has_c || lay_out(Matmul::C, matmul.m, matmul.n, 0));
  }

  bool find_algorithm(i64 allowed) {
    lt.check(lt.create_preference(&preference));
    set(lt.set_preference, preference, MAX_WORKSPACE, WORKSPACE_LIMIT);
    for (int attribute = ALIGNMENT_A; attribute <= ALIGNMENT_D; ++attribute)
      set(lt.set_preference, preference, attribute, uint32_t(matmul.alignment));
    if (matmul.element_bytes() == 2 &&
        !(allowed & (matmul.type == Matmul::F16 ? F16_PARTIAL_SUMS : BF16_PARTIAL_SUMS)))
      set(lt.set_preference, preference, REDUCTION_SCHEMES, uint32_t(SUMS_IN_COMPUTE_TYPE));
    int found = 0;
    const int status = lt.suggest(
        handle, operation, layouts[Matmul::B], layouts[Matmul::A], layouts[added()],
        layouts[Matmul::RESULT], preference, 1, &algorithm, &found);
    return !status && found && !algorithm.status;
  }
};

}  // namespace spotweld
