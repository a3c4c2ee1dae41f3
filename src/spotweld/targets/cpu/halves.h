// Conversions of 16-bit floats, in plain integer arithmetic.

namespace sw {

template <int E, int M> SW_FN u32 encode(f32 x, u32 over, u32 nan);

SW_FN f32 from_f16(u16 bits) {
  const u32 shifted = u32(bits & 0x7fff) << 13;
  const f32 finite = bitcast<f32>(shifted) * 0x1p112f;
  const f32 magnitude = (bits & 0x7c00) == 0x7c00 ? bitcast<f32>(shifted | 0x7f800000u) : finite;
  return bitcast<f32>(bitcast<u32>(magnitude) | u32(bits & 0x8000) << 16);
}
SW_FN u16 to_f16(f32 x) { return u16(encode<5, 10>(x, 0x7c00, 0x7e00)); }
SW_FN u16 to_bf16(f32 x) {
  const u32 bits = bitcast<u32>(x);
  return x != x ? u16(0x7fc0) : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
SW_FN f32 round_to_bf16(f32 x) { return bitcast<f32>(u32(to_bf16(x)) << 16); }

}  // namespace sw
