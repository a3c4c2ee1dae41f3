// float32 GEMMs of the form `a @ w.T`, as in a linear layer. One operand is packed into panels of
// vectors, a block at a time, and the other is read where it is. So weights need no copy at all.

namespace sw {

using V = Vec<f32>;
constexpr int VECTORS = W == 16 ? 4 : 2, LINES = 6;  // a tile, whose sums fill the registers
constexpr i64 PANEL = VECTORS * W;
constexpr i64 BLOCK = 128, DEPTH = 512;  // packed lines and their length, for the second cache
constexpr i64 GROUP = 48;                // lines whose sums leave together: whole tiles and vectors
constexpr i64 CACHE_LINE = 16;
constexpr int FEW_ROWS = 8, STREAMS = 4;

// The rows of `a` or of `w`.
struct Lines {
  const f32* data;
  i64 count, apart, apart_in_result;
};

struct Gemm {
  void (*parallel)(void (*)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*team_size)();
  Lines packed, direct;
  i64 depth, threads;
  f32* result;
  const f32* bias;  // along the result's rows
};

struct Workspace {
  V panels[BLOCK / PANEL][DEPTH + 1][VECTORS];
  V sums[GROUP][BLOCK / W];
};

struct Range { i64 begin, count; };
SW_FN i64 ceiling(i64 total, i64 unit) { return (total + unit - 1) / unit; }

static Range share(i64 total, i64 unit, i64 part, i64 parts) {
  const i64 units = ceiling(total, unit), begin = SW_SHARE(units, part, parts) * unit;
  return {begin, min(SW_SHARE(units, part + 1, parts) * unit, total) - begin};
}

static void pack(Workspace& room, const Lines& x, Range lines, Range depth) {
  for (i64 line = 0; line < lines.count; line += PANEL)
    stage_transposed(
        room.panels[line / PANEL][0], VECTORS, x.data + (lines.begin + line) * x.apart + depth.begin,
        x.apart, depth.count, min(lines.count - line, PANEL));
}

template <int Vectors> SW_APART void multiply_tile(
    V* sums, const V* panel, const f32* const (&lines)[LINES], i64 depth, const f32* ahead) {
  Native<f32> total[LINES][Vectors] = {};
  const auto step = [&](i64 k) SW_INLINE {
    SW_UNROLL for (int line = 0; line < LINES; ++line) {
      const f32 number = lines[line][k];
      SW_UNROLL for (int v = 0; v < Vectors; ++v) total[line][v] += panel[k * VECTORS + v].v * number;
    }
  };
  i64 k = 0;
  for (; k + 4 <= depth; k += 4) {
    prefetch(ahead + k);
    SW_UNROLL for (int i = 0; i < 4; ++i) step(k + i);
  }
  SW_ROLLED for (; k < depth; ++k) step(k);
  SW_UNROLL for (int line = 0; line < LINES; ++line)
    SW_UNROLL for (int v = 0; v < Vectors; ++v) sums[line * (BLOCK / W) + v].v = total[line][v];
}

// Asks for a group's part of the result, a few rows at a time, so that `deliver` need not wait.
struct Destination {
  const f32* row;
  i64 apart, rows, columns;

