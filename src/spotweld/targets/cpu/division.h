// Whole quotients and remainders, through float64, in which those of 32-bit numbers are exact.
// A vector with a lane for which that does not hold goes lane by lane.

namespace sw {

template <class T> SW_FN bool divides_exactly(Vec<T> x, Vec<T> y) {
  if constexpr (is_float<T>) {
    const Pack<T> size = abs(y).v, most = size * T(same<T, f32> ? 0x1p24 : 0x1p52);
    return all_of(as_mask((abs(x).v < most) & (size < Limits<T>::highest())), W);
  } else {
    constexpr T most = 0x7fffffff;
    return all_of(as_mask((x.v >= -most) & (x.v <= most) & (y.v >= -most) & (y.v <= most) & (y.v != 0)), W);
  }
}

template <class T> SW_FN Pack<T> whole_quotient(Vec<T> x, Vec<T> y) {
  return convert<T>(convert<i32>(convert<f64>(convert<i32>(x.v)) / convert<f64>(convert<i32>(y.v))));
}

// With the sign of x.
template <class T> SW_FN Pack<T> rest_of(Vec<T> x, Vec<T> y) {
  if constexpr (same<T, f64>) {  // the fused product is exact, but the quotient may be rounded up
    const Vec<T> size = abs(y), rest = fma(neg(trunc(div(abs(x), size))), size, abs(x));
    return copysign(Vec<T>{rest.v < 0 ? rest.v + size.v : rest.v}, x).v;
  } else if constexpr (same<T, f32>) {
    const Pack<f64> top = convert<f64>(x.v), bottom = convert<f64>(y.v);
    return copysign(Vec<T>{convert<T>(top - convert<f64>(convert<i32>(top / bottom)) * bottom)}, x).v;
  } else {
    return convert<T>(convert<i32>(x.v) - convert<i32>(whole_quotient(x, y)) * convert<i32>(y.v));
  }
}
template <class T> SW_FN auto is_rounded_up(Pack<T> rest, Vec<T> y) {
  return (rest != 0) & ((rest < 0) != (y.v < 0));
}
template <class T> SW_FN Pack<T> floored_rest(Vec<T> x, Vec<T> y) {
  const Pack<T> rest = rest_of(x, y);
  return is_rounded_up(rest, y) ? rest + y.v : rest;
}
template <class T> SW_FN Pack<T> floored_quotient(Vec<T> x, Vec<T> y) {
  const Pack<T> rest = rest_of(x, y);
  if constexpr (is_float<T>) {  // as the scalar one, whose roundings show in large quotients
    const Pack<T> cut = (x.v - rest) / y.v, whole = is_rounded_up(rest, y) ? cut - 1 : cut;
    const Pack<T> low = floor(Vec<T>{whole}).v, zero = copysign(Vec<T>{}, mul(x, y)).v;
    return whole == 0 ? zero : whole - low > T(0.5) ? low + 1 : low;
  } else {
    const Pack<T> cut = whole_quotient(x, y);
    return is_rounded_up(rest, y) ? cut - 1 : cut;
  }
}

#define SW_DIVISION(T, name, exact) \
  SW_FN Vec<T> name(Vec<T> x, Vec<T> y) { \
    return divides_exactly(x, y) ? Vec<T>{exact(x, y)} : name<T>(x, y); \
  }
#define SW_DIVISIONS(T) \
  SW_DIVISION(T, fmod, rest_of) SW_DIVISION(T, remainder, floored_rest) \
  SW_DIVISION(T, floordiv, floored_quotient)
SW_DIVISIONS(f32) SW_DIVISIONS(i32) SW_DIVISION(i32, truncdiv, whole_quotient)
#define SW_WIDENED(T, name) \
  SW_FN Vec<T> name(Vec<T> x, Vec<T> y) { return cast<T>(name(cast<i32>(x), cast<i32>(y))); }
#define SW_ALL_WIDENED(T) \
  SW_WIDENED(T, fmod) SW_WIDENED(T, remainder) SW_WIDENED(T, floordiv) SW_WIDENED(T, truncdiv)
SW_ALL_WIDENED(u8) SW_ALL_WIDENED(i8) SW_ALL_WIDENED(i16)
#if SW_LANES * 8 <= SW_VECTOR_BYTES
SW_DIVISIONS(i64) SW_DIVISION(i64, truncdiv, whole_quotient)
#ifdef SW_FUSES
SW_DIVISIONS(f64)
#endif
#endif

}  // namespace sw
