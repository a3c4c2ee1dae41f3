// Elementary functions on float32 vectors. docs/cpu.md gives the error bound of each.

namespace sw {

using Floats = Vec<f32>;

SW_FN Floats all(f32 x) { return splat<Floats>(x); }

// Added to a small number, this leaves the nearest integer in the lowest bits.
constexpr f32 rounder = 0x1.8p23f;

// 2^n for n in [-126, 127], given n + rounder.
SW_FN Pack<f32> power_of_two(Floats biased) { return (Pack<f32>)((bits_of(biased) + 127) << 23); }

// x * 2^n for n in [-151, 129], given n + rounder.
SW_FN Floats scaled(Floats x, Floats biased) {
#ifdef __AVX512F__
  asm("vscalefps %2, %1, %0" : "=v"(x.v) : "v"(x.v), "v"(biased.v - rounder));
  return x;
#else
  const Pack<i32> n = (Pack<i32>)biased.v - bitcast<i32>(rounder), half = n >> 1;
  return {x.v * (Pack<f32>)((half + 127) << 23) * (Pack<f32>)((n - half + 127) << 23)};
#endif
}

// x = n ln 2 + r, and exp(r) = 1 + r + r * r * curve.
struct Exponent { Floats biased, r, curve; };
SW_FN Exponent split_exponent(Floats x) {
  const Floats biased = multiply_add(x, all(1.44269504f), all(rounder)), n{biased.v - rounder};
  const Floats r = multiply_add(n, all(-1.42860677e-6f), multiply_add(n, all(-0x1.62e4p-1f), x));
  const Floats curve = in_pairs(
      r, mul(r, r), 0.49999997f, 0.16666542f, 0.041667428f, 0.0083668735f, 0.0013872194f);
  return {biased, r, curve};
}

// A result that vanishes is made from a zero: some processors are slow to underflow.
SW_FN Floats exp(Floats x) {
  const auto [biased, r, curve] = split_exponent(at_most(at_least(x, -104), 89));
  const Floats near_one = add(multiply_add(mul(r, r), curve, r), all(1));
  return scaled({x.v < -104 ? Pack<f32>{} : near_one.v}, biased);
}

SW_FN Floats exp2_near_zero(Floats x) {
  return polynomial(
      x, 1, 0.6931472f, 0.24022648f, 0.055503596f, 0.009618499f, 0.001339097f, 0.0001532931f);
}
SW_FN Floats exp2(Floats x) {
  const Floats inside = at_most(at_least(x, -151), 129), biased{inside.v + rounder};
  return scaled(exp2_near_zero({inside.v - (biased.v - rounder)}), biased);
}
// For x in [-125, 0].
SW_FN Floats small_exp2(Floats x) {
  const Floats biased{x.v + rounder};
  return {exp2_near_zero({x.v - (biased.v - rounder)}).v * power_of_two(biased)};
}

// Half of it, so that nothing overflows for x in [-20, 89].
SW_FN Floats half_expm1(Floats x) {
  const auto [biased, r, curve] = split_exponent(x);
  const Floats scale{power_of_two({biased.v - 1})};
  return multiply_add(scale, multiply_add(mul(r, r), curve, r), {scale.v - 0.5f});
}
SW_FN Floats expm1(Floats x) {
  const Pack<f32> result = 2 * half_expm1(at_most(at_least(x, -20), 89)).v;
  return {abs(x).v < 0x1p-30f ? x.v : result};
}
SW_FN Floats tanh(Floats x) {
  const Pack<f32> half = half_expm1(Floats{2 * at_most(abs(x), 10).v}).v;
  return copysign(Floats{half / (half + 1)}, x);
}
SW_FN Floats sigmoid(Floats x) { return {1 / (1 + exp(neg(x)).v)}; }

// For a positive, finite x: x = 2^n m with m near 1, and `rest` is ln m.
struct Logarithm { Floats n, rest; };
SW_FN Logarithm split_logarithm(Floats x) {
  const Pack<i32> subnormal = x.v < 0x1p-126f;
  const Pack<i32> bits = (Pack<i32>)(subnormal ? x.v * 0x1p23f : x.v);
  const Pack<i32> n = (bits - bitcast<i32>(0.70710678f)) >> 23;
  const Floats r{(Pack<f32>)(bits - (n << 23)) - 1};
  const Floats curve = polynomial(
      r, -0.49999988f, 0.33333325f, -0.250016f, 0.20002f, -0.16608763f, 0.14181219f, -0.13244689f,
      0.12908499f, -0.07622862f);
  return {{convert<f32>(n - (subnormal & 23))}, multiply_add(mul(r, r), curve, r)};
}
SW_FN Floats times_ln2_plus(Floats n, Floats rest) {
  return multiply_add(n, all(0x1.62e4p-1f), multiply_add(n, all(1.42860677e-6f), rest));
}
SW_FN Floats log(Floats x) {
  const auto [n, rest] = split_logarithm(x);
  return with_log_limits(x, times_ln2_plus(n, rest));
}
SW_FN Floats log2(Floats x) {
  const auto [n, rest] = split_logarithm(x);
  return with_log_limits(x, multiply_add(rest, all(1.44269504f), n));
}
SW_FN Floats log10(Floats x) {
  const auto [n, rest] = split_logarithm(x);
  const Floats low = multiply_add(n, all(4.60503898e-6f), {rest.v * 0.434294482f});
  return with_log_limits(x, multiply_add(n, all(0x1.344p-2f), low));
}
SW_FN Floats log1p(Floats x) {
  const Floats sum{1 + x.v};
  const auto [n, rest] = split_logarithm(sum);
  const Pack<f32> lost = (x.v - (sum.v - 1)) / sum.v;  // by rounding the sum
  return {x.v == 0 ? x.v : with_log_limits(sum, times_ln2_plus(n, {rest.v + lost})).v};
}

// In float64, from Taylor series, so that a power that float32 can hold comes out exactly.
SW_FN Floats pow(Floats x, Floats y) {
  const Floats base = abs(x);
  const Pack<i32> n = ((Pack<i32>)base.v - bitcast<i32>(0.70710678f)) >> 23;
  const Pack<f64> m = convert<f64>((Pack<f32>)((Pack<i32>)base.v - (n << 23))), s = (m - 1) / (m + 1);
  Pack<f64> series = Pack<f64>{} + 1.0 / 13;
  SW_UNROLL for (int odd = 11; odd > 0; odd -= 2) series = series * (s * s) + 1.0 / odd;
  const Pack<f64> t = convert<f64>(y.v) * (convert<f64>(n) + 2.8853900817779268 * s * series);
  const Floats rough{convert<f32>(t)}, biased{rough.v + rounder};
  const Pack<f64> r = (t - convert<f64>(biased.v - rounder)) * 0.6931471805599453;
  Pack<f64> power = Pack<f64>{} + 1.0 / 362880;
  f64 term = 1.0 / 362880;
  SW_UNROLL for (int k = 9; k > 0; --k) power = power * r + (term *= k);
  const Floats result{convert<f32>(power) * power_of_two(biased)};
  const Mask is_normal = bit_and(le(all(0x1p-126f), base), lt(base, all(Limits<f32>::highest())));
  return signed_power(x, y, bit_and(is_normal, lt(abs(rough), all(125))), result);
}

SW_FN Floats erf(Floats x) {
  const Floats size = at_most(abs(x), 4);
  const Floats slope = polynomial(
      mul(size, size), 0.12837915f, -0.37612504f, 0.112819076f, -0.026769469f, 0.0049967514f,
      -0.0006006129f);
  const Floats tail = small_exp2(polynomial(
      Floats{size.v - 0.875f}, -2.2113981f, -3.506073f, -1.1923655f, -0.06797212f, 0.01683369f,
      -0.0034334238f, 0.00041760475f));
  return copysign(Floats{size.v < 0.875f ? multiply_add(slope, size, size).v : 1 - tail.v}, x);
}

// The logarithm of the tail is close to a polynomial. Past 6 the tail is under 1e-9, so we give 0.
SW_FN Floats normal_cdf(Floats x) {
  const Floats size = at_most(abs(x), 6);
  const Floats near = small_exp2(polynomial(
      size, -1, -1.1511073f, -0.4591829f, -0.052593466f, 0.0072318455f, -0.00028552135f,
      -0.00011738774f, 2.3590848e-05f, -1.4304011e-06f));
  const Pack<f32> tail = size.v >= 6 ? Pack<f32>{} : near.v;
  return {x.v < 0 ? tail : 1 - tail};
}

// sin(x + Quarters * pi / 2). The argument is reduced in float64.
template <int Quarters> SW_FN Floats shifted_sine(Floats x) {
  const Pack<f64> wide = convert<f64>(x.v), n = wide * 0.6366197723675814 + 0x1.8p52 - 0x1.8p52;
  const Floats r{convert<f32>(wide - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34)};
  const Floats square = mul(r, r);
  const Floats curve = polynomial(square, -0.16666648f, 0.0083317505f, -0.0001946246f);
  const Floats sine = copysign(multiply_add(mul(square, r), curve, r), r);
  const Floats cosine = polynomial(square, 1, -0.5f, 0.041666634f, -0.0013886783f, 2.437476e-05f);
  const Floats near = turned(sine, cosine, (Pack<u32>)convert<i32>(n) + Quarters);
  return unless_odd({abs(x).v < 0x1p20f}, near, scalar_sine<f32, Quarters>, x);
}
SW_FN Floats sin(Floats x) { return shifted_sine<0>(x); }
SW_FN Floats cos(Floats x) { return shifted_sine<1>(x); }

}  // namespace sw
