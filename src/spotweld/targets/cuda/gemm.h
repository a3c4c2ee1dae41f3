// Tiles of a GEMM: its operands in shared memory, and its accumulators in registers.

namespace sw {

// A ring of tiles of an operand. With Across, its lines and not its columns are summed over.
// Lines are cut into panels of 128 bytes whose vectors are swizzled. Shorter lines are padded.
template <class T, int Lines, int Width, bool Across, bool Swizzled> struct Stages {
  static constexpr bool across = Across;
  static constexpr int depth = Across ? Lines : Width, panel_bytes = Lines * 128;
  using Half = T;
  char* memory;

  SW_FN Pack<T, 8>* at(int stage, int line, int column) const {
    const int vector = Swizzled
        ? (stage * (Width / 64) + column / 64) * Lines * 8 + line * 8 + (column / 8 % 8 ^ line % 8)
        : (stage * Lines + line) * (Width / 8 + 1) + column / 8;
    return (Pack<T, 8>*)memory + vector;
  }
  // 16 by 16 elements, spread over a warp as `multiply` takes its left operand.
  SW_FN void fragment(u32 (&words)[4], int stage, int side, int k) const {
    const u32 lane = thread_index() % 32u;
    if constexpr (Across) load_matrices<true>(words, at(stage, k + lane / 16 * 8 + lane % 8, side + (lane & 8)));
    else load_matrices<false>(words, at(stage, side + lane % 16, k + lane / 16 * 8));
  }
  // How a warpgroup finds 16 steps of the sum, from a multiple of 64 on the other side.
  SW_FN u64 descriptor(int stage, int side, int k) const {
    const char* start = Across ? (char*)at(stage, k, side) : (char*)at(stage, side, 0) + 2 * k;
    return describe_swizzled(start, Across ? panel_bytes : 16);
  }
};

// A warp's part of the result, in blocks of 16 by 8.
template <int Rows, int Columns> struct Sums {
  f32 blocks[Rows / 16][Columns / 8][4];

  template <class A, class B> SW_FN void add(A a, B b, int stage, int y, int x, int k) {
    u32 left[Rows / 16][4], right[Columns / 16][4];
    SW_UNROLL for (int i = 0; i < Rows / 16; ++i) a.fragment(left[i], stage, y + 16 * i, k);
    SW_UNROLL for (int j = 0; j < Columns / 16; ++j) b.fragment(right[j], stage, x + 16 * j, k);
    SW_UNROLL for (int i = 0; i < Rows / 16; ++i) {
      SW_UNROLL for (int j = 0; j < Columns / 8; ++j)
        multiply<typename A::Half>(blocks[i][j], left[i], right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
    }
  }

  // With wgmma, a warpgroup takes a whole stage, in the background until `finish`.
  template <class A, class B> SW_FN void start(A a, B b, int stage, int y) {
    pin();
    begin_wgmma();
    SW_UNROLL for (int k = 0; k < A::depth; k += 16) {
      SW_UNROLL for (int x = 0; x < Columns; x += 128)
        multiply_in_warpgroup<typename A::Half, A::across, B::across>(
            blocks[0][x / 8], a.descriptor(stage, y / 64 * 64, k), b.descriptor(stage, x, k));
    }
    end_wgmma();
  }
  SW_FN void finish() { wait_for_wgmma(), pin(); }
  SW_FN void pin() {
    SW_UNROLL for (int n = 0; n < Columns / 2; ++n) pin_register(blocks[0][n / 4][n % 4]);
  }

  SW_FN void save(f32* corner, int pitch) const {
    struct alignas(8) Pair { f32 low, high; };
    const int lane = thread_index() % 32u;
    SW_UNROLL for (int i = 0; i < Rows / 8; ++i) {
      SW_UNROLL for (int j = 0; j < Columns / 8; ++j) {
        const f32* const own = blocks[i / 2][j] + i % 2 * 2;
        *(Pair*)(corner + (8 * i + lane / 4) * pitch + 8 * j + lane % 4 * 2) = {own[0], own[1]};
      }
    }
  }
};

// Warps that took turns along the sum have each left a layer.
template <int Layers, int Size> SW_FN f32 layered(const f32* first) {
  f32 total = *first;
  SW_UNROLL for (int layer = 1; layer < Layers; ++layer) total += first[layer * Size];
  return total;
}

}  // namespace sw
