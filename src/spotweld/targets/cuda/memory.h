// Accesses to global memory, of V neighbouring elements at a time.

namespace sw {

// V elements as they lie in memory. They stay packed until a lane is asked for.
template <class T, int V> struct alignas(V * sizeof(T) >= 16 ? 16 : V * sizeof(T) == 8 ? 8 : 4) Pack {
  static constexpr int bytes = V * sizeof(T), chunk = bytes < 16 ? bytes : 16;
  u32 words[(bytes + 3) / 4];

  SW_FN Compute<T> operator[](int lane) const {
    const u32 word = words[lane * sizeof(T) / 4];
    if constexpr (sizeof(T) == 8) return bitcast<T>(u64(words[2 * lane + 1]) << 32 | word);
    else if constexpr (same<T, bf16>) return bitcast<f32>(lane & 1 ? word & 0xffff0000u : word << 16);
    else if constexpr (same<T, bool>) return V == 1 ? word : word & 0xffu << shift(lane);
#ifdef SW_CONVERTS_FP8
    else if constexpr (same<T, e4m3>) return from_e4m3_pair(u16(word >> shift(lane & ~1)), lane & 1);
#endif
    else return widen(bitcast<T>(Bits<T>(word >> shift(lane))));
  }
  // Into a lane that is still zero.
  SW_FN void insert(int lane, const u32* element) {
    words[lane * sizeof(T) / 4] |= element[0] << shift(lane);
    if constexpr (sizeof(T) == 8) words[2 * lane + 1] = element[1];
  }
  static SW_FN int shift(int lane) { return lane * sizeof(T) % 4 * 8; }
};

// The largest of some halves, or of their magnitudes. Two at a time, they need no unpacking.
template <bool Magnitudes, class T, int V> SW_FN f32 largest(const Pack<T, V>& x) {
  const auto word = [&](int n) { return Magnitudes ? abs_pairs<T>(x.words[n]) : x.words[n]; };
  Pack<T, 2> top{word(0)};
  SW_UNROLL for (int n = 1; n < V / 2; ++n) top.words[0] = max_pairs<T>(top.words[0], word(n));
  return max(top[0], top[1]);
}

// With `Saturates`, what is too large for a float8 becomes its largest finite value.
template <class T, int V, bool Saturates = false> SW_FN Pack<T, V> pack(const Compute<T> (&lanes)[V]) {
  Pack<T, V> result{};
  SW_UNROLL for (int lane = 0; lane < V; ++lane) {
    const Compute<T> x = lanes[lane], next = lanes[(lane + 1) % V];
    if constexpr (same<T, bf16> || same<T, f16>) {
      if (lane % 2 == 0) result.words[lane / 2] = same<T, f16> ? to_f16_pair(x, next) : to_bf16_pair(x, next);
#ifdef SW_CONVERTS_FP8
    } else if constexpr (same<T, e4m3> || same<T, e5m2>) {
      if (lane % 2 == 0) result.words[lane / 4] |= to_finite_fp8_pair<T>(x, next) << result.shift(lane);
#else
    } else if constexpr (Saturates) {
      const f32 limit = same<T, e4m3> ? 448.0f : 57344.0f;
      result.words[lane / 4] |= to_fp8<T>(min(max(x, -limit), limit)) << result.shift(lane);
#endif
    } else {
      const u64 bits = bitcast<Bits<T>>(narrow<T>(x));
      const u32 element[2] = {u32(bits), u32(bits >> 32)};
      result.insert(lane, element);
    }
  }
#ifdef SW_CONVERTS_FP8
  if constexpr ((same<T, e4m3> || same<T, e5m2>) && !Saturates) {
    // Few vectors have the largest code, which these sums carry into a byte's top bit.
    u32 carried = 0;
    SW_UNROLL for (const u32 word : result.words) carried |= (word & 0x7f7f7f7fu) + (same<T, e4m3> ? 0x02020202u : 0x05050505u);
    if (carried & 0x80808080u) {
      SW_UNROLL for (int lane = 0; lane < V; ++lane) result.words[lane / 4] += overflows<T>(lanes[lane]) << result.shift(lane);
    }
  }
#endif
  return result;
}

template <int V, class T> SW_FN Pack<T, V> load(const T* from, u32 wanted) {
  using P = Pack<T, V>;
  P result{};
  SW_UNROLL for (int at = 0; at < P::bytes; at += P::chunk)
    load_words<P::chunk>(result.words + at / 4, from + at / sizeof(T), wanted);
  return result;
}
template <int V, bool Saturates = false, class T> SW_FN void store(T* to, const Compute<T> (&lanes)[V], u32 wanted) {
  using P = Pack<T, V>;
  const P packed = pack<T, V, Saturates>(lanes);
  SW_UNROLL for (int at = 0; at < P::bytes; at += P::chunk)
    store_words<P::chunk>(to + at / sizeof(T), packed.words + at / 4, wanted);
}
template <class T> SW_FN void store_one(T* to, Compute<T> x, u32 wanted) {
  const Compute<T> lanes[1] = {x};
  store<1>(to, lanes, wanted);
}

// Each thread of a warp has V records of K fields, and the next thread's follow them in memory.
// Through `scratch`, its stores fill whole sectors. `left` threads are wanted from this one on.
template <int K, int V, class T, class I>
SW_FN void store_records(T* to, const Compute<T> (&fields)[K][V], I left, char* scratch) {
  using P = Pack<T, V>;
  const int lane = thread_index() % 32, wanted = K * int(min(I(left + lane), I(32)));
  sync_warp();
  SW_UNROLL for (int n = 0; n < K; ++n) {
    Compute<T> run[V];
    SW_UNROLL for (int l = 0; l < V; ++l) run[l] = fields[(n * V + l) % K][(n * V + l) / K];
    ((P*)scratch)[lane * K + n] = pack<T, V>(run);
  }
  sync_warp();
  SW_UNROLL for (int n = 0; n < K; ++n) {
    const P run = ((P*)scratch)[32 * n + lane];
    store_words<P::bytes>(to + (32 * n - lane * (K - 1)) * V, run.words, 32 * n + lane < wanted);
  }
}

// N pieces of at most W elements. Each lane takes the element that its byte of Picks names.
template <class T, int W, int N, u64 Picks> struct Window {
  Pack<T, W> pieces[N];
  SW_FN Compute<T> operator[](int lane) const {
    const int pick = Picks >> 8 * lane & 0xff;
    return pieces[pick / W][pick % W];
  }
};
template <int V, int W, class T> SW_FN Pack<T, W> load_front(const T* from, u32 wanted) {
  Pack<T, W> result{};
  load_words<V * sizeof(T)>(result.words, from, wanted);
  return result;
}

// V elements from any position, cut out of the two aligned vectors around them. The buffer must start
// and end on such a vector. Lanes outside it are zeros.
template <int V, class T, class I> SW_FN Pack<T, V> load_shifted(const T* buffer, I position, I span, bool wanted) {
  constexpr int N = V * sizeof(T) / 4;
  const I skipped = position & (V - 1), start = position - skipped;
  const u32 bytes = u32(skipped) * sizeof(T);
  u32 words[2 * N] = {};
  load_words<4 * N>(words, buffer + start, wanted && start >= 0 && start < span);
  load_words<4 * N>(words + N, buffer + start + V, wanted && skipped && start >= -V && start < span - V);
  SW_UNROLL for (int step = N / 2; step; step /= 2)
    SW_UNROLL for (int n = 0; n < N + step; ++n) words[n] = bytes & 4 * step ? words[n + step] : words[n];
  Pack<T, V> result;
  SW_UNROLL for (int n = 0; n < N; ++n)
    result.words[n] = sizeof(T) < 4 ? permute_bytes(words[n], words[n + 1], 0x3210 + bytes % 4 * 0x1111) : words[n];
  return result;
}

// At the ends of a row, only some lanes lie inside it: those whose bit is set.
template <int V, class I> SW_FN u32 lanes_inside(I first, I size, bool wanted) {
  const I low = max(I(-first), I(0)), high = min(I(size - first), I(V));
  return wanted && high > low ? (1u << high) - (1u << low) : 0;
}
template <int V> SW_FN bool is_whole(u32 lanes) { return lanes == (1u << V) - 1; }
// A vector that `fits` inside its tensor is read whole, even if part of it is another row's.
template <int V, class I> SW_FN bool fits(I offset, I span) { return offset >= 0 && offset <= span - V; }
template <int V, class T> SW_FN Pack<T, V> load_lanes(const T* from, u32 lanes, bool fits) {
  Pack<T, V> result = load<V>(from, lanes && fits);
  if (lanes && !fits) {
    SW_UNROLL for (int lane = 0; lane < V; ++lane)
      result.insert(lane, load<1>(from + lane, lanes & 1 << lane).words);
  }
  return result;
}
template <int V, class T> SW_FN void store_lanes(T* to, const Compute<T> (&values)[V], u32 lanes) {
  store<V>(to, values, is_whole<V>(lanes));
  if (lanes && !is_whole<V>(lanes)) {
    SW_UNROLL for (int lane = 0; lane < V; ++lane) store_one(to + lane, values[lane], lanes & 1 << lane);
  }
}

// Into shared memory. The copy is complete after `wait_for_copies`.
template <int V, class T> SW_FN void stage(Pack<T, V>* to, const T* from, u32 lanes, bool fits) {
  using P = Pack<T, V>;
  if constexpr (P::chunk >= 4) {
    if (lanes && fits) {
      SW_UNROLL for (int at = 0; at < P::bytes; at += P::chunk)
        copy_async<P::chunk>(to->words + at / 4, from + at / sizeof(T));
      return;
    }
  }
  *to = load_lanes<V>(from, lanes, fits);
}

// Adds to floats that other threads may be adding to.
template <int V> SW_FN void deposit(f32* to, const f32 (&values)[V], u32 wanted) {
  constexpr int chunk = V < 4 ? V : 4;
  if (!wanted) return;
  if constexpr (V == 1) atomic_add(to, values[0]);
  else SW_UNROLL for (int at = 0; at < V; at += chunk) atomic_add_floats<chunk>(to + at, values + at);
}
template <int V> SW_FN void deposit_lanes(f32* to, const f32 (&values)[V], u32 lanes) {
  if (is_whole<V>(lanes)) return deposit<V>(to, values, true);
  SW_UNROLL for (int lane = 0; lane < V; ++lane)
    if (lanes & 1 << lane) atomic_add(to + lane, values[lane]);
}

// Sums what goes to one place several times in a row, which then takes one atomic.
template <int V> struct Run {
  f32* at;
  f32 sums[V];
  u32 lanes;
  SW_FN void deposit() const { deposit_lanes<V>(at, sums, lanes); }
  SW_FN void add(f32* to, const f32 (&values)[V], u32 wanted) {
    if (!wanted) return;
    if (to != at) deposit();
    SW_UNROLL for (int l = 0; l < V; ++l) sums[l] = to == at ? sums[l] + values[l] : values[l];
    at = to, lanes = wanted;
  }
};

// Floats are in the order of their bits, backwards if negative. A NaN gets the sign that wins.
template <bool Largest, class T> SW_FN void combine_extreme(T* at, T x) {
  const T seen = load<1>(at, true)[0];  // it may be stale, which only costs a needless atomic
  if (seen != seen || (Largest ? x <= seen : seen <= x)) return;
  if constexpr (is_float<T>) {
    using U = Bits<T>;
    using S = typename UnsignedOf<sizeof(T)>::Signed;
    const U bits = x == x ? bitcast<U>(x) : U(-1) >> Largest;
    if (S(bits) < 0) atomic_extreme<!Largest>((U*)at, bits);
    else atomic_extreme<Largest>((S*)at, S(bits));
  } else atomic_extreme<Largest>(at, x);
}

// Combines into an element that other threads may be combining into.
template <class R, class T> SW_FN void combine(T* at, T x, bool wanted) {
  if (!wanted) return;
  if constexpr (same<R, Sum<T>> && is_float<T>) {
    atomic_add(at, x);
  } else if constexpr (same<R, Sum<T>>) {
    atomic_add((Bits<T>*)at, Bits<T>(x));
  } else if constexpr (same<R, Max<T>> || same<R, Min<T>>) {
    combine_extreme<same<R, Max<T>>>(at, x);
  } else {
    for (Bits<T> seen = 0, expected = 1; seen != expected;) {
      R total{bitcast<T>(expected = seen)};
      total.add(x);
      seen = compare_and_swap((Bits<T>*)at, expected, bitcast<Bits<T>>(total.result()));
    }
  }
}

}  // namespace sw
