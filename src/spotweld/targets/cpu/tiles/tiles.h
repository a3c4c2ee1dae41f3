// The GEMMs of a tile kernel, and its online softmax.
//
// Vectors run along the rows, so a tile is `f32[columns][ROWS]`, and resident matrices and sums are
// `f32[width][ROWS]`. Both GEMMs then broadcast the streamed matrix, which needs no transpose, and
// softmax needs no shuffle. A few rows would leave most lanes idle, so for those the GEMMs run along
// the width, and resident matrices and sums are `f32[rows][pitch]`.

namespace sw {

constexpr int ROWS = SW_TILE_ROWS;
constexpr int LANES = SW_VECTOR_BYTES / 4;  // the GEMMs', which wide scalar values do not halve
constexpr int PANEL = LANES == 16 ? 4 : 2;  // vectors, whose sums for six lines fill the registers
using Wide = Pack<f32, LANES>;

SW_FN bool are_few(int rows) { return rows <= LANES / 4; }

// An odd number of cache lines, so that a matrix's lines fall in different sets. As in plan.py.
constexpr int pitch_of(int width) { return ((width + 15) / 16 | 1) * 16; }

template <int Width, class F> SW_FN void along_width(F step) {
  for (int at = 0; at + W <= Width; at += W) step(at, Full());
  if constexpr (Width % W) step(Width / W * W, Width % W);
}

template <int Width, class T> SW_APART void copy_lines(f32* to, const T* from, i64 step, int count) {
  for (int line = 0; line < count; ++line, to += pitch_of(Width), from += step) {
    along_width<Width>([&](int at, auto lanes) SW_INLINE {
      prefetch(from + at + 8 * step);
      store(to + at, load(from + at, lanes), Full());
    });
  }
}

template <int Width, class T> SW_FN void load_resident(f32* to, const T* from, i64 step, int rows) {
  if (are_few(rows)) copy_lines<Width>(to, from, step, rows);
  else stage_transposed((Floats*)to, ROWS / W, from, step, Width, rows);
}

// The lines of one visit. For many rows, they are first copied as float32.
template <int Width, class T> struct Streamed {
  const T* first;
  i64 step;
  f32* copy;
};
template <int Width, class T>
SW_FN Streamed<Width, T> load_streamed(f32* to, const T* from, i64 step, int rows, int columns) {
  if (!are_few(rows)) copy_lines<Width>(to, from, step, columns);
  return {from, step, to};
}

// Kernels are built without contraction, which only the GEMMs may use.
#ifdef __clang__
#define SW_CONTRACTED
#define SW_CONTRACT _Pragma("clang fp contract(fast)")
#else
#define SW_CONTRACTED __attribute__((optimize("fp-contract=fast")))
#define SW_CONTRACT
#endif

// `c[line] = c[line] * factors + sum(a[line * Across + k * Along] * b[k])`. Without factors, it sets c.
template <int Lines, int Vectors, int Across, int Along> SW_APART SW_CONTRACTED
void multiply_panel(Wide* c, const f32* a, const Wide* b, int depth, const Wide* factors) {
  SW_CONTRACT
  constexpr int pitch = ROWS / LANES;
  Wide total[Lines][Vectors] = {};
  _Pragma("GCC unroll 2") for (int k = 0; k < depth; ++k, a += Along, b += pitch)
    SW_UNROLL for (int line = 0; line < Lines; ++line)
      SW_UNROLL for (int v = 0; v < Vectors; ++v) total[line][v] += b[v] * a[line * Across];
  if (factors)
    SW_UNROLL for (int line = 0; line < Lines; ++line)
      SW_UNROLL for (int v = 0; v < Vectors; ++v) total[line][v] += c[line * pitch + v] * factors[v];
  SW_UNROLL for (int line = 0; line < Lines; ++line)
    SW_UNROLL for (int v = 0; v < Vectors; ++v) c[line * pitch + v] = total[line][v];
}

template <int Vectors, int Across, int Along>
SW_FN void multiply_lines(f32* c, const f32* a, const f32* b, int lines, int depth, const f32* factors) {
  while (lines > 0) {
    const int now = lines >= 6 && lines != 8 ? 6 : lines >= 4 ? 4 : 1;
    const auto panel = now == 6   ? multiply_panel<6, Vectors, Across, Along>
                       : now == 4 ? multiply_panel<4, Vectors, Across, Along>
                                  : multiply_panel<1, Vectors, Across, Along>;
    panel((Wide*)c, a, (const Wide*)b, depth, (const Wide*)factors);
    lines -= now, c += now * ROWS, a += now * Across;
  }
}

template <int Across, int Along> SW_APART void multiply(
    f32* c, const f32* a, const f32* b, int rows, int lines, int depth, const f32* factors) {
  for (int row = 0; row < rows;) {
    const f32* const own = factors ? factors + row : nullptr;
    const bool is_whole = rows - row > (PANEL - 1) * LANES;
    if (is_whole) multiply_lines<PANEL, Across, Along>(c + row, a, b + row, lines, depth, own);
    else multiply_lines<1, Across, Along>(c + row, a, b + row, lines, depth, own);
    row += is_whole ? PANEL * LANES : LANES;
  }
}

SW_ORDER(Opposite, i ^ K)
template <int K = W / 2> SW_FN Floats sum_in_each_lane(Floats x) {
  if constexpr (K == 0) return x;
  else return sum_in_each_lane<K / 2>({x.v + shuffle<Opposite<K>>(x.v, x.v)});
}

template <int Width, class T> SW_APART
void product(f32* tile, const f32* resident, const Streamed<Width, T>& x, int rows, int columns) {
  if (!are_few(rows))
    return multiply<pitch_of(Width), 1>(tile, x.copy, resident, rows, columns, Width, nullptr);
  for (int column = 0; column < columns; ++column, tile += ROWS) {
    const T* const line = x.first + column * x.step;
    for (int row = 0; row < rows; ++row) {
      Floats total{};
      along_width<Width>([&](int at, auto lanes) SW_INLINE {
        const Floats own = load(resident + row * pitch_of(Width) + at, Full());
        prefetch(line + at + 8 * x.step);
        total = multiply_add(load(line + at, lanes), own, total);
      });
      store(tile + row, sum_in_each_lane(total), Full());  // later rows overwrite the other lanes
    }
  }
}

template <int Width> SW_FN void clear_sums(f32* sums, int rows) {
  __builtin_memset(sums, 0, sizeof(f32) * (are_few(rows) ? rows * pitch_of(Width) : Width * ROWS));
}

// Each visit is summed on its own, which keeps long sums accurate.
template <int Width, class T> SW_APART void accumulate(
    f32* sums, const f32* weights, const Streamed<Width, T>& x, int rows, int columns,
    const f32* factors) {
  if (!are_few(rows))
    return multiply<1, pitch_of(Width)>(sums, x.copy, weights, rows, Width, columns, factors);
  for (int row = 0; row < rows; ++row, sums += pitch_of(Width)) {
    Floats total[(Width + W - 1) / W] = {};
    for (int column = 0; column < columns; ++column) {
      const Floats weight = all(weights[column * ROWS + row]);
      const T* const line = x.first + column * x.step;
      along_width<Width>([&](int at, auto lanes) SW_INLINE {
        prefetch(line + at + 8 * x.step);
        total[at / W] = multiply_add(load(line + at, lanes), weight, total[at / W]);
      });
    }
    for (int at = 0; at < Width; at += W)
      store(sums + at, multiply_add(load(sums + at, Full()), all(factors[row]), total[at / W]), Full());
  }
}

// The sums as `f32[rows][pitch]`, for which they may need `room`.
template <int Width> SW_FN const f32* sums_by_row(f32* room, const f32* sums, int rows) {
  if (are_few(rows)) return sums;
  stage_transposed((Floats*)room, pitch_of(Width) / W, sums, ROWS, rows, Width);
  return room;
}

// Adds a tile to a table whose rows lie `step` apart.
SW_APART inline void add_tile(f32* table, i64 step, const f32* tile, int rows, int columns) {
  Floats part[ROWS];
  for (int column = 0; column < columns; column += W) {
    const int count = min(columns - column, W);
    stage_transposed(part, 1, tile + column * ROWS, ROWS, rows, count);
    f32* to = table + column;
    for (int row = 0; row < rows; ++row, to += step) store(to, add(load(to, count), part[row]), count);
  }
}

// One value for each row of a tile.
template <class T> struct alignas(64) PerRow {
  Vec<T> vectors[ROWS / W];
  SW_FN Vec<T>& operator[](int k) { return vectors[k]; }
  SW_FN Lane<T>* lanes() { return (Lane<T>*)vectors; }
  SW_FN void fill(T x) { for (Vec<T>& each : vectors) each = splat<Vec<T>>(x); }
};

// 2^x for x <= 0. It is zero where it would be subnormal, which is slow on some processors.
SW_FN Floats decay(Floats x) { return small_exp2(at_least(x, -127)); }

struct OnlineSoftmax {
  PerRow<f32> top, next, base;  // the maximum before this visit, and with it; what terms are below

  SW_FN OnlineSoftmax() { top.fill(Limits<f32>::lowest()), next = top; }
  SW_FN void see(int k, Floats x) { next[k] = max(x, next[k]); }
  // Gives the factor by which earlier sums shrink.
  SW_FN Floats advance(int k, f32 rate) {
    base[k] = {next[k].v == Limits<f32>::lowest() ? Pack<f32>{} : next[k].v};
    const Floats factor = term(k, top[k], rate);
    top[k] = next[k];
    return factor;
  }
  SW_FN Floats term(int k, Floats x, f32 rate) { return decay({(x.v - base[k].v) * rate}); }
};

// Adds the workers' copies of a table to it, in a fixed order.
SW_FN void add_copies(f32* table, const f32* copies, i64 apart, i64 count, i64 begin, i64 end) {
  for (i64 copy = 0; copy < count; ++copy, copies += apart) {
    for (i64 at = begin; at < end; at += W) {
      const int lanes = int(min<i64>(end - at, W));
      store(table + at, add(load(table + at, lanes), load(copies + at, lanes)), lanes);
    }
  }
}

}  // namespace sw
