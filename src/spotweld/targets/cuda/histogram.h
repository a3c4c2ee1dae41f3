namespace sw {

// A block's own copy of a small table, in shared memory. Neighbouring lanes add to different
// replicas of an element, which lie in different banks. If they add whole rows, they are `Apart`
// by that many elements.
template <class T, int Replicas, int Apart, int Threads> struct Histogram {
  T* bins;
  int size;

  // What a thread has summed for one element, since it last met another.
  struct Pending { int at = -1; T sum = 0; };

  // A sum that starts from -0 has the sign that its terms would give it.
  static SW_FN T nothing() { return is_float<T> ? T(-0.0) : T(0); }

  // Rows are swizzled, so that the lanes which share a replica miss each other's banks too.
  SW_FN T* replicas(u32 at) const {
    if constexpr (Apart * Replicas > 1) at ^= at / (Apart * Replicas) % (32 / Replicas);
    return bins + at * Replicas;
  }

  SW_FN void clear() const {
    for (int at = thread_index(); at < (size + 31) / 32 * 32 * Replicas; at += Threads) bins[at] = nothing();
  }

  SW_FN void deposit(const Pending& own) const {
    if (own.at >= 0) combine<Sum<T>>(replicas(own.at) + thread_index() % Replicas, own.sum, true);
  }

  SW_FN void add(Pending& own, int at, T x, bool wanted) const {
    if (!wanted) return;
    if (at != own.at) deposit(own);
    own = {at, at == own.at ? sw::add(own.sum, x) : x};
  }

  SW_FN void flush(T* table) const {
    for (u32 at = thread_index(); at < size; at += Threads) {
      T sum = nothing();
      SW_UNROLL for (int n = 0; n < Replicas; ++n) sum = sw::add(sum, replicas(at)[(n + at * Replicas / 32) % Replicas]);
      combine<Sum<T>>(table + at, sum, bitcast<Bits<T>>(sum) != bitcast<Bits<T>>(nothing()));
    }
  }
};

}  // namespace sw
