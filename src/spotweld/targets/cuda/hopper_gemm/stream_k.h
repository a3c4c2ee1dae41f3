// Stream-K: the consumers of several blocks sum parts of one tile. Its owner adds the others' sums in
// a fixed order, and runs the epilogue. It only waits for blocks that started before it.

namespace sw::hopper {

template <class Sum, int Count> struct PartialSums {
  static constexpr int WARPS = 8, VECTOR_BYTES = 16 * 32 * WARPS, BYTES = Count / 4 * VECTOR_BYTES;
  char* memory;
  int* counters;
  int others;  // parts of a tile, besides the owner's

  // Each thread's sums stay in wgmma's layout.
  SW_FN char* place(const Work& work, int part) const {
    return memory + ((work.split_tile - 1) * others + part - 1) * BYTES + thread_index() % (32 * WARPS) * 16;
  }

  // Every warp of every part counts once, so the last one leaves the counter at zero.
  SW_FN void count(const Work& work) const {
    sync_warp();
    if (thread_index() % 32 == 0) increment_modulo(counters + work.split_tile - 1, WARPS * (others + 1));
  }

  SW_FN void send(const Work& work, const Sum (&sums)[Count]) const {
    char* const to = place(work, work.part);
    SW_UNROLL for (int n = 0; n < Count / 4; ++n) {
      const Sum own[4] = {sums[4 * n], sums[4 * n + 1], sums[4 * n + 2], sums[4 * n + 3]};
      store<4>((Sum*)(to + n * VECTOR_BYTES), own, true);
    }
    show_to_other_blocks();
    count(work);
  }

  SW_FN void collect(const Work& work, Sum (&sums)[Count]) const {
    await_count(counters + work.split_tile - 1, WARPS * others);
    count(work);
    SW_NO_UNROLL for (int part = 1; part <= others; ++part) {
      const char* const from = place(work, part);
      SW_UNROLL for (int n = 0; n < Count / 4; ++n) {
        const auto more = load<4>((const Sum*)(from + n * VECTOR_BYTES), true);
        SW_UNROLL for (int l = 0; l < 4; ++l) sums[4 * n + l] = add(sums[4 * n + l], more[l]);
      }
    }
  }
};

}  // namespace sw::hopper
