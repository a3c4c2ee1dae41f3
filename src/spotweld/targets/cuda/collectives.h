// Merging accumulators between threads. Every thread of the warp or block must make each call.

namespace sw {

template <class R> struct Words { u32 at[sizeof(R) / 4]; };

template <class R, class F> SW_FN R moved(R x, F move) {
  Words<R> words = bitcast<Words<R>>(x);
  SW_UNROLL for (int i = 0; i < int(sizeof(R) / 4); ++i) words.at[i] = move(words.at[i]);
  return bitcast<R>(words);
}

// Over aligned groups of `width` lanes, a power of two. Each lane gets the total.
template <class R> SW_FN R across_lanes(R x, int width) {
  SW_UNROLL for (int distance = 16; distance > 0; distance /= 2)
    if (distance < width) x.merge(moved(x, [=](u32 word) { return shuffle_xor(word, distance); }));
  return x;
}

// Between warps, a total goes through memory: each publishes its own, and then collects all.
template <class R> SW_FN void publish(R x, R* slot) {
  x = across_lanes(x, 32);
  if (thread_index() % 32 == 0) *slot = x;
}
template <class R> SW_FN void publish_to_cluster(R x, R* slot, int blocks) {
  const Words<R> words = bitcast<Words<R>>(across_lanes(x, 32));
  if (const int rank = thread_index() % 32; rank < blocks) {
    SW_UNROLL for (int i = 0; i < int(sizeof(R) / 4); ++i) store_in_block((u32*)slot + i, rank, words.at[i]);
  }
}
template <class R> SW_FN R collect(const R* slots, int count) {
  const int width = count <= 2 ? 2 : count <= 4 ? 4 : count <= 8 ? 8 : count <= 16 ? 16 : 32;
  const int own = thread_index() & (width - 1);
  R total = own < count ? slots[own] : R::empty();
  for (int i = 32; i < count; i += 32)
    if (own + i < count) total.merge(slots[own + i]);
  return across_lanes(total, width);
}

template <class R> SW_FN R collect_alone(const R* slots, int count, int pitch) {
  R total = R::empty();
  for (int i = 0; i < count; ++i) total.merge(slots[i * pitch]);
  return total;
}

// An inclusive scan of the next `width` vectors of a row. `carry` is the total before them.
template <class R, class T, int V> SW_FN void scan(R& carry, T (&lanes)[V], int width) {
  R through = R::empty();
  SW_UNROLL for (int lane = 0; lane < V; ++lane) through.add(lanes[lane]), lanes[lane] = through.result();
  const int own = thread_index() % 32, place = own & (width - 1);
  const auto from = [](R x, int lane) { return moved(x, [=](u32 word) { return shuffle(word, lane & 31); }); };
  SW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < width) {
      const R earlier = from(through, own - distance);
      if (place >= distance) through.merge(earlier);
    }
  }
  const R previous = width > 1 ? from(through, own - 1) : through;
  R before = carry;
  if (place > 0) before.merge(previous);
  carry.merge(width > 1 ? from(through, own - place + width - 1) : through);
  SW_UNROLL for (int lane = 0; lane < V; ++lane) {
    R total = before;
    total.add(lanes[lane]);
    lanes[lane] = total.result();
  }
}

// One accumulator for each lane of a vector.
template <class R, int V> struct alignas(V * sizeof(R) % 16 == 0 ? 16 : alignof(R)) Totals {
  R lane[V];
  static SW_FN Totals empty() {
    Totals totals;
    SW_UNROLL for (int l = 0; l < V; ++l) totals.lane[l] = R::empty();
    return totals;
  }
};

// Merges the threads of a `width` by `height` block that share x into the one with y = 0.
template <class R, int V>
SW_FN void down_block(Totals<R, V>& own, int x, int y, int width, int height, char* scratch) {
  R* const slots = (R*)scratch;
  const int count = height / 2 * width;
  for (int left = height; left > 1; left -= left / 2) {
    const int kept = left - left / 2;
    sync_block();
    if (y >= kept && y < left) {
      SW_UNROLL for (int l = 0; l < V; ++l) slots[l * count + (y - kept) * width + x] = own.lane[l];
    }
    sync_block();
    if (y < left / 2) {
      SW_UNROLL for (int l = 0; l < V; ++l) own.lane[l].merge(slots[l * count + y * width + x]);
    }
  }
}

// The same with one barrier, for 256 threads of which each has one total and `Width` share a line.
// It comes in two halves, so that several totals can share that barrier.
template <int Width, class R> SW_FN void publish_down(R own, R* slots) {
  SW_UNROLL for (int distance = 16; distance >= Width; distance /= 2)
    own.merge(moved(own, [=](u32 word) { return shuffle_xor(word, distance); }));
  if (const int lane = thread_index() % 32; lane < Width) slots[thread_index() / 32 * Width + lane] = own;
}
template <int Width, class R> SW_FN R collect_down(const R* slots, int x) {
  R parts[8];
  SW_UNROLL for (int n = 0; n < 8; ++n) parts[n] = slots[n * Width + x];
  SW_UNROLL for (int half = 4; half; half /= 2)
    SW_UNROLL for (int n = 0; n < half; ++n) parts[n].merge(parts[n + half]);
  return parts[0];
}

}  // namespace sw
