// Accumulators, for both targets. T is a scalar or, on the CPU, a vector.
// Each has `empty`, `add`, `merge` and `result`, and `zip`, which combines two of them by field.
// The target defines Like, splat and weight_of first.

namespace sw {

#define SW_FOLD(Name, op, identity) \
  template <class T> struct alignas(alignof(T) < 4 ? 4 : alignof(T)) Name { \
    T value; \
    static SW_FN Name empty() { using E = Element<T>; return {splat<T>(identity)}; } \
    SW_FN void add(T x) { value = sw::op(value, x); } \
    SW_FN void merge(Name other) { add(other.value); } \
    SW_FN T result() const { return value; } \
    template <class F> SW_FN auto zip(Name other, F f) const { \
      return Name<decltype(f(value, value))>{f(value, other.value)}; \
    } \
  };
SW_FOLD(Sum, add, E(0))
SW_FOLD(Product, mul, E(1))
SW_FOLD(Max, max, Limits<E>::lowest())
SW_FOLD(Min, min, Limits<E>::highest())
SW_FOLD(LogSumExp, logaddexp, Limits<E>::lowest())

// The first position of the extreme. NaN beats every number.
template <class T, bool Largest> struct Extreme {
  using Position = Like<T, i64>;
  T value;
  Position position;
  static SW_FN Extreme empty() {
    using L = Limits<Element<T>>;
    return {splat<T>(Largest ? L::lowest() : L::highest()), splat<Position>(Limits<i64>::highest())};
  }
  SW_FN void add(T x, Position at) {
    const auto earlier = lt(at, position);
    const auto better = bit_or(Largest ? lt(value, x) : lt(x, value), bit_and(eq(x, value), earlier));
    const auto wins = bit_or(better, bit_and(ne(x, x), bit_or(eq(value, value), earlier)));
    value = where(wins, x, value);
    position = where(wins, at, position);
  }
  SW_FN void merge(Extreme other) { add(other.value, other.position); }
  SW_FN Position result() const { return position; }
  template <class F> SW_FN auto zip(Extreme other, F f) const {
    return Extreme<decltype(f(value, value)), Largest>{
        f(value, other.value), f(position, other.position)};
  }
};
template <class T> using ArgMax = Extreme<T, true>;
template <class T> using ArgMin = Extreme<T, false>;

// Welford's update and Chan's merge, which stay accurate far from zero.
template <class T> struct Moments {
  T count, mean, m2;
  static SW_FN T number(int n) { return splat<T>(Element<T>(n)); }
  static SW_FN Moments empty() { return {number(0), number(0), number(0)}; }
  SW_FN void add(T x) {
    count = sw::add(count, number(1));
    const T before = sub(x, mean);
    mean = fma(before, weight_of(count), mean);
    m2 = fma(before, sub(x, mean), m2);
  }
  SW_FN void merge(Moments other) {
    const T total = sw::add(count, other.count), gap = sub(other.mean, mean);
    // The reciprocal is inexact, yet an empty total must take the other's mean as it is.
    const T share = mul(other.count, weight_of(max(total, number(1))));
    const T step = where(eq(count, number(0)), gap, mul(gap, share));
    m2 = fma(mul(step, count), gap, sw::add(m2, other.m2));
    mean = sw::add(mean, step);
    count = total;
  }
  SW_FN T result() const { return m2; }
  template <class F> SW_FN auto zip(Moments other, F f) const {
    return Moments<decltype(f(m2, m2))>{f(count, other.count), f(mean, other.mean), f(m2, other.m2)};
  }
};

}  // namespace sw
