// What the elementary functions of both float types are built from.
// Their polynomials are weighted minimax fits, with coefficients from the lowest power up.

namespace sw {

template <class T> using Number = Element<Vec<T>>;  // a T, from which no T is deduced

// Horner's rule in x * x, over pairs of terms: a loop is bound by the length of this chain.
template <class T> SW_FN Vec<T> in_pairs(Vec<T>, Vec<T>, Number<T> a) { return splat<Vec<T>>(a); }
template <class T, class... Rest>
SW_FN Vec<T> in_pairs(Vec<T> x, Vec<T> square, Number<T> a, Number<T> b, Rest... rest) {
  const Vec<T> pair = multiply_add(splat<Vec<T>>(b), x, splat<Vec<T>>(a));
  if constexpr (sizeof...(rest) == 0) return pair;
  else return multiply_add(in_pairs(x, square, rest...), square, pair);
}
// The first term comes last and alone, since its rounding matters most.
template <class T, class... Rest> SW_FN Vec<T> polynomial(Vec<T> x, Number<T> first, Rest... rest) {
  return multiply_add(in_pairs(x, mul(x, x), rest...), x, splat<Vec<T>>(first));
}

// Both leave a NaN as it is.
template <class T> SW_FN Vec<T> at_most(Vec<T> x, Number<T> high) {
  return smaller(splat<Vec<T>>(high), x);
}
template <class T> SW_FN Vec<T> at_least(Vec<T> x, Number<T> low) {
  return larger(splat<Vec<T>>(low), x);
}

template <class T> SW_FN Vec<T> with_log_limits(Vec<T> x, Vec<T> result) {
  const Pack<T> none{}, odd = x.v == 0 ? none + Limits<T>::lowest() : none + Limits<T>::nan();
  return {x.v > 0 ? (x.v < Limits<T>::highest() ? result.v : x.v) : odd};
}

// The result in the usual lanes, and what `scalar` makes of the operands in the others.
template <class T, class F, class... X>
SW_APART Vec<T> with_odd_lanes(Mask usual, Vec<T> result, F scalar, X... x) {
  return lanewise(W, [&](int lane) { return usual[lane] ? result[lane] : scalar(x[lane]...); });
}
template <class T, class F, class... X>
SW_FN Vec<T> unless_odd(Mask usual, Vec<T> result, F scalar, X... x) {
  return all_of(usual, W) ? result : with_odd_lanes(usual, result, scalar, x...);
}
template <class T, int Quarters> T scalar_sine(T x) { return Quarters ? cos(x) : sin(x); }

// x^y, from `size`, which is |x|^y in the `known` lanes.
template <class T> SW_APART Vec<T> with_other_bases(Vec<T> x, Vec<T> y, Mask known, Vec<T> size) {
  const Pack<T> none{}, half = y.v / 2;
  const auto vanishes = (x.v == 0) & (y.v > 0), is_whole = round(y).v == y.v;
  const Vec<T> even{vanishes ? none : (x.v < 0) & ~is_whole ? none + Limits<T>::nan() : size.v};
  const Vec<T> result{is_whole & (round(Vec<T>{half}).v != half) ? copysign(even, x).v : even.v};
  return unless_odd(bit_or(known, as_mask(vanishes)), result, [](T a, T b) { return pow(a, b); }, x, y);
}
template <class T> SW_FN Vec<T> signed_power(Vec<T> x, Vec<T> y, Mask known, Vec<T> size) {
  return all_of(bit_and(known, as_mask(x.v > 0)), W) ? size : with_other_bases(x, y, known, size);
}

// sin(r + quarter * pi / 2)
template <class T> SW_FN Vec<T> turned(Vec<T> sine, Vec<T> cosine, Pack<Bits<T>> quarter) {
  const Pack<Bits<T>> size = (quarter & 1) != 0 ? bits_of(cosine) : bits_of(sine);
  return {(Pack<T>)(size ^ (quarter & 2) << (8 * sizeof(T) - 2))};
}

}  // namespace sw
