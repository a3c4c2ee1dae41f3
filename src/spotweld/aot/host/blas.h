// GEMMs on the CPU, through a CBLAS library.
#pragma once

#include <cmath>

#include "cpu.h"
#include "run.h"

namespace spotweld {

struct Blas {
  void *single = nullptr, *twice = nullptr;  // sgemm and dgemm
  void *single_vector = nullptr, *twice_vector = nullptr;  // sgemv and dgemv, if it has them
  bool has_wide_integers = false;
  // Our own copy works on our threads. A second pool would spin while ours works, and the reverse.
  bool is_sliced = false;

  Blas(const char* chosen, const std::string& bundled) {
    void* library = nullptr;
    if (chosen || !bundled.empty()) {
      library = dlopen(chosen ? chosen : bundled.c_str(), RTLD_NOW);
      if (!library) fail(SPOTWELD_WRONG_MACHINE, "the BLAS library could not be loaded: ", dlerror());
    }
    for (const char* name : {"libopenblas.so.0", "libmkl_rt.so.2", "libblis.so.4", "libcblas.so.3", "libblas.so.3"})
      if (!library) library = dlopen(name, RTLD_NOW);
    if (!library)
      fail(SPOTWELD_WRONG_MACHINE, "the package needs OpenBLAS, MKL or BLIS, and found none: install one,",
           " name it in the settings, or export with aot.bundle_blas");
    for (const std::string suffix : {"", "64_"})
      for (const std::string prefix : {"", "scipy_"}) {
        const auto find = [&](const char* name) { return dlsym(library, (prefix + name + suffix).c_str()); };
        if (!(single = find("cblas_sgemm")) || !(twice = find("cblas_dgemm"))) continue;
        single_vector = find("cblas_sgemv"), twice_vector = find("cblas_dgemv");
        has_wide_integers = !suffix.empty();
        void* const set_threads = chosen || bundled.empty() ? nullptr : find("openblas_set_num_threads");
        if ((is_sliced = set_threads)) Library::Function<void>{set_threads}(1);
        return;
      }
    fail(SPOTWELD_WRONG_MACHINE, "the BLAS library has no cblas_sgemm");
  }
};

// A float32 linear layer through targets/cpu/gemm.h, which reads the weights where they lie.
class LinearLayer : public Kernel {
  static constexpr i64 MOST_ROWS = 64, LEAST_DEPTH = 128, LEAST_WEIGHTS = 1 << 16;  // BLAS packs them
  Library::Function<> multiply;
  const Team& team;
  Matmul m;

 public:
  LinearLayer(void* function, const Team& team, const Matmul& m) : multiply{function}, team(team), m(m) {}

  static bool gains(const Matmul& m) {
    const bool is_plain = m.type == Matmul::F32 && m.batch == 1 && m.alpha == 1 && !m.has_c && !m.activation;
    const bool is_skinny = m.m <= MOST_ROWS && m.n >= 16 && m.k >= LEAST_DEPTH && m.k * m.n >= LEAST_WEIGHTS;
    return is_plain && is_skinny && m.strides[Matmul::A].column == 1 && m.strides[Matmul::B].row == 1;
  }

  void launch(Context&, const Words& words) const override {
    const i64 gemm[] = {i64(team.parallel), i64(team.thread_number), i64(team.team_size),
                        words[Matmul::A], m.m, m.strides[Matmul::A].row, m.n,
                        words[Matmul::B], m.n, m.strides[Matmul::B].column, 1,
                        m.k, team.threads, words[Matmul::RESULT], m.has_bias ? words[Matmul::BIAS] : 0};
    if (multiply(&gemm[0])) fail(SPOTWELD_FAILED, "no memory for the workspace of a GEMM");
  }
};

template <class Real>
class BlasMatmul : public Kernel {
  enum { ROW_MAJOR = 101, AS_IT_IS = 111, TRANSPOSED = 112 };
  static constexpr i64 LEAST_WORK = 1 << 18, SLICE_UNIT = 16;  // multiply-adds; rows or columns
  struct Layout { int order; i64 leading; };

  const Blas& blas;
  const Team& team;
  Matmul matmul;
  Layout a, b;

