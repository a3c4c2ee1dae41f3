// GEMMs with few rows, which the reading of their weights bounds. skinny.py gives the operands as
// functions, so weights are decoded in registers. Each is read once for a whole block of rows.

#define SW_UNROLL_ALL _Pragma("GCC unroll 24")

namespace sw {

using V = Vec<f32>;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int LINES = 6, DEEP = 8, WIDE = 3;  // for 32 registers
#else
constexpr int LINES = 3, DEEP = 6, WIDE = 2;
#endif
constexpr int ROWS = 4;           // of a tile, which has a vector of sums for each row and line
constexpr i64 STEPS = 512 / W;    // of a block of decoded lines, for the first cache
constexpr i64 BYTES_AHEAD = 2048;
constexpr i64 BLOCK = SW_BLOCK_ROWS, LARGE = SW_LARGE_BYTES / sizeof(V);

SW_FN i64 ceiling(i64 total, i64 unit) { return (total + unit - 1) / unit; }
SW_FN V only(V x, Full) { return x; }
SW_FN V only(V x, int count) { return where(first_lanes(count), x, V{}); }
SW_FN int lanes_from(i64 vector, i64 total) { return max<i64>(min<i64>(total - vector * W, W), 0); }

// A form of operands: how many numbers lie in a lane, and how their products are added. `along`
// makes a vector from consecutive ones of a line, and `across` from one of each consecutive line.
struct Singles {
  static constexpr int COUNT = 1;
  template <class F> static SW_FN V along(F part) { return part(0); }
  template <class F> static SW_FN V across(F part) { return part(0); }
  static SW_FN V add(V sum, V x, V y) {
#if defined(__AVX2__)
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.v) : "v"(x.v), "v"(y.v));
#elif defined(__aarch64__)
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum.v) : "w"(x.v), "w"(y.v));
#else
    sum.v += x.v * y.v;
#endif
    return sum;
  }
};

#if defined(__AVX512F__) && SW_LANES == 16
#define SW_HAS_PAIRS

// bfloat16 on AVX512-BF16, at twice the rate. As in eager, which uses it too, subnormals count as 0.
struct Pairs {
  static constexpr int COUNT = 2;
  SW_ORDER(Alternating, i / 2 + i % 2 * n / 2)

  template <class F> static SW_FN V along(F part) {
    V both;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both.v) : "v"(part(0).v), "v"(part(1).v));
    return both;
  }
  template <class F> static SW_FN V across(F part) {
    const auto both = (Pack<u16, 2 * W>)along(part).v;
    return {(Native<f32>)shuffle<Alternating<>>(both, both)};
  }
  static SW_FN V add(V sum, V x, V y) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.v) : "v"(x.v), "v"(y.v));
    return sum;
  }
  // Asked here, so that a package still runs on a processor without them.
  static bool exist() {
    static int answer;  // a virtual machine is slow to give it
    int known = __atomic_load_n(&answer, __ATOMIC_RELAXED);
    if (!known) {
      u32 a = 7, b, c = 1, d;
      asm("cpuid" : "+a"(a), "=b"(b), "+c"(c), "=d"(d));
      __atomic_store_n(&answer, known = a >> 5 & 1 ? 1 : -1, __ATOMIC_RELAXED);
    }
    return known > 0;
  }
};
#endif

// Lane i of the result is the sum of the lanes of x[i].
template <int K = W / 2> SW_FN V fold_each(V (&x)[W]) {
  SW_UNROLL for (int i = 0; i < K; ++i)
    x[i].v = shuffle<UpperRow<K>>(x[i].v, x[i + K].v) + shuffle<LowerRow<K>>(x[i].v, x[i + K].v);
  if constexpr (K > 1) return fold_each<K / 2>(x);
  else return x[0];
}

struct Range { i64 begin, count; };
struct Lines { i64 at[LINES]; };

// An operand's `value(line, vector, count)` is a vector of one of its lines, which are contiguous
// in memory. `address(line, vector)` is where most of its bytes come from. With `IsLoad`, that is all.
template <class Value, class Address, bool IsLoad, bool Rounds> struct Operand {
  Value value;
  Address address;

  // Pairs round to bfloat16 as they are made, so `value` leaves that to us.
  template <class Form, class Count> SW_FN V at(i64 line, i64 vector, Count count) const {
    const V x = only(value(line, vector, count), count);
    return Rounds && Form::COUNT == 1 ? round_to<bf16>(x) : x;
  }
  template <class Form> SW_FN V whole(i64 line, i64 step) const {
    if constexpr (IsLoad && Form::COUNT == 2) return load((const f32*)address(line, 2 * step), Full());
    const i64 first = step * Form::COUNT;
    return Form::along([&](int i) SW_INLINE { return at<Form>(line, first + i, Full()); });
  }
  template <class Form> SW_APART V edge(i64 line, i64 vector, i64 length) const {
    const int count = lanes_from(vector, length);
    return count ? at<Form>(line, vector, count) : V{};
  }
  template <class Form> SW_FN V last(i64 line, i64 step, i64 length) const {
    const i64 first = step * Form::COUNT;
    return Form::along([&](int i) SW_INLINE { return edge<Form>(line, first + i, length); });
  }
};
template <bool IsLoad, bool Rounds, class Value, class Address>
SW_FN Operand<Value, Address, IsLoad, Rounds> operand(Value value, Address address) {
  return {value, address};
}

