// The Philox stream of scalar.h, for consecutive positions.

namespace sw {

SW_ORDER(Interleave, i / 2 + K * n / 2 + i % 2 * n)

// Makes several vectors' worth at a time: a block gives four positions, and its rounds are a chain
// of multiplications that only other blocks can overlap.
class RandomStream {
  static constexpr int lanes = SW_VECTOR_BYTES / 8, groups = 4, capacity = 4 * lanes * groups;
  using Words = Pack<u64, lanes>;  // one in the low half of each lane, with stray bits above

  Words made[2 * groups];
  i64 seed = 0, first = Limits<i64>::lowest();

  SW_APART void refill(i64 new_seed, i64 position) {
    seed = new_seed;
    first = position & ~3;
    Words a[groups], b[groups], c[groups] = {}, d[groups] = {}, counter;
    SW_UNROLL for (int lane = 0; lane < lanes; ++lane) counter[lane] = lane;
    SW_UNROLL for (int g = 0; g < groups; ++g) {
      a[g] = counter + ((u64(first) >> 2) + g * lanes);
      b[g] = a[g] >> 32;
    }
    Words key0 = Words{} + u64(seed), key1 = key0 >> 32;
    SW_ROLLED for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
      SW_UNROLL for (int g = 0; g < groups; ++g) {
        const Words one = multiply_low_halves(a[g], Words{} + 0xD2511F53);
        const Words two = multiply_low_halves(c[g], Words{} + 0xCD9E8D57);
        a[g] = two >> 32 ^ b[g] ^ key0;
        c[g] = one >> 32 ^ d[g] ^ key1;
        b[g] = two;
        d[g] = one;
      }
    }
    SW_UNROLL for (int g = 0; g < groups; ++g) {
      const Words low = (a[g] & 0xffffffff) | b[g] << 32, high = (c[g] & 0xffffffff) | d[g] << 32;
      made[2 * g] = shuffle<Interleave<0>>(low, high);
      made[2 * g + 1] = shuffle<Interleave<1>>(low, high);
    }
  }

 public:
  SW_FN Vec<i32> at(i64 wanted_seed, i64 position) {
    if (wanted_seed != seed || u64(position - first) > capacity - W) refill(wanted_seed, position);
    return load((const i32*)made + (position - first), Full());
  }
};

}  // namespace sw
