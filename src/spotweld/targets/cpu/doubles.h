// Elementary functions on float64 vectors. docs/cpu.md gives the error bound of each.

namespace sw {

using Doubles = Vec<f64>;

// Added to a small number, this leaves the nearest integer in the lowest bits.
constexpr f64 wide_rounder = 0x1.8p52;
constexpr f64 ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;

SW_FN Pack<f64> nearest(Pack<f64> x) { return x + wide_rounder - wide_rounder; }
SW_FN Pack<f64> times_plus(Pack<f64> x, Pack<f64> y, Pack<f64> z) {
  return multiply_add(Doubles{x}, {y}, {z}).v;
}

// 2^n for n in [-1022, 1023], and x * 2^n for twice that range.
SW_FN Pack<f64> two_to(Pack<f64> n) { return (Pack<f64>)((Pack<u64>)(n + (wide_rounder + 1023)) << 52); }
SW_FN Doubles times_two_to(Pack<f64> x, Pack<f64> n) {
  const Pack<f64> half = nearest(n * 0.5);
  return {x * two_to(half) * two_to(n - half)};
}

// e^r = 1 + r + r * r * curve, for |r| up to ln 2 / 2.
SW_FN Pack<f64> exp_curve(Pack<f64> r) {
  return polynomial(
      Doubles{r}, 0.5, 0.16666666666666677, 0.041666666666666685, 0.008333333333321395,
      0.0013888888888873147, 0.0001984126988675925, 2.4801587349858435e-05, 2.7557243556382407e-06,
      2.7557250930650927e-07, 2.5109265923465215e-08, 2.0922134987715636e-09).v;
}
SW_FN Pack<f64> small_expm1(Pack<f64> r) { return times_plus(r * r, exp_curve(r), r); }

// x = n ln 2 + r, and `rest` is e^r - 1.
struct WideExponent { Pack<f64> n, rest; };
SW_FN WideExponent split_exponent(Doubles x) {
  const Pack<f64> n = nearest(x.v * 1.4426950408889634);
  return {n, small_expm1(x.v - n * ln2_high - n * ln2_low)};
}
SW_FN Doubles exp(Doubles x) {
  const auto [n, rest] = split_exponent(at_most(at_least(x, -746), 710));
  return times_two_to(x.v < -746 ? Pack<f64>{} : 1 + rest, n);
}
SW_FN Doubles exp2(Doubles x) {
  const Pack<f64> inside = at_most(at_least(x, -1076), 1025).v, n = nearest(inside);
  return times_two_to(1 + small_expm1((inside - n) * 0.6931471805599453), n);
}

// Half of it, so that nothing overflows for x in [-40, 710].
SW_FN Doubles half_expm1(Doubles x) {
  const auto [n, rest] = split_exponent(x);
  const Pack<f64> scale = two_to(n - 1);
  return {times_plus(scale, rest, scale - 0.5)};
}
SW_FN Doubles expm1(Doubles x) {
  return {abs(x).v < 0x1p-60 ? x.v : 2 * half_expm1(at_most(at_least(x, -40), 710)).v};
}
SW_FN Doubles tanh(Doubles x) {
  const Pack<f64> half = half_expm1(Doubles{2 * at_most(abs(x), 20).v}).v;
  return copysign(Doubles{half / (half + 1)}, x);
}
SW_FN Doubles sigmoid(Doubles x) { return {1 / (1 + exp(neg(x)).v)}; }

// For a positive, finite x: x = 2^n (1 + f), with f near 0.
struct Fraction { Pack<f64> n, f; };
SW_FN Fraction split_fraction(Doubles x) {
  constexpr u64 one = u64(1023) << 52, root_half = 0x3fe6a09e667f3bcd;
  const Pack<u64> bits = (Pack<u64>)(x.v < 0x1p-1022 ? x.v * 0x1p54 : x.v);
  const Pack<u64> biased = (bits + (one - root_half)) >> 52;
  const Pack<f64> power = (Pack<f64>)(biased | bitcast<u64>(0x1p52)) - (0x1p52 + 1023);
  return {x.v < 0x1p-1022 ? power - 54 : power, (Pack<f64>)(bits + one - (biased << 52)) - 1};
}
// With s = f / (2 + f), ln(1 + f) = 2 atanh(s) = 2 s + s * excess.
SW_FN Pack<f64> atanh_excess(Pack<f64> s) {
  return s * s * polynomial(
      Doubles{s * s}, 0.6666666666666666, 0.4000000000000488, 0.2857142856942818, 0.2222222260445258,
      0.18181778537062604, 0.15386981930410112, 0.13252281396596316, 0.1323375681659978).v;
}
SW_FN Doubles log_plus(Doubles x, Pack<f64> small) {
  const auto [n, f] = split_fraction(x);
  const Pack<f64> s = f / (2 + f), low = n * ln2_low + small;
  return with_log_limits(x, {n * ln2_high + (f - (s * (f - atanh_excess(s)) - low))});
}
SW_FN Doubles log(Doubles x) { return log_plus(x, -Pack<f64>{}); }
SW_FN Doubles log1p(Doubles x) {
  const Pack<f64> sum = 1 + x.v, lost = (x.v - (sum - 1)) / sum;  // by rounding the sum
  return {x.v == 0 ? x.v : log_plus({sum}, lost).v};
}

#ifdef SW_FUSES

// These carry more digits, so that a result that float64 can hold comes out exactly.
struct Twofold { Pack<f64> high, low; };
SW_FN Twofold exact_sum(Pack<f64> large, Pack<f64> small) {
  const Pack<f64> sum = large + small;
  return {sum, large - sum + small};
}
SW_FN Twofold times(Twofold x, Pack<f64> y) {
  const Pack<f64> high = x.high * y;
  return {high, times_plus(x.low, y, times_plus(x.high, y, -high))};
}

// The error of `value` is a few roundings of `tail`.
struct PreciseLog { Twofold value; Pack<f64> tail; };
SW_FN PreciseLog precise_log(Doubles x) {
  const auto [n, f] = split_fraction(x);
  const Twofold below = exact_sum(Pack<f64>{} + 2, f);
  const Pack<f64> inverse = 1 / below.high, s = f * inverse, tail = s * atanh_excess(s);
  const Pack<f64> s_low = (times_plus(-s, below.high, f) - s * below.low) * inverse;
  const Twofold head = exact_sum(n * ln2_high, 2 * s);
  return {exact_sum(head.high, head.low + n * ln2_low + 2 * s_low * (1 + s * s) + tail), tail};
}
SW_FN Doubles scaled_log(Doubles x, f64 scale, f64 scale_low) {
  const Twofold ln = precise_log(x).value, scaled = times(ln, Pack<f64>{} + scale);
  return with_log_limits(x, {scaled.high + (scaled.low + ln.high * scale_low)});
}
SW_FN Doubles log2(Doubles x) { return scaled_log(x, 1.4426950408889634, 2.0355273740931033e-17); }
SW_FN Doubles log10(Doubles x) { return scaled_log(x, 0.4342944819032518, 1.098319650216765e-17); }

SW_FN Doubles pow(Doubles x, Doubles y) {
  const auto [ln, tail] = precise_log(abs(x));
  const Twofold t = times(ln, y.v);
  const Pack<f64> n = nearest(t.high * 1.4426950408889634);
  const auto [r, r_low] = exact_sum(t.high - n * ln2_high, t.low - n * ln2_low);
  const Twofold head = exact_sum(Pack<f64>{} + 1, r);
  const Pack<f64> rest = times_plus(r * r, exp_curve(r), times_plus(r_low, head.high, head.low));
  const auto is_precise = (abs(Doubles{y.v * tail}).v < 0x1p-5) & (abs(Doubles{t.high}).v < 708);
  const Mask known = as_mask((x.v != 0) & (abs(x).v < Limits<f64>::highest()) & is_precise);
  return signed_power(x, y, known, Doubles{(head.high + rest) * two_to(n)});
}

#endif

SW_FN Doubles erf(Doubles x) {
  const Doubles size = at_most(abs(x), 6);
  const Doubles slope = polynomial(
      mul(size, size), 0.12837916709551256, -0.3761263890318347, 0.1128379167094323,
      -0.026866170643029475, 0.005223977605758704, -0.0008548325921256347, 0.00012055293516798631,
      -1.4924713545175496e-05, 1.644716799599925e-06, -1.6206710490366525e-07,
      1.3713074167421851e-08, -7.783905585623952e-10);
  const auto [n, rest] = split_exponent(polynomial(
      Doubles{size.v - 1}, -1.8496055099332485, -2.6389675142347238, -0.8431072563622221,
      -0.041561097966049836, 0.010033824543706162, -0.0019778971777680795, 0.0002372999524860816,
      2.6341927931518344e-05, -2.728756666463161e-05, 9.795034381995843e-06, -2.25758866795825e-06,
      2.9820120216665826e-07, 7.431376035922308e-09, -1.370976745947396e-08, 3.173815477378744e-09,
      -3.5966818243644247e-10, 1.724798474315174e-11));
  const Pack<f64> near = times_plus(slope.v, size.v, size.v);
  return copysign(Doubles{size.v < 1 ? near : 1 - (1 + rest) * two_to(n)}, x);
}
SW_FN Doubles normal_cdf(Doubles x) { return {0.5 * (1 + erf(Doubles{x.v * 0.7071067811865476}).v)}; }

// sin(x + Quarters * pi / 2). The first three parts of pi / 2 have exact products with n.
template <int Quarters> SW_FN Doubles shifted_sine(Doubles x) {
  const Pack<f64> biased = x.v * 0.6366197723675814 + wide_rounder, n = biased - wide_rounder;
  const Pack<f64> first = x.v - n * 0x1.921fb544p0, second = n * 0x1.0b4611a6p-34;
  const Pack<f64> rough = first - second, lost = first - rough - second;
  const Doubles r{rough - (n * 0x1.3198a2ep-69 - lost) - n * 0x1.b839a252049c1p-104};
  const Doubles square = mul(r, r);
  const Doubles curve = polynomial(
      square, -0.16666666666666632, 0.008333333333322503, -0.0001984126982986196,
      2.7557313705403327e-06, -2.5050759526249407e-08, 1.5896842788062343e-10);
  const Doubles sine = copysign(multiply_add(mul(square, r), curve, r), r);
  const Doubles cosine = polynomial(
      square, 1, -0.5, 0.0416666666666666, -0.0013888888888874491, 2.4801587289688776e-05,
      -2.755731440696895e-07, 2.0875730134543576e-09, -1.1359977766764072e-11);
  const Doubles near = turned(sine, cosine, (Pack<u64>)biased + Quarters);
  return unless_odd(as_mask(abs(x).v < 0x1p20), near, scalar_sine<f64, Quarters>, x);
}
SW_FN Doubles sin(Doubles x) { return shifted_sine<0>(x); }
SW_FN Doubles cos(Doubles x) { return shifted_sine<1>(x); }

}  // namespace sw