// `IsVector` promises one row, so that there is less to build.
template <class Form, bool IsVector, class X, class Weights> struct Skinny {
  static constexpr i64 STEP = Form::COUNT * W;  // along k
  X x;
  Weights weights;
  f32* result;
  i64 n, k;
  V *sums, *packed;

  SW_APART void pack(V* to, i64 apart, i64 row, Range steps) const {
    const i64 whole = min(k / STEP - steps.begin, steps.count);
    for (i64 j = 0; j < whole; ++j) to[j * apart] = x.template whole<Form>(row, steps.begin + j);
    if (whole < steps.count) to[whole * apart] = x.template last<Form>(row, steps.begin + whole, k);
  }

  // Weights whose lines run along k: dot products, in tiles of rows by lines.

  // `line(s, j)` is the vector of line s at step j.
  template <int Rows, class Line>
  static SW_FN void tile(V* sums, bool is_first, const V* rows, i64 steps, Line line) {
    V total[Rows][LINES];
    SW_UNROLL_ALL for (int i = 0; i < Rows * LINES; ++i) total[i / LINES][i % LINES] = V{};
    if (!is_first)
      SW_UNROLL_ALL for (int i = 0; i < Rows * LINES; ++i) total[i / LINES][i % LINES] = sums[i];
    for (i64 j = 0; j < steps; ++j) {
      // The shorter side stays in registers, beside the sums, while the other passes through one.
      if constexpr (Rows > LINES) {
        V own[LINES];
        SW_UNROLL for (int s = 0; s < LINES; ++s) own[s] = line(s, j);
        SW_UNROLL for (int r = 0; r < Rows; ++r)
          SW_UNROLL for (int s = 0; s < LINES; ++s)
            total[r][s] = Form::add(total[r][s], rows[j * Rows + r], own[s]);
      } else {
        SW_UNROLL for (int s = 0; s < LINES; ++s) {
          const V own = line(s, j);
          SW_UNROLL for (int r = 0; r < Rows; ++r)
            total[r][s] = Form::add(total[r][s], rows[j * Rows + r], own);
        }
      }
    }
    SW_UNROLL_ALL for (int i = 0; i < Rows * LINES; ++i) sums[i] = total[i / LINES][i % LINES];
  }

  template <int Rows> SW_APART void only_tile(Range steps, Lines lines) const {
    const Weights own = weights;
    tile<Rows>(sums, true, packed, steps.count, [&](int s, i64 j) SW_INLINE {
      prefetch((const char*)own.address(lines.at[s], (steps.begin + j) * Form::COUNT) + BYTES_AHEAD);
      return own.template whole<Form>(lines.at[s], steps.begin + j);
    });
  }

  // The tiles of a block take turns at asking for the next one, so that memory is never idle.
  struct Ahead {
    const char* lines[LINES];
    i64 pace;  // in 16ths of a byte for each step
    SW_FN void ask(int s, i64 step) const { prefetch(lines[s] + (step * pace >> 4)); }
  };

  SW_APART void first_tile(
      bool is_first, const V* rows, Range steps, Lines lines, Ahead ahead, V* decoded) const {
    const Weights own = weights;
    tile<ROWS>(sums, is_first, rows, steps.count, [&](int s, i64 j) SW_INLINE {
      ahead.ask(s, j);
      return decoded[j * LINES + s] = own.template whole<Form>(lines.at[s], steps.begin + j);
    });
  }

  template <int Rows> static SW_APART void later_tile(
      V* sums, bool is_first, const V* rows, Range steps, Ahead ahead, const V* decoded) {
    tile<Rows>(sums, is_first, rows, steps.count, [&](int s, i64 j) SW_INLINE {
      ahead.ask(s, steps.begin + j);
      return decoded[j * LINES + s];
    });
  }

  static SW_FN i64 tile_rows(i64 row, i64 rows) {
    return IsVector || rows == 1 ? 1 : rows - row > 2 ? ROWS : 2;
  }

  // The first tile keeps what it decodes for the others.
  void multiply_blocks(i64 rows, Range chunk, i64 length, const Lines& lines, const Lines& next) const {
    V decoded[STEPS * LINES];
    Ahead ahead;
    ahead.pace = 16 * STEP * sizeof(*weights.address(0, 0)) / ceiling(rows, ROWS);
    const i64 each = ceiling(chunk.count, ceiling(chunk.count, STEPS));
    for (i64 at = 0; at < chunk.count; at += each) {
      const i64 steps = min(chunk.count - at, each), after = at + each < chunk.count ? at + each : 0;
      SW_UNROLL for (int s = 0; s < LINES; ++s) {
        const i64 line = (after ? lines : next).at[s];
        ahead.lines[s] = (const char*)weights.address(line, (chunk.begin + after) * Form::COUNT);
      }
      first_tile(!at, packed + at * ROWS, {chunk.begin + at, steps}, lines, ahead, decoded);
      for (i64 row = ROWS; row < rows; row += ROWS) {
        const i64 count = tile_rows(row, rows);
        (count == ROWS ? later_tile<ROWS> : later_tile<2>)(
            sums + row * LINES, !at, packed + row * length + at * count, {row / ROWS * steps, steps},
            ahead, decoded);
      }
    }
  }

  void multiply_lines(i64 rows, Range chunk, const Lines& lines, const Lines& next) const {
    const Range whole{chunk.begin, min(k / STEP - chunk.begin, chunk.count)};
    if (!whole.count) __builtin_memset(sums, 0, rows * LINES * sizeof(V));
    else if (IsVector || rows == 1) only_tile<1>(whole, lines);
    else if constexpr (!IsVector) {
      if (rows <= ROWS) rows == 2 ? only_tile<2>(whole, lines) : only_tile<ROWS>(whole, lines);
      else multiply_blocks(rows, whole, chunk.count, lines, next);
    }
    SW_ROLLED for (int s = 0; s < LINES && whole.count < chunk.count; ++s) {
      const V tail = weights.template last<Form>(lines.at[s], k / STEP, k);
      for (i64 row = 0; row < rows; ++row) {
        const i64 top = row / ROWS * ROWS, at = whole.count * tile_rows(top, rows) + row - top;
        sums[row * LINES + s] = Form::add(sums[row * LINES + s], packed[top * chunk.count + at], tail);
      }
    }
  }

  void deliver(Range rows, const Lines& lines, int count, bool is_first) const {
    for (i64 at = 0; at < rows.count * LINES; at += W) {
      V block[W];
      SW_UNROLL for (int i = 0; i < W; ++i) block[i] = sums[at + i];
      sums[at / W] = fold_each(block);
    }
    const f32* totals = (const f32*)sums;
    for (i64 row = rows.begin; row < rows.begin + rows.count; ++row, totals += LINES)
      for (int s = 0; s < count; ++s) {
        f32& to = result[row * n + lines.at[s]];
        to = is_first ? totals[s] : to + totals[s];
      }
  }

  void along_k(Range rows, Range columns) const {
    const i64 padded = ceiling(rows.count, ROWS) * ROWS, steps = ceiling(k, STEP);
    const i64 chunks = max<i64>(ceiling(steps, LARGE / padded), 1);
    const i64 groups = ceiling(columns.count, LINES);
    // A core reads memory faster at places that lie far apart. Many rows want their results together.
    const i64 apart = rows.count > ROWS ? 1 : groups, onward = rows.count > ROWS ? LINES : 1;
    for (i64 part = 0; part < chunks; ++part) {
      const i64 begin = SW_SHARE(steps, part, chunks);
      const Range chunk{begin, SW_SHARE(steps, part + 1, chunks) - begin};
      for (i64 row = 0; row < rows.count; row += ROWS)
        for (i64 count = tile_rows(row, rows.count), r = 0; r < count; ++r)
          pack(packed + row * chunk.count + r, count, rows.begin + min(row + r, rows.count - 1), chunk);
      for (i64 group = 0; group < groups; ++group) {
        Lines lines, next;
        int count = 0;
        SW_UNROLL for (int s = 0; s < LINES; ++s) {  // past the end, the last line repeats
          const i64 own = group * onward + s * apart;
          lines.at[s] = columns.begin + min(own, columns.count - 1);
          next.at[s] = columns.begin + min(own + onward, columns.count - 1);
          count += own < columns.count;
        }
        multiply_lines(rows.count, chunk, lines, next);
        deliver(rows, lines, count, part == 0);
      }
    }
  }

  // Weights whose lines run along n: a tile of them stays in registers while each row meets it.

  static constexpr i64 CHUNK = 2 * DEEP, PITCH = CHUNK + 1;  // vectors of a packed row

  template <bool IsEdge> SW_APART void add_strips(
      V* sums, i64 rows, const f32* numbers, i64 top, Range vectors) const {
    const Weights own = weights;
    for (i64 at = vectors.begin; at < vectors.begin + vectors.count; at += WIDE) {
      V tile[DEEP][WIDE];
      SW_UNROLL for (int d = 0; d < DEEP; ++d) {
        SW_UNROLL for (int v = 0; v < WIDE; ++v) {
          tile[d][v] = Form::across([&](int i) SW_INLINE {
            const i64 line = top + d * Form::COUNT + i;
            if constexpr (IsEdge) return own.template edge<Form>(line, at + v, line < k ? n : 0);
            if (v * W * sizeof(*own.address(0, 0)) % 64 == 0)
              prefetch(own.address(line + DEEP * Form::COUNT, at + v));
            return own.template at<Form>(line, at + v, Full());
          });
        }
      }
      for (i64 row = 0; row < rows; ++row, sums += WIDE) {
        V total[WIDE] = {};
        SW_UNROLL for (int d = 0; d < DEEP; ++d) {
          const V number = {(Native<f32>)splat<Vec<u32>>(((const u32*)numbers)[row * PITCH * W + d]).v};
          SW_UNROLL for (int v = 0; v < WIDE; ++v) total[v] = Form::add(total[v], number, tile[d][v]);
        }
        SW_UNROLL for (int v = 0; v < WIDE; ++v) sums[v].v += total[v].v;
      }
    }
  }

  void along_n(Range rows, Range columns) const {
    const i64 strips = ceiling(columns.count, WIDE * W);
    const i64 parts = ceiling(strips, LARGE / WIDE / rows.count);
    for (i64 part = 0; part < parts; ++part) {
      const i64 skipped = SW_SHARE(strips, part, parts), first = columns.begin / W + skipped * WIDE;
      const i64 count = (SW_SHARE(strips, part + 1, parts) - skipped) * WIDE;
      const i64 inner = min((n / W - first) / WIDE * WIDE, count);
      __builtin_memset(sums, 0, count * rows.count * sizeof(V));
      for (i64 top = 0; top < k; top += DEEP * Form::COUNT) {
        const i64 at = top % (CHUNK * STEP) / Form::COUNT, steps = min(ceiling(k - top, STEP), CHUNK);
        for (i64 row = 0; row < rows.count && !at; ++row) {
          for (i64 j = steps; j < CHUNK; ++j) packed[row * PITCH + j] = V{};
          pack(packed + row * PITCH, 1, rows.begin + row, {top / STEP, steps});
        }
        const f32* const numbers = (const f32*)packed + at;
        const i64 plain = top + DEEP * Form::COUNT <= k ? inner : 0;
        const Range edge{first + plain, count - plain};
        add_strips<false>(sums, rows.count, numbers, top, {first, plain});
        add_strips<true>(sums + plain * rows.count, rows.count, numbers, top, edge);
      }
      for (i64 row = 0; row < rows.count; ++row)
        for (i64 v = 0; v < count && (first + v) * W < n; ++v)
          store(result + (rows.begin + row) * n + (first + v) * W,
                sums[(v / WIDE * rows.count + row) * WIDE + v % WIDE], lanes_from(first + v, n));
    }
  }
};

