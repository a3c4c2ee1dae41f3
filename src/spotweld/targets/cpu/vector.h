// Vectors of SW_LANES elements, and the primitives on them.

namespace sw {

constexpr int W = SW_LANES;
struct Full { constexpr operator int() const { return W; } };  // a lane count known to be W

// Bools are lanes of 0 and -1.
template <class T> struct LaneOf { using type = T; };
template <> struct LaneOf<bool> { using type = i32; };
template <class T> struct Vec {
  using Lane = typename LaneOf<T>::type;
  typedef Lane Native __attribute__((vector_size(W * sizeof(Lane))));
  Native v;
  SW_FN T operator[](int lane) const { return T(v[lane]); }
  SW_FN void set(int lane, T x) { v[lane] = same<T, bool> ? Lane(-Lane(x)) : Lane(x); }
};
template <class T> using Native = typename Vec<T>::Native;
using Mask = Vec<bool>;

template <class T> struct Shape { using Element = T; template <class U> using Like = U; };
template <class T> struct Shape<Vec<T>> { using Element = T; template <class U> using Like = Vec<U>; };
template <class T> using Element = typename Shape<T>::Element;
template <class T, class U> using Like = typename Shape<T>::template Like<U>;

template <class T> SW_FN T splat(Element<T> x) {
  if constexpr (same<T, Element<T>>) return x;
  else if constexpr (same<T, Mask>) return {-i32(x) - Native<i32>{}};
  else return {x - typename T::Native{}};
}

// The way out for whatever has no vector form. Lanes from `count` on are zero.
template <class F> SW_FN auto lanewise(int count, F f) {
  Vec<decltype(f(0))> result{};
  for (int lane = 0; lane < count; ++lane) result.set(lane, f(lane));
  return result;
}

template <class T> SW_FN Vec<T> ramp(T start, T step) {
  Vec<T> lanes;
  SW_UNROLL for (int lane = 0; lane < W; ++lane) lanes.v[lane] = lane;
  return {start + lanes.v * step};
}
template <class N> SW_FN Mask as_mask(N compared) { return {__builtin_convertvector(compared, Native<i32>)}; }
SW_FN Mask first_lanes(int count) { return as_mask(ramp<i32>(0, 1).v < count); }
SW_FN bool all_of(Mask mask, int count) {
  const Native<i32> failed = ~mask.v & first_lanes(count).v;
  i32 any = 0;
  SW_UNROLL for (int lane = 0; lane < W; ++lane) any |= failed[lane];
  return !any;
}

template <class T> SW_FN Vec<T> where(Mask condition, Vec<T> x, Vec<T> y) {
  using Selector = decltype(x.v == y.v);
  return {__builtin_convertvector(condition.v, Selector) ? x.v : y.v};
}
template <class To, class From> SW_FN Vec<To> bitcast(Vec<From> x) { return {(Native<To>)x.v}; }
template <class To, class From> SW_FN Vec<To> cast(Vec<From> x) {
  if constexpr (same<To, bool>) return as_mask(x.v != 0);
  else if constexpr (same<From, bool>) return {__builtin_convertvector(-x.v, Native<To>)};
  else if constexpr (is_float<From> && same<To, u8>) return cast<To>(cast<i64>(x));
  else if constexpr (is_float<From> && !is_float<To> && sizeof(To) < 4) return cast<To>(cast<i32>(x));
  else return {__builtin_convertvector(x.v, Native<To>)};
}

// Signed lanes wrap because of -fwrapv.
#define SW_OPERATOR(name, op) \
  template <class T> SW_FN Vec<T> name(Vec<T> x, Vec<T> y) { return {x.v op y.v}; }
#define SW_COMPARISON(name, op) \
  template <class T> SW_FN Mask name(Vec<T> x, Vec<T> y) { \
    if constexpr (same<T, bool>) return as_mask(-x.v op -y.v); \
    else return as_mask(x.v op y.v); \
  }
SW_OPERATOR(add, +) SW_OPERATOR(sub, -) SW_OPERATOR(mul, *) SW_OPERATOR(div, /)
SW_OPERATOR(bit_and, &) SW_OPERATOR(bit_or, |) SW_OPERATOR(bit_xor, ^)
SW_COMPARISON(eq, ==) SW_COMPARISON(ne, !=) SW_COMPARISON(lt, <) SW_COMPARISON(le, <=)
template <class T> SW_FN Vec<T> neg(Vec<T> x) { return {-x.v}; }
template <class T> SW_FN Vec<T> bit_not(Vec<T> x) { return {~x.v}; }
template <class T> SW_FN Vec<T> max(Vec<T> x, Vec<T> y) { return where(bit_or(lt(y, x), ne(x, x)), x, y); }
template <class T> SW_FN Vec<T> min(Vec<T> x, Vec<T> y) { return where(bit_or(lt(x, y), ne(x, x)), x, y); }

#define SW_EACH(name) \
  template <class T> SW_FN auto name(Vec<T> x) { \
    return lanewise(W, [&](int lane) { return sw::name(x[lane]); }); \
  }
#define SW_EACH_PAIR(name) \
  template <class T> SW_FN Vec<T> name(Vec<T> x, Vec<T> y) { \
    return lanewise(W, [&](int lane) { return sw::name(x[lane], y[lane]); }); \
  }
SW_EACH(exp) SW_EACH(exp2) SW_EACH(expm1) SW_EACH(log) SW_EACH(log2) SW_EACH(log10) SW_EACH(log1p)
SW_EACH(sin) SW_EACH(cos) SW_EACH(tan) SW_EACH(asin) SW_EACH(acos) SW_EACH(atan) SW_EACH(sinh)
SW_EACH(cosh) SW_EACH(tanh) SW_EACH(asinh) SW_EACH(acosh) SW_EACH(atanh) SW_EACH(erf) SW_EACH(erfc)
SW_EACH(lgamma) SW_EACH(sqrt) SW_EACH(rsqrt) SW_EACH(floor) SW_EACH(ceil) SW_EACH(trunc)
SW_EACH(round) SW_EACH(abs) SW_EACH(sigmoid) SW_EACH(normal_cdf) SW_EACH(signbit) SW_EACH_PAIR(pow)
SW_EACH_PAIR(atan2) SW_EACH_PAIR(hypot) SW_EACH_PAIR(copysign) SW_EACH_PAIR(fmod)
SW_EACH_PAIR(remainder) SW_EACH_PAIR(floordiv) SW_EACH_PAIR(truncdiv) SW_EACH_PAIR(shift_left)
SW_EACH_PAIR(shift_right)
template <class T> SW_FN Vec<T> fma(Vec<T> x, Vec<T> y, Vec<T> z) {
  return lanewise(W, [&](int lane) { return fma(x[lane], y[lane], z[lane]); });
}
template <class T> SW_FN Vec<f32> round_to(Vec<f32> x) {
  return lanewise(W, [&](int lane) { return round_to<T>(x[lane]); });
}
template <class T> SW_FN T weight_of(T count) { return div(splat<T>(1), count); }

// Memory. `count` is Full or, in a tail, a number of lanes.

template <class T, class Count> SW_FN Vec<Compute<T>> load(const T* from, Count count) {
  if constexpr (same<Count, Full> && same<T, Compute<T>> && !same<T, bool>) {
    Vec<T> result;
    __builtin_memcpy(&result, from, sizeof(result));
    return result;
  } else {
    return lanewise(count, [&](int lane) { return widen(from[lane]); });
  }
}
template <class T, class Count> SW_FN void store(T* to, Vec<Compute<T>> x, Count count) {
  if constexpr (same<Count, Full> && same<T, Compute<T>> && !same<T, bool>) {
    __builtin_memcpy(to, &x, sizeof(x));
  } else {
    for (int lane = 0; lane < count; ++lane) to[lane] = narrow<T>(x[lane]);
  }
}

}  // namespace sw
