// The parts of a skinny GEMM: raw operands in shared memory, pairs of halves, and accumulators.

namespace sw {

template <class T> constexpr u32 pair_of_ones = same<T, bf16> ? 0x3f803f80u : 0x3c003c00u;
constexpr u32 pair_of_signs = 0x80008000u;
template <class T> SW_FN u32 add_pairs(u32 x, u32 y) { return fma_pairs<T>(y, pair_of_ones<T>, x); }
template <class T> SW_FN u32 sub_pairs(u32 x, u32 y) { return fma_pairs<T>(y, pair_of_ones<T> | pair_of_signs, x); }
template <class T> SW_FN u32 mul_pairs(u32 x, u32 y) { return fma_pairs<T>(x, y, pair_of_signs); }

template <class T> SW_FN u32 pair_from_e4m3(u16 codes) {
#ifdef SW_CONVERTS_FP8
  if constexpr (same<T, f16>) return e4m3_to_f16_pair(codes);
#endif
  const Pack<e4m3, 2> both{{codes}};
  return same<T, f16> ? to_f16_pair(both[0], both[1]) : to_bf16_pair(both[0], both[1]);
}

// `Bytes` of each line of an operand, `Start` bytes into a stage. Eight threads read at once, from
// two lines and four runs that are `Apart` vectors apart. The swizzle gives each its own banks.
template <class T, int Start, int Bytes, int Apart> struct Lines {
  static SW_FN char* at(u32 stage, u32 line, u32 element) {
    const u32 byte = element * sizeof(T), odd = line % 2;
    const u32 swizzle = Bytes % 128 ? 0 : Apart == 1 ? 4 * odd : odd | byte / 128 % (Apart / 2) * 2;
    return shared_memory() + stage + (Start + line * Bytes + (byte ^ 16 * swizzle));
  }
  template <int V> static SW_FN Pack<T, V> read(u32 stage, u32 line, u32 element) {
    const char* const from = at(stage, line, element);
    if constexpr (V * sizeof(T) >= 4) return *(const Pack<T, V>*)from;
    else return {{*(const typename UnsignedOf<V * sizeof(T)>::type*)from}};
  }
};

// A warp's sums for `Tiles` times 16 lines of weights, by `Few` times 8 lines of the other operand.
// Any order of the terms will do, so a thread's run stands for the steps that mma.sync gives it.
template <class T, int Tiles, int Few> struct SkinnySums {
  f32 blocks[Tiles][Few][4];

  template <int N> SW_FN void add(int tile, const u32 (&weights)[2][N], const u32 (&few)[Few][N]) {
    SW_UNROLL for (int n = 0; n < N; n += 2) {
      const u32 left[4] = {weights[0][n], weights[1][n], weights[0][n + 1], weights[1][n + 1]};
      SW_UNROLL for (int j = 0; j < Few; ++j) multiply<T>(blocks[tile][j], left, few[j][n], few[j][n + 1]);
    }
  }
  // Calls `put(line of weights, other line, sum)`.
  template <class Put> SW_FN void each(Put put) const {
    const u32 lane = thread_index() % 32u;
    SW_UNROLL for (int i = 0; i < 2 * Tiles; ++i) {
      SW_UNROLL for (int j = 0; j < 2 * Few; ++j)
        put(8 * i + lane / 4, j / 2 * 8 + lane % 4 * 2 + j % 2, blocks[i / 2][j / 2][i % 2 * 2 + j % 2]);
    }
  }
};

}  // namespace sw
