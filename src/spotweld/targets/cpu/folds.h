// Reductions and scans over vectors, in terms of the accumulators of reducers.h.

namespace sw {

SW_ORDER(Partner, i ^ K)
template <int K = W / 2, class R> SW_FN auto across_lanes(R lanes) {
  if constexpr (K == 0) {
    return lanes.zip(lanes, [](auto x, auto) SW_INLINE { return x[0]; });
  } else {
    lanes.merge(lanes.zip(lanes, [](auto x, auto) SW_INLINE {
      return decltype(x){shuffle<Partner<K>>(x.v, x.v)};
    }));
    return across_lanes<K / 2>(lanes);
  }
}

// Accumulators that take turns, so that each addition need not wait for the one before.
// Rotating them is register moves, which costs less to compile than an unrolled loop.
template <class R, int Ways> struct Queue {
  R next;
  Queue<R, Ways - 1> rest;
  SW_FN void clear() { next = R::empty(), rest.clear(); }
  SW_FN void rotate(R updated) { next = rest.next, rest.rotate(updated); }
  SW_FN R merged() const { R total = rest.merged(); return total.merge(next), total; }
};
template <class R> struct Queue<R, 1> {
  R next;
  SW_FN void clear() { next = R::empty(); }
  SW_FN void rotate(R updated) { next = updated; }
  SW_FN R merged() const { return next; }
};

// `max` and `min` test their first operand for NaN, which should not wait for the total.
template <class R, class... T> SW_FN void fold_in(R& total, T... x) { total.add(x...); }
template <class T> SW_FN void fold_in(Max<T>& total, T x) { total.value = max(x, total.value); }
template <class T> SW_FN void fold_in(Min<T>& total, T x) { total.value = min(x, total.value); }

template <class R, int Ways> struct Relay : Queue<R, Ways> {
  SW_FN Relay() { this->clear(); }
  template <class Count, class... T> SW_FN void add(Count count, T... x) {
    R updated = this->next;
    fold_in(updated, x...);
    if constexpr (!same<Count, Full>) {
      const auto used = [&](auto now, auto old) SW_INLINE {
        return where(first_lanes(count), now, old);
      };
      updated = updated.zip(this->next, used);
    }
    this->rotate(updated);
  }
  SW_FN auto total() const { return across_lanes(this->merged()); }
};

// Merges `count` partial results that lie `pitch` apart, in two levels to keep long sums accurate.
template <class R> SW_APART R merge_many(const R* parts, i64 count, i64 pitch) {
  R total = R::empty();
  for (i64 start = 0; start < count; start += 256) {
    R block = parts[start * pitch];
    for (i64 n = start + 1; n < min(count, start + 256); ++n) block.merge(parts[n * pitch]);
    if (start) total.merge(block);
    else total = block;
  }
  return total;
}
template <class R> SW_FN R merge_parts(const R* parts, i64 count, i64 pitch) {
  return count == 1 ? *parts : merge_many(parts, count, pitch);
}

// Welford's update for a column, where every lane has taken the same number of rows.
template <class T> SW_FN void add_row(Moments<Vec<T>>& total, Vec<T> x, T weight) {
  const Vec<T> before = sub(x, total.mean);
  total.mean = multiply_add(before, splat<Vec<T>>(weight), total.mean);
  total.m2 = multiply_add(before, sub(x, total.mean), total.m2);
}

SW_ORDER(Earlier, i < K ? i : n + i - K)  // the second vector, moved up over the first
SW_ORDER(LastLane, n - 1)

// An inclusive scan of a vector, continuing from `carry`, whose lanes are all the same.
template <int K = 1, class N, class F> SW_FN N scan_lanes(N x, N& carry, N identity, F fold) {
  if constexpr (K * sizeof(x[0]) < sizeof(N)) {
    return scan_lanes<2 * K>(fold(shuffle<Earlier<K>>(identity, x), x), carry, identity, fold);
  } else {
    const N before = carry;
    carry = fold(before, shuffle<LastLane<>>(x, x));
    return fold(before, x);
  }
}

template <class R> struct Scan;
template <template <class> class R, class T> struct Scan<R<T>> {
  Native<T> carry = R<Vec<T>>::empty().value.v;
  SW_FN Vec<T> operator()(Vec<T> x, Mask used) {
    const Vec<T> identity = R<Vec<T>>::empty().value;
    return {scan_lanes(where(used, x, identity).v, carry, identity.v, [](auto a, auto b) SW_INLINE {
      R<Vec<T>> total{{a}};
      return total.add({b}), total.value.v;
    })};
  }
};

// Terms that are not far above the first result take one exponential each, and a plain sum.
template <class T> struct Scan<LogSumExp<T>> {
  T carry = Limits<T>::lowest();
  SW_FN Vec<T> operator()(Vec<T> x, Mask used) {
    x = where(used, x, splat<Vec<T>>(Limits<T>::lowest()));
    const T high = carry < x[0] ? x[0] : carry;
    Vec<T> gaps{x.v - high};
    gaps.v[0] = (carry < x[0] ? carry : x[0]) - high;
    if (all_of(as_mask(gaps.v <= 32), W)) {
      x.v = high + log1p(Scan<Sum<T>>()(exp(gaps), used)).v;
    } else {
      Native<T> before = splat<Vec<T>>(carry).v;
      x.v = scan_lanes(x.v, before, LogSumExp<Vec<T>>::empty().value.v, [](auto a, auto b) {
        return logaddexp(Vec<T>{a}, Vec<T>{b}).v;
      });
    }
    carry = x[W - 1];
    return x;
  }
};

// Float32 sums and products run in float64, as eager's do, a register at a time.
template <bool Multiplies> struct WideScan {
  static constexpr int lanes = SW_VECTOR_BYTES / 8;
  using Part = Pack<f64, lanes>;
  Part carry = Part{} + Multiplies;
  SW_FN Vec<f32> operator()(Vec<f32> x, Mask used) {
    Pack<f64> wide = convert<f64>(where(used, x, splat<Vec<f32>>(Multiplies)).v);
    Part parts[W / lanes];
    SW_MEMCPY(parts, &wide, sizeof(wide));
    const auto fold = [](Part a, Part b) SW_INLINE { return Multiplies ? a * b : a + b; };
    SW_UNROLL for (Part& part : parts) part = scan_lanes(part, carry, Part{} + Multiplies, fold);
    SW_MEMCPY(&wide, parts, sizeof(wide));
    return {convert<f32>(wide)};
  }
};
template <> struct Scan<Sum<f32>> : WideScan<false> {};
template <> struct Scan<Product<f32>> : WideScan<true> {};

}  // namespace sw
