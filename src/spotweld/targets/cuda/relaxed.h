// Cheaper float32 functions, for values that end up in 16 bits. Their errors stay under a third of
// a unit in the last place of a float16.

namespace sw::relaxed {

constexpr f32 log2_e = 1.4426950408889634f, ln_2 = 0.6931471805599453f;

template <class T> SW_FN T mul(T x, T y) { return x * y; }
SW_FN f32 div(f32 x, f32 y) { return approximate_quotient(x, y); }
SW_FN f32 exp(f32 x) { return approximate_exp2(x * log2_e); }
SW_FN f32 sqrt(f32 x) { return approximate_sqrt(x); }
// The hardware's errors are absolute, so a series takes over where the result is near zero.
SW_FN f32 expm1(f32 x) { return abs(x) < 0x1p-5f ? x * fma(fma(x, 1.0f / 6, 0.5f), x, 1.0f) : exp(x) - 1.0f; }
SW_FN f32 log_near_one(f32 gap, f32 elsewhere) {
  return abs(gap) < 0x1p-5f ? gap * fma(fma(fma(gap, -0.25f, 1.0f / 3), gap, -0.5f), gap, 1.0f) : elsewhere;
}
SW_FN f32 log1p(f32 x) { return log_near_one(x, approximate_log2(1.0f + x) * ln_2); }
SW_FN f32 log(f32 x) { return log_near_one(x - 1.0f, approximate_log2_with_subnormals(x) * ln_2); }
SW_FN f32 sigmoid(f32 x) { return approximate_reciprocal(1.0f + approximate_exp2(x * -log2_e)); }
SW_FN f32 tanh(f32 x) {
  // Near zero the formula cancels, and x itself is closer.
  return abs(x) < 0.004f ? x : fma(sigmoid(-2.0f * x), -2.0f, 1.0f);
}
SW_FN f32 normal_cdf(f32 x) {
  // A minimax fit of log2 of the tail. It falls without bound, so no input needs clamping.
  const f32 t = abs(x);
  f32 p = fma(-0.000383724966f, t, 0.0064234348f);
  p = fma(fma(fma(p, t, -0.0501928536f), t, -0.461502933f), t, -1.15043398f);
  const f32 tail = approximate_exp2(fma(p, t, -1.0f));
  return x < 0.0f ? tail : 1.0f - tail;
}

}  // namespace sw::relaxed

namespace sw {

// sum(exp(x - max(x))) in one pass. Terms count from a base that moves only in long strides, so the
// errors of moving it do not add up.
template <class T> struct SumBelowMax {
  T top, base, sum;
  static SW_FN SumBelowMax empty() { return {Limits<T>::lowest(), -0x1.fffffep127f, 0.0f}; }
  SW_FN void move_base(T to) { sum = mul(sum, relaxed::exp(base - to)), base = to; }
  SW_FN void add(T x) {
    top = max(top, x);
    if (x - base > 4.0f) move_base(x);
    sum += relaxed::exp(x - base);
  }
  SW_FN void merge(SumBelowMax other) {
    top = max(top, other.top);
    move_base(max(base, other.base)), other.move_base(base);
    sum += other.sum;
  }
  // Below an infinite maximum, this is NaN, as the plain formula is.
  SW_FN T result() const { return sum * relaxed::exp(base - top); }
};

}  // namespace sw

namespace sw::shared_divisor {

// Division to full precision with no branch. All that depends on y alone is done once.
SW_FN f32 div(f32 x, f32 y) {
  const f32 scale = abs(y) < 0x1p-100f ? 0x1p32f : abs(y) > 0x1p100f ? 0x1p-32f : 1.0f;
  const f32 divisor = mul(y, scale), inverse = 1.0f / divisor, dividend = mul(x, scale);
  const f32 rough = mul(dividend, inverse);
  const f32 exact = fma(fma(-rough, divisor, dividend), inverse, rough);
  return abs(exact) > 0.0f ? exact : rough;  // zeros keep their sign, and infinities stay
}

}  // namespace sw::shared_divisor

// Only for those who ask: `numerics.fast_math` and `numerics.tanh_sigmoid`.
namespace sw::fast {

SW_FN f32 log(f32 x) { return approximate_log2(x) * relaxed::ln_2; }
SW_FN f32 log2(f32 x) { return approximate_log2(x); }
SW_FN f32 sqrt(f32 x) { return approximate_sqrt(x); }
SW_FN f32 tanh(f32 x) { return approximate_tanh(x); }
SW_FN f32 sigmoid(f32 x) { return fma(approximate_tanh(0.5f * x), 0.5f, 0.5f); }

}  // namespace sw::fast
