// What vector types have no operator for. On x86 each is one instruction, written as assembly,
// which unlike the built-in functions reads the same to every version of g++ and clang.
// Elsewhere each is plain vector arithmetic.

namespace sw {

#if defined(__AVX512F__)
#define SW_ROUND "vrndscale"
#elif defined(__AVX2__)
#define SW_ROUND "vround"
#endif

// One bit for each lane.
SW_FN u32 lane_bits(Mask mask) {
#if defined(__AVX512F__)
  u16 bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask.v));
#elif defined(__AVX2__)
  u32 bits;
  asm("vmovmskps %1, %0" : "=r"(bits) : "x"(mask.v));
#else
  u32 bits = 0;
  SW_UNROLL for (int lane = 0; lane < W; ++lane) bits |= mask.v[lane] & 1 << lane;
#endif
  return bits;
}
SW_FN u32 lane_bits(int count) { return (1u << count) - 1; }
SW_FN bool all_of(Mask mask, int count) { return !(~lane_bits(mask) & lane_bits(count)); }

// `larger` and `smaller` give y if either operand is NaN. `max` and `min` give the NaN.
#ifdef __AVX2__
#define SW_CHOOSE(name) \
  if constexpr (same<T, f32>) { \
    asm("v" #name "ps %2, %1, %0" : "=v"(x.v) : "v"(x.v), "v"(y.v)); \
    return x; \
  }
#else
#define SW_CHOOSE(name)
#endif
#define SW_EXTREME(name, plain, op, of_bools) \
  template <class T> SW_FN Vec<T> plain(Vec<T> x, Vec<T> y) { \
    SW_CHOOSE(name) \
    return {x.v op y.v ? x.v : y.v}; \
  } \
  template <class T> SW_FN Vec<T> name(Vec<T> x, Vec<T> y) { \
    if constexpr (same<T, bool>) return of_bools(x, y); \
    else return {x.v == x.v ? plain(x, y).v : x.v}; \
  }
SW_EXTREME(max, larger, >, bit_or) SW_EXTREME(min, smaller, <, bit_and)

#ifdef __AVX2__

template <class T> SW_FN Vec<T> sqrt(Vec<T> x) {
  if constexpr (same<T, f32>) asm("vsqrtps %1, %0" : "=v"(x.v) : "v"(x.v));
  else asm("vsqrtpd %1, %0" : "=v"(x.v) : "v"(x.v));
  return x;
}

#define SW_ROUNDING(name, mode) \
  template <class T> SW_FN Vec<T> name(Vec<T> x) { \
    if constexpr (same<T, f32>) asm(SW_ROUND "ps $" #mode ", %1, %0" : "=v"(x.v) : "v"(x.v)); \
    else asm(SW_ROUND "pd $" #mode ", %1, %0" : "=v"(x.v) : "v"(x.v)); \
    return x; \
  }
SW_ROUNDING(round, 8) SW_ROUNDING(floor, 9) SW_ROUNDING(ceil, 10) SW_ROUNDING(trunc, 11)

template <class T> SW_FN Vec<T> fma(Vec<T> x, Vec<T> y, Vec<T> z) {
  if constexpr (same<T, f32>) asm("vfmadd213ps %2, %1, %0" : "+v"(x.v) : "v"(y.v), "v"(z.v));
  else asm("vfmadd213pd %2, %1, %0" : "+v"(x.v) : "v"(y.v), "v"(z.v));
  return x;
}

#else

template <class T, int... I> SW_FN Vec<T> sqrt(Vec<T> x, Numbers<I...>) {
  return {Native<T>{sqrt(x[I])...}};
}
template <class T> SW_FN Vec<T> sqrt(Vec<T> x) { return sqrt(x, UpTo<>()); }

// From `whole` on, every float is an integer, so adding it rounds.
template <class T> SW_FN Vec<T> round(Vec<T> x) {
  constexpr T whole = same<T, f32> ? 0x1p23 : 0x1p52;
  const Native<T> size = abs(x).v;
  return copysign(Vec<T>{size < whole ? size + whole - whole : size}, x);
}
template <class T> SW_FN Vec<T> floor(Vec<T> x) {
  const Native<T> near = round(x).v;
  return {near > x.v ? near - 1 : near};
}
template <class T> SW_FN Vec<T> ceil(Vec<T> x) { return neg(floor(neg(x))); }
template <class T> SW_FN Vec<T> trunc(Vec<T> x) { return copysign(floor(abs(x)), x); }

template <class T, int... I> SW_FN Vec<T> fma(Vec<T> x, Vec<T> y, Vec<T> z, Numbers<I...>) {
  return {Native<T>{fma(x[I], y[I], z[I])...}};
}
template <class T> SW_FN Vec<T> fma(Vec<T> x, Vec<T> y, Vec<T> z) { return fma(x, y, z, UpTo<>()); }

#endif

template <class T> SW_FN Vec<T> rsqrt(Vec<T> x) { return {1 / sqrt(x).v}; }
template <class T> SW_FN T weight_of(T count) { return div(splat<T>(1), count); }

#if defined(__AVX2__) || defined(__aarch64__)
#define SW_FUSES
#endif

// x * y + z, fused only where the processor can.
template <class T> SW_FN Vec<T> multiply_add(Vec<T> x, Vec<T> y, Vec<T> z) {
#ifdef SW_FUSES
  return fma(x, y, z);
#else
  return {x.v * y.v + z.v};
#endif
}

// The 64-bit products of the low halves of 64-bit lanes.
template <class N> SW_FN N multiply_low_halves(N x, N y) {
#if defined(__AVX2__)
  asm("vpmuludq %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
#elif defined(__SSE2__)
  asm("pmuludq %1, %0" : "+x"(x) : "x"(y));
#else
  x = (x & 0xffffffff) * (y & 0xffffffff);
#endif
  return x;
}

// Loads and stores of some lanes, which neither touch nor fault on the memory of the others.
// `Lanes` is a count or a Mask. B defers clang's check that a vector fits a register until its use.
// Stores are volatile, or g++ 12 drops the calls of a function that has no other effect.
template <class T> struct Span { T elements[W]; };

#if defined(__AVX512F__)

template <class T> constexpr bool has_masked_moves = sizeof(T) * W >= 16;
#define SW_MASKED_MOVES(T, move) \
  template <class Lanes, class B = T> SW_FN Pack<B> load_some(const T* from, Lanes lanes) { \
    Pack<B> x; \
    asm(move " %1, %0%{%2%}%{z%}" \
        : "=v"(x) : "m"(*(const Span<T>*)from), "Yk"(u16(lane_bits(lanes)))); \
    return x; \
  } \
  template <class N> SW_FN void store_some(T* to, N x, int count) { \
    asm volatile(move " %1, %0%{%2%}" : "+m"(*(Span<T>*)to) : "v"(x), "Yk"(u16(lane_bits(count)))); \
  }
SW_MASKED_MOVES(u8, "vmovdqu8") SW_MASKED_MOVES(u16, "vmovdqu16")
SW_MASKED_MOVES(u32, "vmovdqu32") SW_MASKED_MOVES(u64, "vmovdqu64")

#elif defined(__AVX2__)

template <class T> constexpr bool has_masked_moves = sizeof(T) >= 4;
SW_FN Mask first_lanes(Mask mask) { return mask; }
#define SW_MASKED_MOVES(T, move) \
  template <class Lanes, class B = T> SW_FN Pack<B> load_some(const T* from, Lanes lanes) { \
    Pack<B> x, mask = convert<B>(first_lanes(lanes).v); \
    asm(move " %1, %2, %0" : "=x"(x) : "m"(*(const Span<T>*)from), "x"(mask)); \
    return x; \
  }
SW_MASKED_MOVES(u32, "vpmaskmovd") SW_MASKED_MOVES(u64, "vpmaskmovq")

#else

template <class T> constexpr bool has_masked_moves = false;

#endif

// Those of AVX2 take dozens of cycles on AMD's processors.
template <class T> constexpr bool has_masked_stores = SW_VECTOR_BYTES == 64 && has_masked_moves<T>;

}  // namespace sw
