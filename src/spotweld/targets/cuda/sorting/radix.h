// One pass of a stable radix sort of rows, by one byte of their elements. A block takes a tile of a
// row. The first launch counts each tile's digits, and the second moves its elements.

namespace sw {

template <class T, bool Descending, bool HasColumns, int Warps, int Items> struct Radix {
  using U = Bits<T>;
  static constexpr int digits = 256, threads = 32 * Warps, tile = threads * Items;
  static_assert(threads >= digits);

  struct Shared {
    U elements[tile];
    int columns[HasColumns ? tile : 1];
    int starts[Warps][digits], shifts[digits], sums[2][digits / 32];
  };

  i64 row;  // where it starts
  int length, tiles, own, size, shift;
  int* counts;  // of the row, by tile and digit

  SW_FN Radix(int block, int length, int shift, char* table) : length(length), shift(shift) {
    tiles = (length + tile - 1) / tile, own = block % tiles, size = min(length - own * tile, int(tile));
    row = i64(block / tiles) * length, counts = (int*)table + i64(block - own) * digits;
  }

  SW_FN int digit(U x) const { return int(ordered<T, Descending>(x) >> shift) & (digits - 1); }
  // Each warp has a run of the tile, so that its order is that of the warps, the items and the lanes.
  static SW_FN int place(int item) { return (thread_index() / 32 * Items + item) * 32 + thread_index() % 32; }
  SW_FN bool has(int item) const { return 32 * item < size - place(0); }

  template <class E> SW_FN void read(E (&to)[Items], const E* from) const {
    from += row + own * tile + place(0);
    SW_UNROLL for (int n = 0; n < Items; ++n) to[n] = load<1>(from + 32 * n, has(n))[0];
  }

  SW_FN void count(const U* from) const {
    int* const found = (int*)shared_memory();
    const int thread = thread_index();
    U elements[Items];
    read(elements, from);
    if (thread < digits) found[thread] = 0;
    sync_block();
    SW_UNROLL for (int n = 0; n < Items; ++n)
      if (has(n)) increment(found + digit(elements[n]));
    sync_block();
    if (thread < digits) store_one(counts + own * digits + thread, found[thread], true);
  }

  // Without `columns_from`, the elements have not moved yet. Either target may be missing.
  template <class C> SW_FN void move(const U* from, const int* columns_from, U* to, C* columns_to) const {
    Shared& shared = *(Shared*)shared_memory();
    const int thread = thread_index(), lane = thread % 32;
    int* const starts = shared.starts[thread / 32];
    U elements[Items];
    read(elements, from);
    int in_row = 0, before = 0;
    if (thread < digits) {
      for (int first = 0; first < tiles; first += 8) {
        SW_UNROLL for (int n = 0; n < 8; ++n) {
          const int found = load<1>(counts + (first * digits + thread) + n * digits, first + n < tiles)[0];
          in_row += found, before += first + n < own ? found : 0;
        }
      }
    }
    SW_UNROLL for (int n = 0; n < digits; n += 32) starts[n + lane] = 0;
    int ranks[Items];  // among the warp's elements with the same digit, which is in the lowest byte
    SW_UNROLL for (int n = 0; n < Items; ++n) {
      const int value = has(n) ? digit(elements[n]) : digits - 1;
      ranks[n] = rank_in_warp(starts, value) * digits + value;
    }
    sync_block();
    find_starts(shared, in_row, before);
    int columns[Items];
    if (HasColumns && columns_from) read(columns, columns_from);
    sync_block();
    // Sorted on the chip first, a digit's elements are written side by side.
    SW_UNROLL for (int n = 0; n < Items; ++n) {
      const int at = starts[ranks[n] & (digits - 1)] + (ranks[n] >> 8);
      shared.elements[at] = elements[n];
      if constexpr (HasColumns) shared.columns[at] = columns_from ? columns[n] : own * tile + place(n);
    }
    sync_block();
    SW_UNROLL for (int n = 0; n < Items; ++n) {
      const int at = n * threads + thread;
      const U element = shared.elements[at];
      const int column = shared.shifts[digit(element)] + at;
      if (to) store_one(to + row + column, element, at < size);
      if constexpr (HasColumns) store_one(columns_to + row + column, C(shared.columns[at]), at < size);
    }
  }

  static SW_FN int rank_in_warp(int* seen, int value) {
    u32 peers = ~0u;
    SW_UNROLL for (int bit = 1; bit < digits; bit *= 2) peers &= ballot(value & bit) ^ (value & bit ? 0u : ~0u);
    const int earlier = count_bits(peers & ((1u << thread_index() % 32) - 1));
    sync_warp();
    const int first = seen[value];
    sync_warp();
    if (earlier == 0) seen[value] = first + count_bits(peers);
    return first + earlier;
  }

  // A thread for each digit turns the warps' counts into places in the sorted tile, and finds how
  // far those are from the places in the row.
  static SW_FN void find_starts(Shared& shared, int in_row, int before) {
    const int thread = thread_index(), lane = thread % 32;
    int in_tile = 0, ends[2];
    if (thread < digits) {
      SW_UNROLL for (int warp = 0; warp < Warps; ++warp) in_tile += shared.starts[warp][thread];
      ends[0] = in_tile, ends[1] = in_row;
      SW_UNROLL for (int n = 0; n < 2; ++n) {
        SW_UNROLL for (int step = 1; step < 32; step *= 2) {
          const int other = shuffle(ends[n], (lane - step) & 31);
          ends[n] += lane >= step ? other : 0;
        }
        if (lane == 31) shared.sums[n][thread / 32] = ends[n];
      }
    }
    sync_block();
    if (thread >= digits) return;
    SW_UNROLL for (int warp = 0; warp < digits / 32 - 1; ++warp)
      if (warp < thread / 32) ends[0] += shared.sums[0][warp], ends[1] += shared.sums[1][warp];
    int start = ends[0] - in_tile;
    shared.shifts[thread] = ends[1] - in_row + before - start;
    SW_UNROLL for (int warp = 0; warp < Warps; ++warp) {
      const int found = shared.starts[warp][thread];
      shared.starts[warp][thread] = start, start += found;
    }
  }
};

}  // namespace sw
