// A stable sort of short rows. `Lanes` threads of a warp hold a row in registers, each element as
// one key with its column in the lowest bits, and run a bitonic network on it.

namespace sw {

template <class T, class Key, bool Descending, int Lanes, int Items, int Threads> struct Bitonic {
  using U = Bits<T>;
  static constexpr int places = Lanes * Items;
  Key keys[Items];

  SW_FN void order(int low, int high) {
    const Key x = keys[low], y = keys[high];
    keys[low] = x < y ? x : y, keys[high] = x < y ? y : x;
  }
  // Each merge first compares with the mirror image, so that all runs ascend.
  SW_FN void merge_items(int size) {
    SW_UNROLL for (int distance = Items / 2; distance; distance /= 2)
      SW_UNROLL for (int n = 0; n < Items; ++n)
        if (distance < size && !(n & distance)) order(n, n | distance);
  }
  template <bool Mirrors> SW_FN void exchange(int mask, bool keeps_high) {
    Key others[Items];
    SW_UNROLL for (int n = 0; n < Items; ++n)
      others[n] = moved(keys[Mirrors ? Items - 1 - n : n], [=](u32 word) { return shuffle_xor(word, mask); });
    SW_UNROLL for (int n = 0; n < Items; ++n) keys[n] = (keys[n] < others[n]) == keeps_high ? others[n] : keys[n];
  }

  SW_FN void sort(int lane) {
    SW_UNROLL for (int size = 2; size <= Items; size *= 2) {
      SW_UNROLL for (int n = 0; n < Items; ++n)
        if (!(n & size / 2)) order(n, n ^ (size - 1));
      merge_items(size / 2);
    }
    SW_NO_UNROLL for (int size = 2; size <= Lanes; size *= 2) {
      exchange<true>(size - 1, lane & size / 2);
      SW_NO_UNROLL for (int distance = size / 4; distance; distance /= 2) exchange<false>(distance, lane & distance);
      merge_items(Items);
    }
  }

  // Either target may be missing.
  SW_FN void run(int block, i64 rows, int length, const U* from, U* to, i64* columns_to) {
    const int lane = thread_index() % Lanes, team = thread_index() / Lanes;
    const i64 row = i64(block) * (Threads / Lanes) + team, start = row * length;
    const int size = row < rows ? length : 0;
    SW_UNROLL for (int n = 0; n < Items; ++n) keys[n] = load<1>(from + start + (n * Lanes + lane), n * Lanes + lane < size)[0];
    SW_UNROLL for (int n = 0; n < Items; ++n) {
      const int column = n * Lanes + lane;
      keys[n] = column < size ? Key(ordered<T, Descending>(U(keys[n]))) * places + column : Key(-1);
    }
    sort(lane);
    // Through shared memory, so that neighbouring threads write neighbouring places.
    u32* const columns = (u32*)shared_memory() + team * Lanes * (Items + 1);
    SW_UNROLL for (int n = 0; n < Items; ++n) columns[lane * (Items + 1) + n] = u32(keys[n]) % places;
    sync_warp();
    U elements[Items];
    SW_UNROLL for (int n = 0; n < Items; ++n) {
      const int at = n * Lanes + lane, column = columns[at + at / Items];
      if (to) elements[n] = load<1>(from + start + column, at < size)[0];
      if (columns_to) store_one(columns_to + start + at, i64(column), at < size);
    }
    SW_UNROLL for (int n = 0; n < Items; ++n)
      if (to) store_one(to + start + (n * Lanes + lane), elements[n], n * Lanes + lane < size);
  }
};

}  // namespace sw
