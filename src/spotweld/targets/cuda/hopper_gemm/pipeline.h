// A persistent GEMM with three roles. One thread walks the tiles and loads their operands by TMA.
// Two consumer warpgroups multiply, 64 rows each, and leave the sums in shared memory. The other
// warps run the epilogue from there, while the consumers are at the next tile.
//
// Operands come in boxes of 64 lines of 128 bytes. A stage has A's two boxes, and then B's.

namespace sw::hopper {

constexpr int ROWS = 128, BOX = 64 * 128, WORKS = 4;

// A tile, which sums `terms` elements of k from `first_term` on. Those that are split along k count from
// one, and part 0 is the owner's.
struct alignas(16) Work { int batch, row, row_end, column, first_term, terms, split_tile, part; };

// How the last wave is split, as `StreamK` in ops/gemm_cost.py has it. Owners are the last clusters.
struct Split { int tiles, parts, others, first, each; };

// The blocks of a cluster have tiles below each other, and each loads half of B for both.
template <int Stages, int Boxes, int Cluster, int EpilogueWarps> struct Pipeline {
  static constexpr int stage_bytes = Boxes * BOX;
  using At = Cursor<Stages>;
  Work works[WORKS];
  u64 full[Stages], empty[Stages], work_full[WORKS], work_empty[WORKS], sums_full, sums_empty;

  SW_FN void start() {
    if (thread_index() == 0) {
      SW_UNROLL for (int n = 0; n < Stages; ++n) init_barrier(full + n, 1), init_barrier(empty + n, 8 * Cluster);
      SW_UNROLL for (int n = 0; n < WORKS; ++n) init_barrier(work_full + n, 1), init_barrier(work_empty + n, 8 + EpilogueWarps);
      init_barrier(&sums_full, 256), init_barrier(&sums_empty, 32 * EpilogueWarps);
    }
    show_to_warpgroups();
    if constexpr (Cluster > 1) cluster_arrive(), cluster_wait();
    else sync_block();
  }

  // `bounds(batch, last)` gives the rows and terms of a batch, from those of the one before.
  // `load(box, to, barrier, work, term)` starts one box. Only alike batches can have a `split`.
  template <int Columns, int Depth, class Bounds, class Load>
  SW_FN void produce(int batches, int width, int blocks, Bounds bounds, Load load, Split split = {}) {
    const u32 rank = u32(block_index()) % Cluster, across = u32(width + Columns - 1) / Columns;
    const u32 worker = u32(block_index()) / Cluster, workers = u32(blocks) / Cluster;
    At at;
    Cursor<WORKS> slot;
    const auto down_of = [](const Work& all) { return u32(all.row_end - all.row + ROWS * Cluster - 1) / (ROWS * Cluster); };
    const auto placed = [&](Work work, u32 tile) {
      // Bands of 16 tiles' rows, so that a wave reads about as much of A as of B.
      constexpr u32 band = 16 / Cluster;
      const u32 first = tile / (band * across) * band, rest = tile - first * across;
      const u32 height = min(band, down_of(work) - first), column = rest / height;
      work.row += ((first + rest - column * height) * Cluster + rank) * ROWS;
      work.column = column * Columns;
      return work;
    };
    const auto run = [&](const Work& work) {
      post(work, slot);
      int term = 0;
      do {
        await_phase(empty + at.stage, at.parity ^ 1);
        expect_bytes(full + at.stage, stage_bytes);
        SW_UNROLL for (int box = 0; box < Boxes; ++box)
          if (Cluster == 1 || box < 2 || box % 2 == rank)
            load(box, shared_memory() + at.stage * stage_bytes + box * BOX, full + at.stage, work, work.first_term + term);
        arrive(full + at.stage);
        at.advance();
      } while ((term += Depth) < work.terms);
    };
    Work all{};
    // In a package, `split` is for the largest sizes of a class. Others may have a fuller last wave.
    const u32 each = split.tiles ? down_of(bounds(0, all)) * across : 0, total = each * batches;
    const u32 left = total % workers <= split.tiles ? total % workers : 0;
    u32 tile = worker;
    for (int batch = 0; batch < batches; ++batch) {
      all = bounds(batch, all);
      const u32 count = left ? min(each, total - left - min(batch * each, total - left)) : down_of(all) * across;
      for (; tile < count; tile += workers) run(placed(all, tile));
      tile -= count;
    }
    if (left) {
      const u32 helpers = workers - split.tiles * split.parts, is_helper = worker < helpers;
      const int others = split.others, part = is_helper ? others : split.parts - 1 - (worker - helpers) / split.tiles;
      const u32 start = !is_helper ? (worker - helpers) % split.tiles : others == split.parts ? worker : left;
      for (u32 n = start; n < left; n += is_helper ? helpers : left) {
        const u32 own = total - left + n;
        Work work = placed(bounds(own / each, all), own % each);
        const int end = part == others ? work.terms : min(work.terms, (split.first + part * split.each) * Depth);
        work.first_term = part ? (split.first + (part - 1) * split.each) * Depth : 0;
        work.terms = max(end - work.first_term, 0), work.split_tile = 1 + n * Cluster + rank, work.part = part;
        run(work);
      }
    }
    post({0, 0, 0, 0, 0, -1}, slot);
    // The other block's consumers still arrive at our barriers.
    for (int n = 0; Cluster > 1 && n < Stages; ++n, at.advance()) await_phase(empty + at.stage, at.parity ^ 1);
  }

  SW_FN void post(const Work& work, Cursor<WORKS>& slot) {
    await_phase(work_empty + slot.stage, slot.parity ^ 1);
    works[slot.stage] = work;
    arrive(work_full + slot.stage);
    slot.advance();
  }

  // By whole warps. After the last tile, the number of terms is negative.
  SW_FN Work next(u32 done) {
    await_phase(work_full + done % WORKS, done / WORKS % 2);
    Work work = works[done % WORKS];
    work.terms = shuffle(work.terms, 0);  // the compiler then knows that loops over it are uniform
    sync_warp();
    if (thread_index() % 32 == 0) arrive(work_empty + done % WORKS);
    return work;
  }

  SW_FN void release(int stage) {
    const int lane = thread_index() % 32;
    sync_warp();
    if constexpr (Cluster > 1) {
      if (lane < Cluster) arrive_in_block(empty + stage, lane);
    } else if (lane == 0) arrive(empty + stage);
  }

  // Where a group ends inside a stage, its last lines hold the next group's terms.
  SW_FN void clear_lines(int stage, int first) {
    for (int at = first * 128 + thread_index() % 256 * 16; at < BOX; at += 256 * 16)
      SW_UNROLL for (int box = 0; box < Boxes; ++box) *(Four*)(shared_memory() + stage * stage_bytes + box * BOX + at) = {};
    show_to_warpgroups();
    sync_named(1, 256);
  }
};

// An operand is `Turned` if its lines run along m or n, and not along k.
template <class A, class B, bool TurnedA, bool TurnedB> struct Operands {
  static constexpr int depth = 128 / sizeof(A);

  // One stage, into the sums of N columns from `column` on.
  template <int N, class Sum> static SW_FN void multiply(Sum* sums, const char* stage, int group, int column, u32 adds) {
    const u64 a = describe_swizzled(stage + group * BOX, TurnedA ? BOX : 16);
    const u64 b = describe_swizzled(stage + 2 * BOX + column * 128, TurnedB ? BOX : 16);
    begin_wgmma();
    SW_UNROLL for (int k = 0; k < 4; ++k)
      wgmma_tiles<A, B, N, TurnedA, TurnedB>(sums, moved(a, k * (TurnedA ? 2048 : 32)), moved(b, k * (TurnedB ? 2048 : 32)), adds | k);
    end_wgmma();
  }
};

// Into the sums of N columns from `First` on. Unless it `Adds`, they start from zero.
template <class O, bool Clears, int First, int N, bool Adds, class P, class Sum, int Count>
SW_FN void sum_tile(Sum (&sums)[Count], P& pipeline, typename P::At& at, int group, int terms) {
  // A wide tile frees each stage at once, since the other warpgroup's wgmmas cover the wait.
  constexpr int pending = N < 256;
  int term = 0, last = 0;
  SW_NO_UNROLL do {
    await_phase(pipeline.full + at.stage, at.parity);
    if (Clears && terms - term < O::depth) pipeline.clear_lines(at.stage, terms - term);
    O::template multiply<N>(sums + First / 2, shared_memory() + at.stage * P::stage_bytes, group, First, Adds | term);
    wait_for_wgmma_groups<pending>();
    if (term || !pending) pipeline.release(pending ? last : at.stage);
    last = at.stage, at.advance();
  } while ((term += O::depth) < terms);
  wait_for_wgmma_groups<0>();
  Gemms<Engine::WGMMA>::pin(sums);
  if (pending) pipeline.release(last);
}

// Tensor cores add float8 products in about 14 bits, so the sums of `Part` columns move into float32
// after each stage, or after each two if they are `Paired`. Meanwhile, the other warpgroup multiplies.
template <class O, int Part, bool Paired, class P, int Count>
SW_FN void sum_tile_promoted(f32 (&sums)[Count], P& pipeline, typename P::At& at, int group, int terms) {
  constexpr bool has_halves = Part == Count;
  // It takes the columns from `column` on. A stage is kept, unless these are its last ones.
  const auto run = [&](int column, bool is_first, bool is_last, bool takes_next) {
    f32 part[Part / 2];
    const auto stage = [&] { return shared_memory() + at.stage * P::stage_bytes; };
    if (is_first) await_phase(pipeline.full + at.stage, at.parity);
    O::template multiply<Part>(part, stage(), group, column, 0);
    if (takes_next) {
      const int last = at.stage;
      at.advance();
      await_phase(pipeline.full + at.stage, at.parity);
      O::template multiply<Part>(part, stage(), group, column, 1);
      wait_for_wgmma_groups<1>();
      pipeline.release(last);
    }
    wait_for_wgmma_groups<0>();
    Gemms<Engine::WGMMA>::pin(part);
    if (is_last) pipeline.release(at.stage), at.advance();
    SW_UNROLL for (int n = 0; n < Part / 2; ++n) sums[column / 2 + n] += part[n], pin_register(sums[column / 2 + n]);
  };
  SW_UNROLL for (int n = 0; n < Count; ++n) sums[n] = 0.0f;
  int left = max((terms + O::depth - 1) / O::depth, 1);
  if constexpr (Paired && has_halves) {
    // The half that ends one stage starts the next, so no stage is held for longer.
    run(0, true, false, false);
    SW_NO_UNROLL for (; left > 2; left -= 2) run(Part, false, false, true), run(0, false, false, true);
    if (left == 2) run(Part, false, false, true), run(0, false, true, false);
    else run(Part, false, true, false);
  } else {
    if constexpr (Paired) { SW_NO_UNROLL for (; left > 1; left -= 2) run(0, true, true, true); }
    SW_NO_UNROLL for (; left; --left) {
      run(0, true, !has_halves, false);
      if constexpr (has_halves) run(Part, false, true, false);
    }
  }
}

// The tile's results, row by row. The padding spreads a warp's stores over all banks.
template <class T, int Columns> struct Results {
  static constexpr int pitch = (Columns + 8) * sizeof(T);
  char* memory;

  SW_FN Pack<T, 8> read(int line, int place) const { return *(Pack<T, 8>*)(memory + line * pitch + place * sizeof(T)); }

  // A warp's 16 rows by 16 columns, in the order of wgmma's sums.
  SW_FN void write(int line, int place, const Compute<T> (&x)[8]) const {
    const int lane = thread_index() % 32;
    if constexpr (sizeof(T) == 2) {
      // With `place` added last, the compiler keeps no register for each store's address.
      store_matrices(memory + ((line + lane % 16) * pitch + lane / 16 * 16) + place * 2, pack<T, 8>(x).words);
    } else {
      SW_UNROLL for (int n = 0; n < 4; ++n)
        *(Two<T>*)(memory + (line + lane / 4 + n % 2 * 8) * pitch + (place + n / 2 * 8 + lane % 4 * 2) * 4) = {x[2 * n], x[2 * n + 1]};
    }
  }
};

// Stores halves at any address in aligned vectors, each of which starts with some of the thread
// before's. `Group` neighbouring threads hold one run of a row, and the first writes both its ends.
// `left` is how many elements the row has from `to` on. Every thread of the warp must call it.
template <int Group, class T> SW_FN void store_shifted(T* to, const Pack<T, 8>& own, int left) {
  const int lane = thread_index() % 32, shift = u64(to) / 2 % 8, skipped = 8 - shift;
  const bool is_first = lane % Group == 0;
  u32 words[9] = {};
  SW_UNROLL for (int n = 0; n < 4; ++n)
    words[n] = shuffle(own.words[n], is_first ? lane + Group - 1 : lane - 1), words[4 + n] = own.words[n];
  SW_UNROLL for (int step = 4; step; step /= 2)
    SW_UNROLL for (int n = 0; n < 4 + step && n + step < 9; ++n) words[n] = skipped & 2 * step ? words[n + step] : words[n];
  SW_UNROLL for (int n = 0; n < 4; ++n) words[n] = permute_bytes(words[n], words[n + 1], skipped % 2 ? 0x5432 : 0x3210);
  const bool is_whole = left >= skipped && !(is_first && shift);
  store_words<16>(to - shift, words, is_whole);
  if (is_whole) return;
  // L2 takes as long for a part of a sector as for all of it, so pairs stay together.
  SW_UNROLL for (int n = 0; n < 4; ++n) {
    const int low = 2 * n - shift + (is_first && 2 * n < shift ? 8 * Group : 0);
    const int high = 2 * n + 1 - shift + (is_first && 2 * n + 1 < shift ? 8 * Group : 0);
    const bool is_pair = high == low + 1 && high < left;
    const u32 second = words[n] >> 16;
    store_words<4>(to + low, words + n, is_pair);
    store_words<2>(to + low, words + n, !is_pair && low < left);
    store_words<2>(to + high, &second, !is_pair && high < left);
  }
}

}  // namespace sw::hopper