  void prefetch_rows(i64 count) {
    for (; count > 0 && rows > 0; --count, --rows, row += apart)
      for (i64 at = 0; at < columns + CACHE_LINE - 1; at += CACHE_LINE) prefetch(row + at);
  }
};

static Destination destination(const Gemm& p, Range packed, Range direct) {
  const i64 x = p.packed.apart_in_result, y = p.direct.apart_in_result;
  const f32* const first = p.result + packed.begin * x + direct.begin * y;
  if (x == 1) return {first, y, direct.count, packed.count};
  return {first, x, packed.count, direct.count};
}

static void multiply_group(
    Workspace& room, const Lines& y, i64 packed, Range lines, Range depth, Destination result) {
  const i64 rows_each = ceiling(result.rows, ceiling(lines.count, LINES) * ceiling(packed, PANEL));
  for (i64 first = 0; first < lines.count; first += LINES) {
    const f32* strip[LINES];
    for (i64 line = 0; line < LINES; ++line) {
      const i64 own = min(line, lines.count - 1 - first);  // past the end, the last one repeats
      strip[line] = y.data + (lines.begin + first + own) * y.apart + depth.begin;
    }
    for (i64 panel = 0; panel * PANEL < packed; ++panel) {
      // While one strip meets each panel, the lines of the next arrive.
      const f32* const ahead = strip[panel % LINES] + LINES * y.apart;
      const i64 vectors = ceiling(packed - panel * PANEL, W);
      const auto tile = vectors >= VECTORS ? multiply_tile<VECTORS>
                        : vectors > 1      ? multiply_tile<VECTORS - 1> : multiply_tile<1>;
      result.prefetch_rows(rows_each);
      tile(room.sums[first] + panel * VECTORS, room.panels[panel][0], strip, depth.count, ahead);
    }
  }
}

// Adds a group's sums to the result, or for the first part of the depth to the bias.
static void deliver(const Gemm& p, Workspace& room, Range packed, Range direct, bool is_first) {
  const auto put = [&](i64 row, i64 column, V sum, i64 left) SW_INLINE {
    f32* const to = p.result + row + column;
    const f32* const before = !is_first ? to : p.bias ? p.bias + column : nullptr;
    if (left >= W) store(to, before ? V{sum.v + load(before, Full()).v} : sum, Full());
    else store(to, before ? V{sum.v + load(before, int(left)).v} : sum, int(left));
  };
  if (p.packed.apart_in_result == 1) {
    for (i64 line = 0; line < direct.count; ++line)
      for (i64 at = 0; at < packed.count; at += W)
        put((direct.begin + line) * p.direct.apart_in_result, packed.begin + at,
            room.sums[line][at / W], packed.count - at);
    return;
  }
  for (i64 at = 0; at < packed.count; at += W) {
    for (i64 line = 0; line < direct.count; line += W) {
      V block[W];
      SW_UNROLL for (int i = 0; i < W; ++i) block[i] = room.sums[line + i][at / W];
      transpose<W / 2>(block);
      if (packed.count - at >= W && direct.count - line >= W && !(is_first && p.bias)) {
        const i64 apart = p.packed.apart_in_result;
        f32* to = p.result + (packed.begin + at) * apart + direct.begin + line;
        SW_UNROLL for (int i = 0; i < W; ++i, to += apart)
          store(to, is_first ? block[i] : V{block[i].v + load(to, Full()).v}, Full());
        continue;
      }
      SW_ROLLED for (int i = 0; i < min<i64>(packed.count - at, W); ++i)
        put((packed.begin + at + i) * p.packed.apart_in_result, direct.begin + line, block[i],
            direct.count - line);
    }
  }
}

template <int Rows> SW_APART void multiply_lines(const Gemm& p, i64 row, const i64* columns) {
  Native<f32> total[Rows][STREAMS] = {};
  const auto step = [&](i64 k, auto count) SW_INLINE {
    SW_UNROLL for (int s = 0; s < STREAMS; ++s) {
      const V weights = load(p.direct.data + columns[s] * p.direct.apart + k, count);
      SW_UNROLL for (int r = 0; r < Rows; ++r)
        total[r][s] += weights.v * load(p.packed.data + (row + r) * p.packed.apart + k, count).v;
    }
  };
  i64 k = 0;
  for (; k + W <= p.depth; k += W) step(k, Full());
  if (k < p.depth) step(k, int(p.depth - k));
  SW_UNROLL for (int r = 0; r < Rows; ++r) {
    SW_UNROLL for (int s = 0; s < STREAMS; ++s) {
      f32 sum = p.bias ? p.bias[columns[s]] : 0;
      SW_UNROLL for (int lane = 0; lane < W; ++lane) sum += total[r][s][lane];
      p.result[(row + r) * p.packed.apart_in_result + columns[s]] = sum;
    }
  }
}

// Memory bounds this, and a core reads it faster at several places that lie far apart.
static void multiply_few_rows(const Gemm& p, i64 task) {
  const Range own = share(p.direct.count, CACHE_LINE, task, p.threads);
  const i64 length = ceiling(own.count, STREAMS);
  for (i64 at = 0; at < length; ++at) {
    i64 columns[STREAMS], row = 0;
    for (int s = 0; s < STREAMS; ++s) columns[s] = own.begin + min(s * length + at, own.count - 1);
    for (; row + 2 <= p.packed.count; row += 2) multiply_lines<2>(p, row, columns);
    if (row < p.packed.count) multiply_lines<1>(p, row, columns);
  }
}

// In cycles for each unit of depth, when the packed lines are shared among `parts` of the threads.
static double cost(const Lines& packed, const Lines& direct, i64 parts, i64 threads) {
  const double x = share(packed.count, W, 0, parts).count;
  const double y = share(direct.count, CACHE_LINE, 0, threads / parts).count;
  const double padded = ceiling(x, W) * W, turning = packed.apart_in_result == 1 ? 0.3 : 1.0;
  return padded * y / (2 * W) + 1.2 * x + 0.1 * ceiling(x, BLOCK) * y + x * y * turning / DEPTH;
}

struct Call {
  Gemm gemm;
  i64 parts;
  bool has_few_rows, lacks_memory;
};

static void work(Call& call, i64 thread, i64 team) {
  const Gemm& p = call.gemm;
  if (call.has_few_rows) {
    for (i64 task = thread; task < p.threads; task += team) multiply_few_rows(p, task);
    return;
  }
  char* const memory = (char*)__builtin_malloc(sizeof(Workspace) + 63);
  if (!memory) return __atomic_store_n(&call.lacks_memory, true, __ATOMIC_RELAXED);
  Workspace& room = *(Workspace*)((u64(memory) + 63) / 64 * 64);
  for (i64 task = thread; task < p.threads; task += team) {
    const Range x = share(p.packed.count, W, task % call.parts, call.parts);
    const Range y = share(p.direct.count, CACHE_LINE, task / call.parts, p.threads / call.parts);
    const i64 blocks = y.count > 0 ? ceiling(x.count, BLOCK) : 0, layers = ceiling(p.depth, DEPTH);
    for (i64 block = 0; block < blocks; ++block) {
      const Range packed{x.begin + block * BLOCK, min(x.count - block * BLOCK, BLOCK)};
      for (i64 layer = 0; layer < layers; ++layer) {
        const Range depth = share(p.depth, CACHE_LINE, layer, layers);
        pack(room, p.packed, packed, depth);
        for (i64 line = 0; line < y.count; line += GROUP) {
          const Range direct{y.begin + line, min(y.count - line, GROUP)};
          multiply_group(room, p.direct, packed.count, direct, depth, destination(p, packed, direct));
          deliver(p, room, packed, direct, layer == 0);
        }
      }
    }
  }
  __builtin_free(memory);
}

static void work_in_team(void* data) {
  Call& call = *(Call*)data;
  work(call, call.gemm.thread_number(), call.gemm.team_size());
}

}  // namespace sw

// `a` is given as the packed operand. Returns whether it ran out of memory.
extern "C" int multiply(const sw::Gemm* given) {
  sw::Call call{*given, 1, given->packed.count < sw::FEW_ROWS, false};
  double least = __builtin_inf();
  for (i64 parts = 1; parts <= given->threads && !call.has_few_rows; ++parts) {
    for (int swaps = 0; swaps < 2 && given->threads % parts == 0; ++swaps) {
      const sw::Lines& packed = swaps ? given->direct : given->packed;
      const sw::Lines& direct = swaps ? given->packed : given->direct;
      if (const double cycles = sw::cost(packed, direct, parts, given->threads); cycles < least)
        least = cycles, call.parts = parts, call.gemm.packed = packed, call.gemm.direct = direct;
    }
  }
  if (given->threads > 1) given->parallel(sw::work_in_team, &call, given->threads, 0);
  else sw::work(call, 0, 1);
  return call.lacks_memory;
}