// One task's even share of all the columns of all the blocks of rows.
template <class Form, bool AlongK, bool IsVector, class X, class Weights> SW_APART void multiply_as(
    X x, Weights weights, f32* result, i64 m, i64 n, i64 k, char* room, i64 task, i64 tasks) {
  constexpr i64 UNIT = AlongK ? LINES : WIDE * W;
  V *const small = (V*)room, *const large = (V*)(room + SW_SMALL_BYTES);
  static_assert(BLOCK * (2 * DEEP + 1) * sizeof(V) <= SW_SMALL_BYTES);
  const Skinny<Form, IsVector, X, Weights> gemm{
      x, weights, result, n, k, AlongK ? small : large, AlongK ? large : small};
  const i64 tiles = ceiling(m, ROWS), blocks = ceiling(m, BLOCK), units = ceiling(n, UNIT);
  const i64 end = SW_SHARE(blocks * units, task + 1, tasks);
  for (i64 at = SW_SHARE(blocks * units, task, tasks), count; at < end; at += count) {
    const i64 block = at / units, top = SW_SHARE(tiles, block, blocks) * ROWS, left = at % units * UNIT;
    count = min(units - at % units, end - at);
    const Range rows{top, min(SW_SHARE(tiles, block + 1, blocks) * ROWS, m) - top};
    const Range columns{left, min(count * UNIT, n - left)};
    if constexpr (AlongK) gemm.along_k(rows, columns);
    else gemm.along_n(rows, columns);
  }
}

template <bool AlongK, bool AreBfloats, bool IsVector, class... Arguments>
SW_FN void multiply(Arguments... arguments) {
#ifdef SW_HAS_PAIRS
  if constexpr (AreBfloats)
    if (Pairs::exist()) return multiply_as<Pairs, AlongK, IsVector>(arguments...);
#endif
  multiply_as<Singles, AlongK, IsVector>(arguments...);
}

}  // namespace sw
