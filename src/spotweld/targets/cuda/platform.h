// What scalar.h and reducers.h ask of a target, in terms of the intrinsics.

namespace sw {

SW_FN u16 to_f16(f32 x) { return u16(to_f16_pair(x, 0.0f)); }
SW_FN u16 to_bf16(f32 x) { return u16(to_bf16_pair(x, 0.0f)); }
SW_FN f32 round_to_bf16(f32 x) { return bitcast<f32>(to_bf16_pair(0.0f, x)); }

#ifdef SW_CONVERTS_FP8
SW_FN f32 from_e4m3_pair(u16 pair, int which) { return from_f16(u16(e4m3_to_f16_pair(pair) >> 16 * which)); }
// Eager overflows to the next code after the largest finite one: NaN, or infinity.
template <class T> SW_FN u32 overflows(f32 x) { return SW_LIBM(fabsf)(x) > (same<T, e4m3> ? 464.0f : 0x1.dffffep15f); }
#endif

template <class T> using Element = T;
template <class T, class U> using Like = U;
template <class T> SW_FN T splat(T x) { return x; }
SW_FN f32 weight_of(f32 count) { return approximate_reciprocal(count); }
SW_FN f64 weight_of(f64 count) { return 1.0 / count; }

// A dividend of zero would take the hardware's slow path, and masks and ReLUs make many.
SW_FN f32 div(f32 x, f32 y) {
  const f32 quotient = (x == 0.0f ? 0x1p-32f : x) / y;
  return x == 0.0f ? x * quotient : quotient;
}

// Divides a number in [0, 2^31) by one that is known at launch.
struct Divisor {
  u32 multiplier, shift;
  SW_FN explicit Divisor(i64 word) : multiplier(u32(word)), shift(u32(word >> 32)) {}
  SW_FN i32 operator()(i32 x) const { return i32((multiply_high(x, multiplier) + x) >> shift); }
};

}  // namespace sw
