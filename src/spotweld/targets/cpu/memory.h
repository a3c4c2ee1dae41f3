// Loads and stores of vectors, with the conversions of the types that exist only in memory.
// `count` is Full or, in a tail, a number of lanes.

namespace sw {

// As the scalar `encode`.
template <int E, int M> SW_FN Pack<i32> encode(Vec<f32> x, i32 over, i32 nan) {
  constexpr i32 bias = (1 << (E - 1)) - 1, dropped = 23 - M, anchor = (128 - bias + dropped) << 23;
  const Pack<i32> size = (Pack<i32>)abs(x).v, none{};
  const Pack<i32> subnormal = (Pack<i32>)(abs(x).v + bitcast<f32>(anchor)) - anchor;
  const Pack<i32> half = (1 << (dropped - 1)) - 1 + (size >> dropped & 1);
  Pack<i32> result = (size - ((127 - bias) << 23) + half) >> dropped;
  result = result > over ? none + over : result;
  result = size < (128 - bias) << 23 ? subnormal : result;
  result = size > 0x7f800000 ? none + nan : result;
  return result | (Pack<i32>)(bits_of(x) >> 31 << (E + M));
}

SW_FN Pack<f32> decode_f16(Pack<u32> bits) {
  const Pack<u32> shifted = (bits & 0x7fff) << 13;
  const Pack<u32> finite = (Pack<u32>)((Pack<f32>)shifted * 0x1p112f);
  const Pack<u32> size = (bits & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite;
  return (Pack<f32>)(size | (bits & 0x8000) << 16);
}

// In the high half of each lane, with stray bits below.
SW_FN Pack<u32> encode_bf16(Vec<f32> x) {
  const Pack<u32> bits = bits_of(x);
  return x.v == x.v ? bits + 0x7fff + (bits >> 16 & 1) : Pack<u32>{} + 0x7fc00000;
}

#ifdef __F16C__
constexpr bool converts_f16 = W >= 8;
#define SW_F16C(...) asm(__VA_ARGS__)
#else
constexpr bool converts_f16 = false;
#define SW_F16C(...)  // on Arm, clang refuses x86's constraints even in a discarded branch
#endif

template <class T> SW_FN Vec<Compute<T>> widen_lanes(Pack<Bits<T>> bits) {
  if constexpr (same<T, bool>) {
    return {convert<i32>(bits) != 0};
  } else if constexpr (same<T, Compute<T>>) {
    return {(Pack<T>)bits};
  } else if constexpr (same<T, f16> && converts_f16) {
    Pack<Compute<T>> x;
    SW_F16C("vcvtph2ps %1, %0" : "=v"(x) : "v"(bits));
    return {x};
  } else {
    const Pack<u32> wide = convert<u32>(bits);
    if constexpr (same<T, bf16>) return {(Pack<f32>)(wide << 16)};
    if constexpr (same<T, f16>) return {decode_f16(wide)};
    if constexpr (same<T, e5m2>) return {decode_f16(wide << 8)};
    const Pack<f32> value = 256 * decode_f16((wide & 0x80) << 8 | (wide & 0x7f) << 7);
    return {(wide & 0x7f) == 0x7f ? Pack<f32>{} + Limits<f32>::nan() : value};
  }
}

template <class T> SW_FN Pack<Bits<T>> narrow_lanes(Vec<Compute<T>> x) {
  if constexpr (same<T, f16> && converts_f16) {
    Pack<Bits<T>> bits;
    SW_F16C("vcvtps2ph $0, %1, %0" : "=v"(bits) : "v"(x.v));
    return bits;
  }
  else if constexpr (same<T, bool>) return convert<u8>(-x.v);
  else if constexpr (same<T, bf16>) return convert<u16>(encode_bf16(x) >> 16);
  else if constexpr (same<T, f16>) return convert<u16>(encode<5, 10>(x, 0x7c00, 0x7e00));
  else if constexpr (same<T, e4m3>) return convert<u8>(encode<4, 3>(x, 0x7f, 0x7f));
  else if constexpr (same<T, e5m2>) return convert<u8>(encode<5, 2>(x, 0x7c, 0x7f));
  else return bits_of(x);
}

template <class T> SW_FN Vec<f32> round_to(Vec<f32> x) {
  if constexpr (same<T, bf16>) return {(Pack<f32>)(encode_bf16(x) & 0xffff0000)};
  else return widen_lanes<T>(narrow_lanes<T>(x));
}

template <class T> SW_FN Vec<i32> to_bits(Vec<f32> x) { return {convert<i32>(narrow_lanes<T>(x))}; }
template <class T> SW_FN Vec<f32> from_bits(Vec<i32> x) { return widen_lanes<T>(convert<Bits<T>>(x.v)); }

template <class B> SW_APART Pack<B> load_each(const B* from, i64 step, u32 lanes) {
  return lanewise(W, [&](int lane) { return lanes >> lane & 1 ? from[lane * step] : B(0); }).v;
}
template <class B> SW_APART void store_each(B* to, i64 step, Pack<B> x, int count) {
  SW_ROLLED for (int lane = 0; lane < count; ++lane) to[lane * step] = x[lane];
}
// One plain store for each bit of the count.
template <int N = W, class B> SW_FN void store_in_pieces(B* to, const B* from, int count) {
  if (count & N) SW_MEMCPY(to, from, N * sizeof(B)), to += N, from += N;
  if constexpr (N > 1) store_in_pieces<N / 2>(to, from, count);
}

// `lanes` is a count or a Mask. The other lanes are zero.
template <class B, class Lanes> SW_FN Pack<B> load_bits(const B* from, Lanes lanes) {
  Pack<B> bits;
  if constexpr (same<Lanes, Full>) SW_MEMCPY(&bits, from, sizeof(bits));
  else if constexpr (has_masked_moves<B>) bits = load_some(from, lanes);
  else if (const u32 used = lane_bits(lanes); used == lane_bits(W)) bits = load_bits(from, Full());
  else bits = used ? load_each(from, 1, used) : Pack<B>{};
  return bits;
}
template <class T, class Lanes> SW_FN Vec<Compute<T>> load(const T* from, Lanes lanes) {
  return widen_lanes<T>(load_bits((const Bits<T>*)from, lanes));
}
template <class T, class Count> SW_FN void store(T* to, Vec<Compute<T>> x, Count count) {
  const Pack<Bits<T>> bits = narrow_lanes<T>(x);
  if constexpr (same<Count, Full>) SW_MEMCPY(to, &bits, sizeof(bits));
  else if constexpr (has_masked_stores<T>) store_some((Bits<T>*)to, bits, count);
  else store_in_pieces((Bits<T>*)to, (const Bits<T>*)&bits, count);
}

// The lanes that a masked load reads.
SW_FN Mask among(Mask mask, Full) { return mask; }
SW_FN Mask among(Mask mask, int count) { return bit_and(mask, first_lanes(count)); }

// For an index that wraps around. From any lane on, `length(lane)` elements lie at `address(lane)`.
template <class Address, class Length, class Lanes>
SW_FN auto load_runs(Address address, Length length, int count, Lanes lanes) {
  using T = decltype(value_of(*address(0)));
  if (length(0) >= count) return load(address(0), lanes);
  Pack<Bits<T>> bits{};
  SW_ROLLED for (int lane = 0, end; lane < count; lane = end) {
    end = lane + max<i64>(min<i64>(length(lane), count - lane), 1);  // an empty dimension gives less
    Mask run = bit_and(first_lanes(end), bit_not(first_lanes(lane)));
    if constexpr (same<Lanes, Mask>) run = bit_and(run, lanes);
    bits |= load_bits((const Bits<T>*)address(lane) - lane, run);
  }
  return widen_lanes<T>(bits);
}

SW_ORDER(Backward, n - 1 - i)

// Every Step-th element, from Step whole vectors. The last of them ends at the last one wanted.
template <int Step, int K> struct FromPart {
  static constexpr int start = K + 1 < Step ? K * W : (Step - 1) * (W - 1);
  static constexpr int at(int i, int n) {
    const int place = Step * i - start;
    return place >= 0 && place < n ? n + place : K == 1 && place < 0 ? Step * i : i;
  }
};
template <int Step, int K = Step - 1, class B> SW_FN Pack<B> load_every(const B* from) {
  using Part = FromPart<Step, K>;
  const Pack<B> part = load_bits(from + Part::start, Full());
  if constexpr (K == 0) return part;
  else return shuffle<Part>(load_every<Step, K - 1>(from), part);
}

template <class B, int... I> SW_FN Pack<B> load_spread(const B* from, i64 step, Numbers<I...>) {
  return Pack<B>{from[I * step]...};
}
template <class T, class Lanes> SW_FN Vec<Compute<T>> load(const T* from, i64 step, Lanes lanes) {
  const Bits<T>* const first = (const Bits<T>*)from;
  if constexpr (!same<Lanes, Full>) {
    const u32 used = lane_bits(lanes);
    if (same<Lanes, Mask> && used == lane_bits(W)) return load(from, step, Full());
    return widen_lanes<T>(used ? load_each(first, step, used) : Pack<Bits<T>>{});
  } else if (__builtin_constant_p(step) && step == -1) {
    const auto bits = load_bits(first - (W - 1), lanes);
    return widen_lanes<T>(shuffle<Backward<>>(bits, bits));
  } else if (__builtin_constant_p(step) && step == 2) {
    return widen_lanes<T>(load_every<2>(first));
  } else if (W >= 8 && __builtin_constant_p(step) && (step == 3 || step == 4)) {
    return widen_lanes<T>(step == 3 ? load_every<3>(first) : load_every<4>(first));
  } else {
    return widen_lanes<T>(load_spread(first, step, UpTo<>()));
  }
}
template <class T> SW_FN void store(T* to, i64 step, Vec<Compute<T>> x, int count) {
  store_each((Bits<T>*)to, step, narrow_lanes<T>(x), count);
}

// `places` is a vector of 32-bit or 64-bit positions.
template <class B, class Places, int... I>
SW_FN Pack<B> gather_bits(const B* from, Places places, i64 step, Numbers<I...>) {
  return Pack<B>{from[places[I] * step]...};
}
template <class B, int... I> SW_FN Pack<B> permute(Pack<B> x, Pack<B> order, Numbers<I...>) {
#ifdef __clang__
  return Pack<B>{x[order[I]]...};
#else
  return __builtin_shuffle(x, order);
#endif
}
// Whether looked-up places are neighbours in order, as most of a padding's are.
template <class Places> SW_FN bool are_in_a_row(Places places) {
  using P = decltype(value_of(places[0]));
  return all_of(as_mask(places == ramp<P>(places[0], 1).v), W);
}
// Places that lie close together between the first and the last, as an upsampling's do, take one load.
template <class B, class Places> SW_FN Pack<B> gather_all(const B* from, Places places, i64 step) {
  using P = decltype(value_of(places[0]));
  if constexpr (has_masked_moves<B>) {
    const P low = min(places[0], places[W - 1]);
    const P last = min<P>(max(places[0], places[W - 1]) - low, W - 1);
    const auto order = (Pack<Bits<P>>)(places - low);
    if (step == 1 && all_of(as_mask(order <= Bits<P>(last)), W))
      return permute<B>(load_bits(from + low, int(last + 1)), convert<B>(order), UpTo<>());
  } else if (step == 1 && are_in_a_row(places)) {
    return load_bits(from + places[0], Full());
  }
  return gather_bits(from, places, step, UpTo<>());
}
template <class T, class Places, class Lanes>
SW_FN Vec<Compute<T>> gather(const T* from, Places places, i64 step, Lanes lanes) {
  const Bits<T>* const first = (const Bits<T>*)from;
  const u32 used = lane_bits(lanes);
  if (used == lane_bits(W)) return widen_lanes<T>(gather_all(first, places, step));
  const auto one = [&](int lane) { return used >> lane & 1 ? first[places[lane] * step] : Bits<T>(0); };
  return widen_lanes<T>(used ? lanewise(W, one).v : Pack<Bits<T>>{});
}

// As the scalar `bisect`, in each lane's row. A lane whose search has ended reads its first element.
template <bool Right, class F, class T>
SW_FN Vec<i64> bisect(F row_of, Vec<T> value, i64 length, int count) {
  using E = decltype(value_of(*row_of(0)));
  const Pack<i64> rows = lanewise(count, [&](int lane) { return i64(row_of(lane) - row_of(0)); }).v;
  Pack<i64> low{}, left = low + length;
  for (i64 most = length; most > 0; most >>= 1) {
    const Pack<i64> half = left >> 1, goes_on = left > 0, places = rows + (goes_on & (low + half));
    const Vec<T> found = widen_lanes<E>(gather_bits((const Bits<E>*)row_of(0), places, 1, UpTo<>()));
    const Pack<i64> is_past = goes_on & ~convert<i64>((Right ? lt(value, found) : le(value, found)).v);
    low += is_past & (half + 1);
    left = (left + is_past) >> 1;
  }
  return {low};
}

// Vector K of what N vectors give when their lanes take turns: from the first two or the last two.
template <int N, int K> struct Weave {
  static constexpr int at(int i, int n) { return (K * n + i) % N % 2 * n + (K * n + i) / N; }
  struct Merged { static constexpr int at(int i, int n) { return (K * n + i) % N / 2 * n + i; } };
};
template <int K = 0, class T, class Count, class... Parts>
SW_FN void store_woven(T* to, Count count, Parts... parts) {
  constexpr int N = sizeof...(Parts);
  const Vec<Compute<T>> all[] = {parts...};
  auto x = shuffle<Weave<N, K>>(all[0].v, all[1].v);
  if constexpr (N > 2)
    x = shuffle<typename Weave<N, K>::Merged>(x, shuffle<Weave<N, K>>(all[2].v, all[N - 1].v));
  if constexpr (same<Count, Full>) store(to + K * W, {x}, count);
  else if (N * count > K * W) store(to + K * W, {x}, min(N * count - K * W, W));
  if constexpr (K + 1 < N) store_woven<K + 1>(to, count, parts...);
}

// Asks for memory ahead of its use. Any address is safe.
template <int Level = 2, class T> SW_FN void prefetch(const T* at) { __builtin_prefetch(at, 0, 4 - Level); }

// Swaps the off-diagonal K by K blocks of two rows that lie K apart.
SW_ORDER(UpperRow, i & K ? n + i - K : i)
SW_ORDER(LowerRow, i & K ? n + i : i + K)
template <int K, class T> SW_FN void transpose(Vec<T> (&rows)[W]) {
  SW_UNROLL for (int row = 0; row < W; ++row) {
    if (row & K) continue;
    const Native<T> upper = rows[row].v, lower = rows[row + K].v;
    rows[row].v = shuffle<UpperRow<K>>(upper, lower);
    rows[row + K].v = shuffle<LowerRow<K>>(upper, lower);
  }
  if constexpr (K > 1) transpose<K / 2>(rows);
}

// Lane l of `tile[r * pitch + k]` becomes `from[r + (k * W + l) * step]`.
// The tile has room for whole blocks of W rows.
template <bool Prefetches = true, class T> SW_APART void stage_transposed(
    Vec<Compute<T>>* tile, i64 pitch, const T* from, i64 step, i64 rows, i64 columns) {
  for (i64 column = 0; column < columns; column += W) {
    const i64 last = min<i64>(columns - column, W) - 1;
    for (i64 row = 0; row < rows; row += W) {
      // A block that would cross the edge moves back, over rows that are done.
      const i64 top = max<i64>(min(row, rows - W), 0);
      const T* line = from + top + column * step;
      Vec<Compute<T>> block[W];
      if (rows >= W) {
        SW_UNROLL for (int i = 0; i < W; line += i++ < last ? step : 0) {
          block[i] = load(line, Full());
          if (Prefetches) prefetch(line + W * step);
        }
      } else {
        SW_ROLLED for (int i = 0; i < W; line += i++ < last ? step : 0)
          block[i] = load(line, int(rows));
      }
      transpose<W / 2>(block);
      SW_UNROLL for (int i = 0; i < W; ++i) tile[(top + i) * pitch + column / W] = block[i];
    }
  }
}

// Vector k of a row of scratch, where each has room for any type.
template <class T> SW_FN Vec<T>& held(char* scratch, i64 k) {
  return *(Vec<T>*)(scratch + k * SW_VECTOR_BYTES);
}

}  // namespace sw
