// The primitives on scalars, with eager PyTorch's results, for both targets.
// The target defines SW_LIBM, and the conversions of f16 and bf16, first.

namespace sw {

// A float of E exponent and M fraction bits, rounded to nearest even. Larger values give `over`.
template <int E, int M> SW_FN u32 encode(f32 x, u32 over, u32 nan) {
  constexpr u32 bias = (1u << (E - 1)) - 1, dropped = 23 - M;
  const u32 bits = bitcast<u32>(x), magnitude = bits & 0x7fffffffu;
  u32 result;
  if (magnitude > 0x7f800000u) {
    result = nan;
  } else if (magnitude < (128 - bias) << 23) {
    // Subnormal: adding a large power of two lets the hardware round.
    constexpr u32 anchor = (128 - bias + dropped) << 23;
    result = bitcast<u32>(bitcast<f32>(magnitude) + bitcast<f32>(anchor)) - anchor;
  } else {
    const u32 half = (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    result = (magnitude - ((127 - bias) << 23) + half) >> dropped;
    result = result > over ? over : result;
  }
  return result | bits >> 31 << (E + M);
}

template <class T> SW_FN T widen(T x) { return x; }
SW_FN f32 widen(f16 x) { return from_f16(x.bits); }
SW_FN f32 widen(bf16 x) { return bitcast<f32>(u32(x.bits) << 16); }
SW_FN f32 widen(e5m2 x) { return from_f16(u16(x.bits << 8)); }
#ifdef SW_CONVERTS_FP8
SW_FN f32 widen(e4m3 x) { return from_e4m3_pair(x.bits, 0); }
template <class T> SW_FN u32 to_fp8(f32 x) { return to_finite_fp8_pair<T>(x, 0.0f) + overflows<T>(x); }
#else
SW_FN f32 widen(e4m3 x) {
  const f32 value = 256.0f * from_f16(u16((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7));
  return (x.bits & 0x7f) == 0x7f ? Limits<f32>::nan() : value;
}
template <class T> SW_FN u32 to_fp8(f32 x) {
  return same<T, e4m3> ? encode<4, 3>(x, 0x7f, 0x7f) : encode<5, 2>(x, 0x7c, 0x7f);
}
#endif

template <class T> SW_FN T narrow(Compute<T> x) {
  if constexpr (same<T, f16>) return {to_f16(x)};
  else if constexpr (same<T, bf16>) return {to_bf16(x)};
  else if constexpr (same<T, e4m3> || same<T, e5m2>) return {u8(to_fp8<T>(x))};
  else return x;
}

template <class T> SW_FN f32 round_to(f32 x) {
  if constexpr (same<T, bf16>) return round_to_bf16(x);
  else return widen(narrow<T>(x));
}

template <class T> SW_FN i32 to_bits(f32 x) { return narrow<T>(x).bits; }
template <class T> SW_FN f32 from_bits(i32 x) { return widen(T{Bits<T>(x)}); }

template <class To, class From> SW_FN To cast(From x) {
  if constexpr (same<To, bool>) return x != From(0);
  else if constexpr (is_float<From> && same<To, u8>) return To(i64(x));
  else if constexpr (is_float<From> && !is_float<To> && sizeof(To) < 4) return To(i32(x));
  else if constexpr (same<To, f32> && (same<From, i8> || same<From, u8>)) {
    // A GPU converts bytes more slowly than it reads them. This puts one into the mantissa of 2^23.
    constexpr u32 offset = same<From, i8> ? 128 : 0;
    return bitcast<f32>(u32(u8(x)) ^ (0x4b000000u | offset)) - (0x1p23f + offset);
  } else return To(x);
}

#define SW_UNARY(name, libm) \
  SW_FN f32 name(f32 x) { return SW_LIBM(libm##f)(x); } \
  SW_FN f64 name(f64 x) { return SW_LIBM(libm)(x); }
#define SW_BINARY(name, libm) \
  SW_FN f32 name(f32 x, f32 y) { return SW_LIBM(libm##f)(x, y); } \
  SW_FN f64 name(f64 x, f64 y) { return SW_LIBM(libm)(x, y); }
SW_UNARY(exp, exp) SW_UNARY(exp2, exp2) SW_UNARY(expm1, expm1) SW_UNARY(log, log)
SW_UNARY(log2, log2) SW_UNARY(log10, log10) SW_UNARY(log1p, log1p) SW_UNARY(sin, sin)
SW_UNARY(cos, cos) SW_UNARY(tan, tan) SW_UNARY(asin, asin) SW_UNARY(acos, acos)
SW_UNARY(atan, atan) SW_UNARY(sinh, sinh) SW_UNARY(cosh, cosh) SW_UNARY(tanh, tanh)
SW_UNARY(asinh, asinh) SW_UNARY(acosh, acosh) SW_UNARY(atanh, atanh) SW_UNARY(erf, erf)
SW_UNARY(erfc, erfc) SW_UNARY(lgamma, lgamma) SW_UNARY(sqrt, sqrt) SW_UNARY(floor, floor)
SW_UNARY(ceil, ceil) SW_UNARY(trunc, trunc) SW_UNARY(round, rint) SW_UNARY(abs, fabs)
SW_BINARY(pow, pow) SW_BINARY(atan2, atan2) SW_BINARY(hypot, hypot) SW_BINARY(fmod, fmod)
SW_BINARY(copysign, copysign)
SW_FN f32 fma(f32 x, f32 y, f32 z) { return SW_LIBM(fmaf)(x, y, z); }
SW_FN f64 fma(f64 x, f64 y, f64 z) { return SW_LIBM(fma)(x, y, z); }

// Integers wrap, which C++ promises only of unsigned types that are at least as wide as int.
template <class T> SW_FN auto wrapping(T x) {
  if constexpr (is_float<T>) return x;
  else if constexpr (sizeof(T) == 8) return u64(x);
  else return u32(x);
}
template <class T, class Wide> SW_FN T wrapped(Wide x) {
  if constexpr (sizeof(T) < 4) SW_KEEP_WIDE(x);
  return T(x);
}
template <class T> SW_FN T add(T x, T y) { return wrapped<T>(wrapping(x) + wrapping(y)); }
template <class T> SW_FN T sub(T x, T y) { return wrapped<T>(wrapping(x) - wrapping(y)); }
template <class T> SW_FN T mul(T x, T y) { return wrapped<T>(wrapping(x) * wrapping(y)); }
template <class T> SW_FN T div(T x, T y) { return x / y; }
template <class T> SW_FN T neg(T x) { return wrapped<T>(-wrapping(x)); }
template <class T> SW_FN T abs(T x) { return x < T(0) ? neg(x) : x; }
template <class T> SW_FN T max(T x, T y) { return x > y || x != x ? x : y; }
template <class T> SW_FN T min(T x, T y) { return x < y || x != x ? x : y; }
template <class T> SW_FN T rsqrt(T x) { return T(1) / sqrt(x); }
template <class T> SW_FN T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }
template <class T> SW_FN T normal_cdf(T x) {
  return T(0.5) * (T(1) + erf(x * T(0.70710678118654752440)));
}

template <class T> SW_FN bool eq(T x, T y) { return x == y; }
template <class T> SW_FN bool ne(T x, T y) { return x != y; }
template <class T> SW_FN bool lt(T x, T y) { return x < y; }
template <class T> SW_FN bool le(T x, T y) { return x <= y; }
template <class T> SW_FN bool signbit(T x) { return bitcast<Bits<T>>(x) >> (8 * sizeof(T) - 1); }
template <class T> SW_FN T where(bool condition, T x, T y) { return condition ? x : y; }
// Also for vectors. Equal infinities have no difference.
template <class T> SW_FN T logaddexp(T x, T y) {
  const T high = where(lt(x, y), y, x), low = where(lt(x, y), x, y);
  return add(high, log1p(exp(where(eq(x, y), T{}, sub(low, high)))));
}

template <class T> SW_FN T bit_and(T x, T y) { return T(x & y); }
template <class T> SW_FN T bit_or(T x, T y) { return T(x | y); }
template <class T> SW_FN T bit_xor(T x, T y) { return T(x ^ y); }
template <class T> SW_FN T bit_not(T x) { return T(~x); }
SW_FN bool bit_not(bool x) { return !x; }
template <class T> SW_FN T shift_left(T x, T by) {
  return u64(by) < 8 * sizeof(T) ? T(wrapping(x) << by) : T(0);
}
template <class T> SW_FN T shift_right(T x, T by) {
  return u64(by) < 8 * sizeof(T) ? T(x >> by) : T(x < T(0) ? -1 : 0);
}

// Integer division never traps. Where a zero divisor is an error, a guard has reported it.
template <class T> SW_FN T truncdiv(T x, T y) {
  return y == T(0) ? T(0) : T(-1) < T(0) && y == T(-1) ? neg(x) : T(x / y);
}
template <class T> SW_FN T fmod(T x, T y) {
  return y == T(0) || (T(-1) < T(0) && y == T(-1)) ? T(0) : T(x % y);
}
template <class T> SW_FN T remainder(T x, T y) {
  const T rest = fmod(x, y);
  return rest != T(0) && (rest < T(0)) != (y < T(0)) ? T(rest + y) : rest;
}
template <class T> SW_FN T floordiv(T x, T y) {
  const T rest = fmod(x, y);
  const bool rounded_up = rest != T(0) && (rest < T(0)) != (y < T(0));
  if constexpr (is_float<T>) {
    // As in Python: dividing what is left after the remainder keeps the two consistent.
    if (y == T(0)) return x / y;
    const T whole = (x - rest) / y - T(rounded_up), low = floor(whole);
    return whole == T(0) ? copysign(T(0), x / y) : whole - low > T(0.5) ? low + T(1) : low;
  } else {
    return T(truncdiv(x, y) - T(rounded_up));
  }
}
template <class T> SW_FN T pow(T base, T exponent) {
  if (exponent < T(0)) return base == T(1) ? base : base == T(-1) ? T(exponent & 1 ? -1 : 1) : T(0);
  T result = 1;
  for (; exponent; exponent >>= 1, base = mul(base, base))
    if (exponent & 1) result = mul(result, base);
  return result;
}

// The very steps of eager's search, so that NaNs and unsorted rows give its answers too.
template <bool Right, class I = i64, class T> SW_FN i64 bisect(const T* row, Compute<T> value, i64 count) {
  I low = 0, length = I(count);
  while (length > 0) {
    const I half = length >> 1;
    const Compute<T> found = widen(row[low + half]);
    const I is_past = !(Right ? found > value : found >= value);
    low += -is_past & (half + 1);
    length = (length - is_past) >> 1;
  }
  return low;
}

// For positions, which are never negative. A divisor is zero only where nothing is accessed.
template <class I> SW_FN I quotient(I x, I y) { return y > 0 ? I(Bits<I>(x) / Bits<I>(y)) : I(0); }

// Philox4x32-10 (Salmon et al., 2011), keyed on `seed`.
struct RandomBlock { u32 words[4]; };
SW_FN RandomBlock philox(i64 seed, u64 counter) {
  u32 a = u32(counter), b = u32(counter >> 32), c = 0, d = 0;
  u32 key0 = u32(seed), key1 = u32(u64(seed) >> 32);
  SW_UNROLL for (int round = 0; round < 10; ++round) {
    const u64 first = u64(0xD2511F53u) * a, second = u64(0xCD9E8D57u) * c;
    a = u32(second >> 32) ^ b ^ key0;
    c = u32(first >> 32) ^ d ^ key1;
    b = u32(second);
    d = u32(first);
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}
template <class I> SW_FN i32 random(i64 seed, I position) {
  const RandomBlock block = philox(seed, Bits<I>(position) >> 2);
  const u32* w = block.words;
  return i32(position & 2 ? (position & 1 ? w[3] : w[2]) : (position & 1 ? w[1] : w[0]));
}

}  // namespace sw
