namespace sw {

// An element's bits, as an unsigned number in the order of the sort. The two zeros are equal.
template <class T, bool Descending> SW_FN Bits<T> ordered(Bits<T> x) {
  using U = Bits<T>;
  constexpr U sign = U(1) << (8 * sizeof(T) - 1);
  if constexpr (is_float<T>) x = x > sign ? U(~x) : U(x | sign);
  else if constexpr (T(-1) < T(0)) x ^= sign;
  return Descending ? U(~x) : x;
}

}  // namespace sw
