// Vectors of SW_LANES elements, and the primitives that the compiler's vector types give us.

namespace sw {

constexpr int W = SW_LANES;
struct Full { constexpr operator int() const { return W; } };  // a lane count known to be W

template <class T, int N> struct Packed {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = W> using Pack = typename Packed<T, N>::type;

template <int Bytes> struct Signed;
template <> struct Signed<1> { using type = i8; };
template <> struct Signed<2> { using type = i16; };
template <> struct Signed<4> { using type = i32; };
template <> struct Signed<8> { using type = i64; };

// Bools are lanes of 0 and -1.
template <class T> struct LaneOf { using type = T; };
template <> struct LaneOf<bool> { using type = i32; };
template <class T> using Lane = typename LaneOf<T>::type;
template <class T> using Native = Pack<Lane<T>>;
template <class T> struct Vec {
  Native<T> v;
  SW_FN T operator[](int lane) const { return T(v[lane]); }
};
using Mask = Vec<bool>;

template <class T> struct Shape { using Element = T; template <class U> using Like = U; };
template <class T> struct Shape<Vec<T>> {
  using Element = T;
  template <class U> using Like = Vec<U>;
};
template <class T> using Element = typename Shape<T>::Element;
template <class T, class U> using Like = typename Shape<T>::template Like<U>;

// The numbers 0 to N - 1, as a parameter pack.
template <int... I> struct Numbers { using Doubled = Numbers<I..., (I + int(sizeof...(I)))...>; };
template <int N> struct Counting { using type = typename Counting<N / 2>::type::Doubled; };
template <> struct Counting<1> { using type = Numbers<0>; };
template <int N = W> using UpTo = typename Counting<N>::type;

template <class T> T value_of(T x);  // for decltype, to drop a reference
template <class T> SW_FN Lane<T> to_lane(T x) { return same<T, bool> ? Lane<T>(-i32(x)) : x; }

template <class T> SW_FN T splat(Element<T> x) {
  if constexpr (same<T, Element<T>>) return x;
  else return {to_lane(x) - Native<Element<T>>{}};
}

// The way out for whatever has no vector form. Lanes from `count` on are zero.
template <class F> SW_FN auto lanewise(int count, F f) {
  using T = decltype(f(0));
  Lane<T> lanes[W] = {};
  SW_ROLLED for (int lane = 0; lane < count; ++lane) lanes[lane] = to_lane(f(lane));
  Vec<T> result;
  SW_MEMCPY(&result, lanes, sizeof(lanes));
  return result;
}

template <class F> SW_FN bool is_steady(int count, F f) { return f(0) == f(count - 1); }

template <class T, int... I> SW_FN Native<T> lane_numbers(Numbers<I...>) { return Native<T>{I...}; }
template <class T> SW_FN Vec<T> ramp(T start, T step) {
  return {start + lane_numbers<T>(UpTo<>()) * step};
}

// Lane i of the result is lane `Order::at(i, lanes)` of x followed by y.
template <class Order, class N, int... I> SW_FN N shuffle(N x, N y, Numbers<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, Order::at(I, sizeof...(I))...);
#else
  return __builtin_shuffle(x, y, decltype(x == y){Order::at(I, sizeof...(I))...});
#endif
}
template <class Order, class N> SW_FN N shuffle(N x, N y) {
  return shuffle<Order>(x, y, UpTo<sizeof(N) / sizeof(x[0])>());
}
template <int... At> struct Listed {
  static constexpr int order[] = {At...};
  static constexpr int at(int i, int) { return order[i]; }
};
template <int... At, class T> SW_FN Vec<T> pick(Vec<T> x, Vec<T> y) {
  return {shuffle<Listed<At...>>(x.v, y.v)};
}
#define SW_ORDER(Name, lane) \
  template <int K = 0> struct Name { static constexpr int at(int i, int n) { return lane; } };

// g++ splits a change of integer width into halves, where x86 has one instruction for it.
#define SW_RESIZE(instruction, applies) \
  if constexpr (applies && !is_float<To> && !is_float<From> && (from < to ? from : to) * W >= 8) { \
    Pack<To> result; \
    asm(instruction " %1, %0" : "=v"(result) : "v"(x)); \
    return result; \
  }
#define SW_WIDEN(letters, small, large) \
  SW_RESIZE("vpmovsx" letters, from == small && to == large && fits && From(-1) < 0) \
  SW_RESIZE("vpmovzx" letters, from == small && to == large && fits && From(-1) > 0)

template <class To, class N> SW_FN Pack<To> convert(N x) {
  using From = decltype(value_of(x[0]));
  constexpr int from = sizeof(From), to = sizeof(To);
#if defined(__AVX2__) && !defined(__clang__)
  constexpr bool fits = sizeof(N) <= SW_VECTOR_BYTES && sizeof(Pack<To>) <= SW_VECTOR_BYTES;
  SW_WIDEN("bd", 1, 4) SW_WIDEN("wd", 2, 4) SW_WIDEN("dq", 4, 8)
#ifdef __AVX512F__
  SW_RESIZE("vpmovdb", from == 4 && to == 1) SW_RESIZE("vpmovdw", from == 4 && to == 2)
#else
  if constexpr (from == 8 && to == 4 && W == 4 && !is_float<To> && !is_float<From>) {
    Pack<To> result;
    asm("vextracti128 $1, %1, %0; vshufps $0x88, %0, %x1, %0" : "=&x"(result) : "x"(x));
    return result;
  }
#endif
#endif
  // The other conversions compile well if they at most halve or double the width.
  if constexpr (from > 2 * to)
    return convert<To>(__builtin_convertvector(x, Pack<typename UnsignedOf<from / 2>::type>));
  else if constexpr (to > 2 * from) return convert<To>(convert<typename Signed<2 * from>::type>(x));
  else return __builtin_convertvector(x, Pack<To>);
}

template <class N> SW_FN Mask as_mask(N compared) { return {convert<i32>(compared)}; }
SW_FN Mask first_lanes(int count) { return {lane_numbers<i32>(UpTo<>()) < count}; }

template <class T> SW_FN Vec<T> where(Mask condition, Vec<T> x, Vec<T> y) {
  return {convert<typename Signed<sizeof(Lane<T>)>::type>(condition.v) ? x.v : y.v};
}
template <class To, class From> SW_FN Vec<To> bitcast(Vec<From> x) {
  if constexpr (same<To, bool>) return as_mask(x.v != 0);
  else if constexpr (same<From, bool>) return {convert<To>(-x.v)};
  else return {(Native<To>)x.v};
}
template <class To, class From> SW_FN Vec<To> cast(Vec<From> x) {
  if constexpr (same<To, bool>) return as_mask(x.v != 0);
  else if constexpr (same<From, bool>) return cast<To>(Vec<i32>{-x.v});
  else if constexpr (same<From, f64> && same<To, u8>) return cast<To>(cast<i64>(x));
  else if constexpr (is_float<From> != is_float<To> && (sizeof(To) < 4 || sizeof(From) < 4))
    return cast<To>(cast<i32>(x));
  else return {convert<To>(x.v)};
}

// Signed lanes wrap because of -fwrapv.
#define SW_OPERATOR(name, op) \
  template <class T> SW_FN Vec<T> name(Vec<T> x, Vec<T> y) { return {x.v op y.v}; }
#define SW_COMPARISON(name, op) \
  template <class T> SW_FN Mask name(Vec<T> x, Vec<T> y) { \
    if constexpr (same<T, bool>) return {-x.v op -y.v}; \
    else return as_mask(x.v op y.v); \
  }
SW_OPERATOR(add, +) SW_OPERATOR(sub, -) SW_OPERATOR(mul, *) SW_OPERATOR(div, /)
SW_OPERATOR(bit_and, &) SW_OPERATOR(bit_or, |) SW_OPERATOR(bit_xor, ^)
SW_COMPARISON(eq, ==) SW_COMPARISON(ne, !=) SW_COMPARISON(lt, <) SW_COMPARISON(le, <=)
SW_FN Mask add(Mask x, Mask y) { return bit_or(x, y); }
SW_FN Mask mul(Mask x, Mask y) { return bit_and(x, y); }
template <class T> SW_FN Vec<T> neg(Vec<T> x) { return {-x.v}; }
template <class T> SW_FN Vec<T> bit_not(Vec<T> x) { return {~x.v}; }

template <class T> constexpr Bits<T> sign_bit = Bits<T>(1) << (8 * sizeof(T) - 1);
template <class T> SW_FN Pack<Bits<T>> bits_of(Vec<T> x) { return (Pack<Bits<T>>)x.v; }
template <class T> SW_FN Vec<T> abs(Vec<T> x) {
  if constexpr (is_float<T>) return {(Native<T>)(bits_of(x) & ~sign_bit<T>)};
  else if constexpr (same<T, bool>) return x;
  else return {x.v < 0 ? -x.v : x.v};
}
template <class T> SW_FN Vec<T> copysign(Vec<T> x, Vec<T> y) {
  return {(Native<T>)((bits_of(x) & ~sign_bit<T>) | (bits_of(y) & sign_bit<T>))};
}
template <class T> SW_FN Mask signbit(Vec<T> x) {
  return as_mask((Pack<typename Signed<sizeof(T)>::type>)x.v < 0);
}
template <class T> SW_FN Vec<T> shift_left(Vec<T> x, Vec<T> by) {
  constexpr Bits<T> most = 8 * sizeof(T) - 1;
  return {bits_of(by) <= most ? (Native<T>)(bits_of(x) << (bits_of(by) & most)) : Native<T>{}};
}
template <class T> SW_FN Vec<T> shift_right(Vec<T> x, Vec<T> by) {
  constexpr Bits<T> most = 8 * sizeof(T) - 1;
  const Native<T> beyond = x.v < 0 ? ~Native<T>{} : Native<T>{};
  return {bits_of(by) <= most ? x.v >> (by.v & T(most)) : beyond};
}

// Has the sign of `x + lane * step - y`, for a step of at most 2^21.
SW_FN Vec<i32> gap(i64 x, i64 y, i32 step) {
  i64 difference;
  if (__builtin_sub_overflow(x, y, &difference)) difference = x < y ? -(1 << 30) : 1 << 30;
  return ramp<i32>(i32(max<i64>(min<i64>(difference, 1 << 30), -(1 << 30))), step);
}

// These go lane by lane, unless another header has a version for their type.
#define SW_EACH(name) \
  template <class T> SW_APART Vec<T> name(Vec<T> x) { \
    return lanewise(W, [&](int lane) { return sw::name(x[lane]); }); \
  }
#define SW_EACH_PAIR(name) \
  template <class T> SW_APART Vec<T> name(Vec<T> x, Vec<T> y) { \
    return lanewise(W, [&](int lane) { return sw::name(x[lane], y[lane]); }); \
  }
SW_EACH(log2) SW_EACH(log10) SW_EACH_PAIR(pow) SW_EACH_PAIR(fmod) SW_EACH_PAIR(remainder)
SW_EACH_PAIR(floordiv) SW_EACH_PAIR(truncdiv)

}  // namespace sw
