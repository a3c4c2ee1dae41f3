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
template <class R> SW_FN void send_to_block(R* to, int rank, R x) {
  const Words<R> words = bitcast<Words<R>>(x);
  SW_UNROLL for (int i = 0; i < int(sizeof(R) / 4); ++i) store_in_block((u32*)to + i, rank, words.at[i]);
}
template <class R> SW_FN void publish_to_cluster(R x, R* slot, int blocks) {
  x = across_lanes(x, 32);
  if (const int rank = thread_index() % 32; rank < blocks) send_to_block(slot, rank, x);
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

template <class R, int N> SW_FN R merged(R (&parts)[N]) {
  SW_UNROLL for (int step = 1; step < N; step *= 2)
    SW_UNROLL for (int n = 0; n + step < N; n += 2 * step) parts[n].merge(parts[n + step]);
  return parts[0];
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

// Merges down the columns of a `width` by `height` block, each of whose threads has V of them.
// Afterwards a thread's lane n holds the total of `column(n)`, if it `owns(n)`.
template <int V> struct Down {
  int width, height;

  // Of the number of neighbouring threads that share a column.
  SW_FN int log2_group() const {
    int shift = 0;
    SW_UNROLL for (int n = 1; n <= 5; ++n) shift += height >= V << n;
    return shift;
  }
  SW_FN int member() const { return thread_index() & (1 << log2_group()) - 1; }
  SW_FN bool has(int n) const { return n * height < V << log2_group(); }
  SW_FN int column(int n) const { return n * width * height + thread_index() >> log2_group(); }
  SW_FN bool owns(int n) const { return member() == 0 && column(n) < width * V; }

  template <class R> SW_FN void collect(Totals<R, V>& own, const R* slots, int lines, int pitch) const {
    SW_UNROLL for (int n = 0; n < V; ++n) {
      if (!has(n)) break;
      const int group = 1 << log2_group();
      const R* const from = slots + min(column(n), width * V - 1);
      R total = member() < lines ? from[member() * pitch] : R::empty();
      for (int top = group; top < lines; top += group)
        if (top + member() < lines) total.merge(from[(top + member()) * pitch]);
      own.lane[n] = across_lanes(total, group);
    }
  }
  // Each line of `scratch` has room for one more thread, which spreads a column over the banks.
  template <class R> SW_FN void merge(Totals<R, V>& own, int x, int y, char* scratch) const {
    sync_block();
    ((Totals<R, V>*)scratch)[y * (width + 1) + x] = own;
    sync_block();
    collect(own, (R*)scratch, height, (width + 1) * V);
  }
  // To line `rank` of the first block of a cluster, which then collects all.
  template <class R> SW_FN void send(const Totals<R, V>& own, R* slots, int rank) const {
    SW_UNROLL for (int n = 0; n < V; ++n)
      if (has(n) && owns(n)) send_to_block(slots + rank * width * V + column(n), 0, own.lane[n]);
  }
};

}  // namespace sw