  Layout layout(int which, i64 rows, i64 columns) const {
    const auto [_, row, column] = matmul.strides[which];
    const bool by_rows = (column == 1 || columns == 1) && (row >= columns || rows == 1);
    const Layout found = by_rows ? Layout{AS_IT_IS, rows == 1 ? columns : row}
                                 : Layout{TRANSPOSED, columns == 1 ? rows : column};
    if (!blas.has_wide_integers && std::max({rows, columns, found.leading}) > INT32_MAX)
      fail(SPOTWELD_FAILED, "a matrix is too large for a BLAS library with 32-bit integers");
    return found;
  }

  void multiply(const Words& words, i64 batch, i64 top, i64 rows, i64 left, i64 columns) const {
    const auto at = [&](int which, i64 row, i64 column) {
      const Matmul::Strides& step = matmul.strides[which];
      return (Real*)words[which] + batch * step.batch + row * step.row + column * step.column;
    };
    const bool adds = matmul.has_c || matmul.has_bias || !matmul.k;
    for (i64 row = top; adds && row < top + rows; ++row) {
      Real* const out = at(Matmul::RESULT, row, left);
      if (matmul.has_bias) std::copy_n(at(Matmul::BIAS, 0, left), columns, out);
      else std::fill_n(out, columns, Real(0));
      const Real* const c = matmul.has_c ? at(Matmul::C, row, left) : nullptr;
      for (i64 n = 0; c && n < columns; ++n) out[n] += Real(matmul.beta) * c[n];
    }
    const auto call = [&](auto integer) {
      using I = decltype(integer);
      // For one row, a GEMM would spend most of its time on packing the matrix.
      void* const gemv = sizeof(Real) == 4 ? blas.single_vector : blas.twice_vector;
      if (gemv && rows == 1) {
        const bool by_rows = b.order == AS_IT_IS;
        return Library::Function<void>{gemv}(
            int(ROW_MAJOR), int(by_rows ? TRANSPOSED : AS_IT_IS), I(by_rows ? matmul.k : columns),
            I(by_rows ? columns : matmul.k), Real(matmul.alpha), at(Matmul::B, 0, left), I(b.leading),
            at(Matmul::A, top, 0), I(a.order == AS_IT_IS ? 1 : a.leading), Real(adds),
            at(Matmul::RESULT, top, left), I(1));
      }
      Library::Function<void>{sizeof(Real) == 4 ? blas.single : blas.twice}(
          int(ROW_MAJOR), a.order, b.order, I(rows), I(columns), I(matmul.k), Real(matmul.alpha),
          at(Matmul::A, top, 0), I(a.leading), at(Matmul::B, 0, left), I(b.leading), Real(adds),
          at(Matmul::RESULT, top, left), I(matmul.n));
    };
    if (matmul.k) blas.has_wide_integers ? call(i64()) : call(int32_t());
    for (i64 row = top; matmul.activation && row < top + rows; ++row)
      for (Real *x = at(Matmul::RESULT, row, left), *end = x + columns; x < end; ++x) *x = activated(*x);
  }

  Real activated(Real x) const {
    if (matmul.activation == Matmul::RELU) return x < 0 ? 0 : x;
    return x / 2 * (1 + std::tanh(Real(0.7978845608028654) * (x + Real(0.044715) * x * x * x)));
  }

 public:
  BlasMatmul(const Blas& blas, const Team& team, const Matmul& matmul)
      : blas(blas), team(team), matmul(matmul), a(layout(Matmul::A, matmul.m, matmul.k)),
        b(layout(Matmul::B, matmul.k, matmul.n)) {}

  void launch(Context&, const Words& words) const override {
    const i64 m = matmul.m, n = matmul.n, side = std::max(m, n);
    const double work = double(matmul.batch) * m * n * matmul.k;
    const i64 workers = blas.is_sliced ? std::clamp<double>(work / LEAST_WORK, 1, team.threads) : 1;
    const i64 units = (side + SLICE_UNIT - 1) / SLICE_UNIT;
    const i64 slices = std::min((workers + matmul.batch - 1) / matmul.batch, units);
    const auto task = [&](i64 number) {
      const i64 slice = number % slices, start = units * slice / slices * SLICE_UNIT;
      const i64 count = std::min(units * (slice + 1) / slices * SLICE_UNIT, side) - start;
      if (m >= n) multiply(words, number / slices, start, count, 0, n);
      else multiply(words, number / slices, 0, m, start, count);
    };
    if (workers > 1) return team.share(matmul.batch * slices, task);
    for (i64 batch = 0; batch < matmul.batch; ++batch) task(batch);
  }
};

}  // namespace spotweld
