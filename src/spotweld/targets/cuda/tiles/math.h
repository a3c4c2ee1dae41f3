// Tiles in shared memory and in registers, their GEMMs, and online softmax.
//
// A warp holds 16 rows. Of each 8 columns, a lane has two neighbours in each of two rows, so its
// element 4 * j + 2 * r + c lies in row lane / 4 + 8 * r and column 8 * j + lane % 4 * 2 + c.

namespace sw {

enum class Engine { WGMMA, MMA, FMA };

template <class T> struct alignas(2 * sizeof(T)) Two { T own[2]; };
struct alignas(16) Four { f32 own[4]; };

// Lines are cut into panels of 128 bytes, whose vectors are swizzled as TMA does it.
template <class T, int Lines, int Width> struct Tile {
  static constexpr int lanes = 16 / sizeof(T), across = 8 * lanes, panel_bytes = Lines * 128;
  static constexpr int panels = (Width + across - 1) / across, bytes = panels * panel_bytes;
  char* memory;

  SW_FN Tile operator[](int stage) const { return {memory + stage * bytes}; }
  SW_FN char* at(u32 line, u32 column) const {
    return memory + column / across * panel_bytes + line * 128 + (column / lanes % 8 ^ line % 8) * 16 +
           column % lanes * sizeof(T);
  }

  // Fills `count` lines from `first` on, by a warp, without TMA. What lies past `lines` or `width` is zero.
  template <bool Aligned> SW_FN void copy(const T* from, i64 stride, int lines, int width, int first = 0, int count = Lines) const {
    for (int n = thread_index() % 32; n < count * Width / lanes; n += 32) {
      const int line = n / (Width / lanes), column = n % (Width / lanes) * lanes;
      const T* const source = from + line * stride + column;
      const int left = line < lines ? max(min(width - column, lanes), 0) : 0;
      if constexpr (Aligned) copy_or_zero(at(first + line, column), left ? source : from, left);
      else *(Pack<T, lanes>*)at(first + line, column) = load_lanes<lanes>(source, (1 << left) - 1, false);
    }
  }
};

// Scores, once they are the left operand of the next GEMM.
template <class T, int Columns> struct Weights {
  u32 words[Columns / 8 * sizeof(T)];

  SW_FN void set(const f32 (&x)[Columns / 2]) {
    SW_UNROLL for (int n = 0; n < Columns / 8 * int(sizeof(T)); ++n) {
      if constexpr (same<T, f32>) words[n] = bitcast<u32>(x[n]);
      else words[n] = same<T, f16> ? to_f16_pair(x[2 * n], x[2 * n + 1]) : to_bf16_pair(x[2 * n], x[2 * n + 1]);
    }
  }
};

// GEMMs between `begin` and `commit` may run in the background, until `wait`. Their registers must
// be pinned before and after, since the compiler knows nothing of that.
template <Engine> struct Gemms;

template <> struct Gemms<Engine::MMA> {
  template <class... Any> static SW_FN void pin(Any&...) {}
  static SW_FN void begin() {}
  static SW_FN void commit() {}
  template <int Pending> static SW_FN void wait() {}

  // scores = a @ b.T, for the rows of this warp.
  template <class T, int R, int C, int W>
  static SW_FN void product(f32 (&scores)[C / 2], Tile<T, R, W> a, int warp, Tile<T, C, W> b) {
    const u32 lane = thread_index() % 32;
    SW_UNROLL for (int n = 0; n < C / 2; ++n) scores[n] = 0.0f;
    SW_UNROLL for (int k = 0; k < W; k += 16) {
      u32 left[4], right[4];
      load_matrices<false>(left, a.at(16 * warp + lane % 16, k + lane / 16 * 8));
      SW_UNROLL for (int j = 0; j < C; j += 16) {
        load_matrices<false>(right, b.at(j + lane % 16, k + lane / 16 * 8));
        multiply<T>(scores + j / 2, left, right[0], right[2]), multiply<T>(scores + j / 2 + 4, left, right[1], right[3]);
      }
    }
  }
  // sums += weights @ b.
  template <class T, int C, int W>
  static SW_FN void accumulate(f32 (&sums)[W / 2], const Weights<T, C>& weights, Tile<T, C, W> b) {
    const u32 lane = thread_index() % 32;
    SW_UNROLL for (int k = 0; k < C; k += 16) {
      const u32* const left = weights.words + k / 4;
      SW_UNROLL for (int j = 0; j < W; j += 16) {
        u32 right[4];
        load_matrices<true>(right, b.at(k + lane / 16 * 8 + lane % 8, j + (lane & 8)));
        multiply<T>(sums + j / 2, left, right[0], right[2]), multiply<T>(sums + j / 2 + 4, left, right[1], right[3]);
      }
    }
  }
};

// float32, to full precision, without tensor cores.
template <> struct Gemms<Engine::FMA> : Gemms<Engine::MMA> {
  template <int R, int C, int W>
  static SW_FN void product(f32 (&scores)[C / 2], Tile<f32, R, W> a, int warp, Tile<f32, C, W> b) {
    const u32 lane = thread_index() % 32, row = 16 * warp + lane / 4;
    SW_UNROLL for (int n = 0; n < C / 2; ++n) scores[n] = 0.0f;
    SW_NO_UNROLL for (int k = 0; k < W; k += 4) {
      const Four left[2] = {*(Four*)a.at(row, k), *(Four*)a.at(row + 8, k)};
      SW_UNROLL for (int n = 0; n < C / 4; ++n) {
        const Four right = *(Four*)b.at(n / 2 * 8 + lane % 4 * 2 + n % 2, k);
        SW_UNROLL for (int i = 0; i < 8; ++i) scores[n / 2 * 4 + i / 4 * 2 + n % 2] += left[i / 4].own[i % 4] * right.own[i % 4];
      }
    }
  }
  template <int C, int W>
  static SW_FN void accumulate(f32 (&sums)[W / 2], const Weights<f32, C>& weights, Tile<f32, C, W> b) {
    const u32 lane = thread_index() % 32;
    SW_NO_UNROLL for (int owner = 0; owner < 4; ++owner) {
      SW_UNROLL for (int n = 0; n < C / 4; ++n) {
        f32 left[2];
        SW_UNROLL for (int r = 0; r < 2; ++r)
          left[r] = bitcast<f32>(shuffle(weights.words[n / 2 * 4 + 2 * r + n % 2], lane / 4 * 4 + owner));
        SW_UNROLL for (int j = 0; j < W / 8; ++j) {
          const Two<f32> right = *(Two<f32>*)b.at(n / 2 * 8 + 2 * owner + n % 2, 8 * j + lane % 4 * 2);
          SW_UNROLL for (int i = 0; i < 4; ++i) sums[4 * j + i] += left[i / 2] * right.own[i % 2];
        }
      }
    }
  }
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(SW_HAS_TILE_INTRINSICS)
// By one lane. The box is as the tensor map describes it: `count` lines of a panel.
template <class T, int Lines, int Width>
SW_FN void fetch(Tile<T, Lines, Width> to, const Word* map, u64* barrier, int line, int head, int batch, int first = 0, int count = Lines) {
  expect_bytes(barrier, to.bytes / Lines * count);
  SW_UNROLL for (int n = 0; n < to.panels; ++n)
    load_box(to.memory + n * to.panel_bytes + first * 128, map, barrier, n * to.across, line, head, batch);
}

template <> struct Gemms<Engine::WGMMA> {
  template <class T, int N> static SW_FN void pin(T (&x)[N]) { SW_UNROLL for (int n = 0; n < N; ++n) pin_register(x[n]); }
  static SW_FN void begin() { begin_wgmma(); }
  static SW_FN void commit() { end_wgmma(); }
  template <int Pending> static SW_FN void wait() { wait_for_wgmma_groups<Pending>(); }

  template <class T, int R, int C, int W>
  static SW_FN void product(f32 (&scores)[C / 2], Tile<T, R, W> a, int warp, Tile<T, C, W> b) {
    const u64 left = describe_swizzled(a.memory + warp / 4 * 64 * 128, 16), right = describe_swizzled(b.memory, 16);
    SW_UNROLL for (int k = 0; k < W; k += 16) {
      const int inside = k % 64 * 2;
      wgmma_shared<T, C>(scores, moved(left, k / 64 * a.panel_bytes + inside), moved(right, k / 64 * b.panel_bytes + inside), k > 0);
    }
  }
  template <class T, int C, int W>
  static SW_FN void accumulate(f32 (&sums)[W / 2], const Weights<T, C>& weights, Tile<T, C, W> b) {
    const u64 right = describe_swizzled(b.memory, b.panel_bytes);
    SW_UNROLL for (int k = 0; k < C; k += 16) in_pieces<T, C, W, 0>(sums, weights.words + k / 4, moved(right, k * 128));
  }
  template <class T, int C, int W, int From> static SW_FN void in_pieces(f32* sums, const u32* left, u64 right) {
    constexpr int rest = W - From, n = rest >= 128 ? 128 : rest >= 64 ? 64 : rest >= 32 ? 32 : 16;
    wgmma_registers<T, n>(sums + From / 2, left, moved(right, From / 64 * C * 128 + From % 64 * 2));
    if constexpr (n < rest) in_pieces<T, C, W, From + n>(sums, left, right);
  }
};
#endif

// Zero times a NaN or an infinity in `b` would reach rows that do not see it. So these are added
// here to the rows that do, and then cleared. All consumers must come by, with no GEMM under way.
template <int Groups, class T, int C, int W>
SW_FN void isolate(f32 (&sums)[W / 2], const Weights<T, C>& weights, Tile<T, C, W> b) {
  constexpr int lanes = b.lanes, across = W / lanes;
  constexpr u32 exponents = same<T, f32> ? 0x7f800000 : same<T, f16> ? 0x7c007c00 : 0x7f807f80;
  const int thread = thread_index() - 128, lane = thread % 32;
  u32 carries = 0;  // an exponent of all ones carries into the sign
  for (int n = thread % 128; n < C * across; n += 128) {
    const auto own = *(Pack<T, lanes>*)b.at(n / across, n % across * lanes);
    SW_UNROLL for (int i = 0; i < 4; ++i) carries |= (own.words[i] & exponents) + (exponents & ~(exponents << 1));
  }
  if (!any_in_named(2 + thread / 128, 128, carries & exponents << 1 & ~exponents)) return;
  SW_NO_UNROLL for (int line = 0; line < C; ++line) {
    Pack<T, 2> pairs[2] = {};  // of each row, with this line's weight
    SW_UNROLL for (int n = 0; n < C / 8 * int(sizeof(T)); ++n)
      if (n / int(sizeof(T)) == line / 8) pairs[n * 2 / sizeof(T) % 2].words[n % (sizeof(T) / 2)] = weights.words[n];
    SW_UNROLL for (int r = 0; r < 2; ++r) {
      const f32 weight = bitcast<f32>(shuffle(bitcast<u32>(line % 2 ? pairs[r][1] : pairs[r][0]), lane / 4 * 4 + line % 8 / 2));
      SW_UNROLL for (int n = 0; n < W / 4; ++n) {
        const f32 x = widen(*(T*)b.at(line, n / 2 * 8 + lane % 4 * 2 + n % 2));
        if (weight != 0.0f && x - x != 0.0f) sums[n / 2 * 4 + 2 * r + n % 2] += weight * x;
      }
    }
  }
  sync_named(4, 128 * Groups);
  for (int n = thread; n < C * W; n += 128 * Groups) {
    T* const at = (T*)b.at(n / W, n % W);
    if (widen(*at) - widen(*at) != 0.0f) *at = {};
  }
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  show_to_warpgroups();
#endif
  sync_named(4, 128 * Groups);
}

template <class R> SW_FN f32 over_row(f32 x) {
  SW_UNROLL for (int mask = 1; mask < 4; mask *= 2) {
    R total{x};
    total.add(bitcast<f32>(shuffle_xor(bitcast<u32>(x), mask)));
    x = total.result();
  }
  return x;
}

template <int N> SW_FN void scale_rows(f32 (&x)[N], const f32 (&factors)[2]) {
  SW_UNROLL for (int n = 0; n < N; ++n) x[n] *= factors[n / 2 % 2];
}

// `rate` includes log2(e). After each step, the earlier sums must be multiplied by `factors`.
template <bool IsPrecise> struct OnlineSoftmax {
  f32 top[2] = {Limits<f32>::lowest(), Limits<f32>::lowest()}, factors[2];

  template <int N> SW_FN void exponentiate(f32 (&x)[N], f32 rate) {
    f32 tops[4] = {top[0], x[1], top[1], x[3]}, base[2], offset[2];
    SW_UNROLL for (int n = 0; n < N; ++n)
      if (n != 1 && n != 3) tops[n % 4] = max(tops[n % 4], x[n]);
    SW_UNROLL for (int r = 0; r < 2; ++r) {
      const f32 before = top[r];
      top[r] = over_row<Max<f32>>(max(tops[2 * r], tops[2 * r + 1]));
      base[r] = top[r] == Limits<f32>::lowest() ? 0.0f : top[r];
      factors[r] = approximate_exp2((before - base[r]) * rate), offset[r] = base[r] * rate;
    }
    // One fused multiply-add is exact enough only while the offset's rounding error is tiny.
    if (IsPrecise || ballot(!(max(abs(offset[0]), abs(offset[1])) < 1024.0f))) {
      SW_UNROLL for (int n = 0; n < N; ++n) x[n] -= base[n / 2 % 2];
      offset[0] = offset[1] = 0.0f;
    }
    SW_UNROLL for (int n = 0; n < N; ++n) x[n] = approximate_exp2(fma(x[n], rate, -offset[n / 2 % 2]));
  }
};

// Stores one row of halves. The four lanes that share it trade pairs, so that each writes 16 bytes.
template <class T, int N> SW_FN void store_row(T* to, const f32 (&x)[N], int r, int width, bool wanted) {
  const int lane = thread_index() % 4;
  SW_UNROLL for (int first = 0; first < N / 4; first += 4) {
    u32 words[4] = {};
    SW_UNROLL for (int j = 0; j < 4; ++j) {
      const int n = 4 * (first + j) + 2 * r;
      if (n < N) words[j] = same<T, f16> ? to_f16_pair(x[n], x[n + 1]) : to_bf16_pair(x[n], x[n + 1]);
    }
    SW_UNROLL for (int bit = 1; bit < 4; bit *= 2) {
      SW_UNROLL for (int j = 0; j < 4; ++j) {
        if (j & bit) continue;
        const u32 got = shuffle_xor(lane & bit ? words[j] : words[j + bit], bit);
        words[j] = lane & bit ? got : words[j], words[j + bit] = lane & bit ? words[j + bit] : got;
      }
    }
    store_words<16>(to + 8 * (first + lane), words, wanted && 8 * (first + lane) < width);
  }
}

}  // namespace sw
