// Complex FFTs of dense rows, through FFTW on the CPU and cuFFT on a GPU.
#pragma once

#include "device.h"

namespace spotweld {

// One workspace's plans: those of cuFFT have temporaries, and so serve one call at a time.
class Transforms {
 public:
  struct Rows {
    i64 is_double, is_forward, count, length;
  };

  explicit Transforms(const Device& device) : device(device) {}

  static const Library& cufft() {
    static const Library library({"libcufft.so.12", "libcufft.so.11"});
    return library;
  }

  static const Library& fftw(bool is_double) {
    static const Library single({"libfftw3f.so.3"}), twice({"libfftw3.so.3"});
    return is_double ? twice : single;
  }

  void run(const Rows& rows, i64 from, i64 to, void* stream) {
    if (!rows.count || !rows.length) return;
    if (std::max(rows.count, rows.length) > INT32_MAX) throw Error("there are too many rows, or they are too long");
    const Words key{rows.is_double, rows.is_forward, rows.count, rows.length};
    if (plans.size() >= MOST_PLANS && !plans.count(key)) device.finish(stream), plans.clear();
    Handle& plan = plans[key];
    if (!plan) plan = device.cuda ? cufft_plan(rows) : fftw_plan(rows, from, to);
    if (!device.cuda) return of_fftw<void>(rows, "execute_dft")(plan.get(), from, to);
    check(cufft().function("cufftSetStream")(*(int*)plan.get(), stream));
    check(cufft().function(rows.is_double ? "cufftExecZ2Z" : "cufftExecC2C")(*(int*)plan.get(), from, to, sign(rows)));
  }

 private:
  static constexpr size_t MOST_PLANS = 32;
  const Device& device;
  std::map<Words, Handle> plans;

  static int sign(const Rows& rows) { return rows.is_forward ? -1 : 1; }

  static void check(int status) {
    if (status) throw Error("cuFFT failed with status " + std::to_string(status));
  }

  template <class Result>
  static Library::Function<Result> of_fftw(const Rows& rows, const std::string& name) {
    return fftw(rows.is_double).function<Result>(((rows.is_double ? "fftw_" : "fftwf_") + name).c_str());
  }

  Handle cufft_plan(const Rows& rows) const {
    constexpr int C2C = 0x29, Z2Z = 0x69;
    int plan = 0;
    check(cufft().function("cufftPlan1d")(&plan, int(rows.length), rows.is_double ? Z2Z : C2C, int(rows.count)));
    return Handle(new int(plan), [](int* dying) { cufft().function("cufftDestroy")(*dying), delete dying; });
  }

  // Only the execution of FFTW's plans is safe in several threads.
  static Handle fftw_plan(const Rows& rows, i64 from, i64 to) {
    constexpr unsigned ESTIMATE = 1 << 6, PRESERVE_INPUT = 1 << 4;
    static std::mutex planning;
    const std::lock_guard<std::mutex> lock(planning);
    const int length = rows.length;
    void* const plan = of_fftw<void*>(rows, "plan_many_dft")(1, &length, int(rows.count), from, nullptr, 1, length, to, nullptr,
                                                             1, length, sign(rows), ESTIMATE | PRESERVE_INPUT);
    if (!plan) throw Error("FFTW has no plan for these sizes");
    return Handle(plan, [rows](void* dying) {
      const std::lock_guard<std::mutex> alone(planning);
      of_fftw<void>(rows, "destroy_plan")(dying);
    });
  }
};

}  // namespace spotweld
