// Further functions on float vectors, built on math.h or doubles.h. docs/cpu.md gives their bounds.

namespace sw {

template <class T> constexpr T by_type(f32 narrow, f64 wide) { return same<T, f32> ? narrow : T(wide); }
template <class T> constexpr T ln2 = T(0.6931471805599453);

template <class T> SW_FN Vec<T> tan(Vec<T> x) { return div(sin(x), cos(x)); }

// From 20 on, both are e^x / 2, which is made from its root so that it overflows no sooner.
template <class T> SW_FN Vec<T> cosh(Vec<T> x) {
  const Pack<T> size = abs(x).v, e = exp(Vec<T>{size < 20 ? size : size / 2}).v;
  return {size < 20 ? e / 2 + T(0.5) / e : e / 2 * e};
}
template <class T> SW_FN Vec<T> sinh(Vec<T> x) {
  const Pack<T> size = abs(x).v, half = half_expm1(at_most(abs(x), 20)).v;
  const Pack<T> near = size < by_type<T>(0x1p-12f, 0x1p-27) ? size : half + half / (2 * half + 1);
  return copysign(Vec<T>{size < 20 ? near : cosh(x).v}, x);
}

// Where squares might overflow, both are ln 2x.
template <class T> SW_FN Vec<T> log1p_unless_huge(Pack<T> size, Pack<T> near) {
  const Pack<T> result = log1p(Vec<T>{size < T(0x1p60) ? near : size}).v;
  return {size < T(0x1p60) ? result : result + ln2<T>};
}
template <class T> SW_FN Vec<T> asinh(Vec<T> x) {
  const Pack<T> size = abs(x).v, square = size * size;
  return copysign(log1p_unless_huge<T>(size, size + square / (1 + sqrt(Vec<T>{1 + square}).v)), x);
}
template <class T> SW_FN Vec<T> acosh(Vec<T> x) {
  const Vec<T> result = log1p_unless_huge<T>(x.v, x.v - 1 + sqrt(Vec<T>{(x.v - 1) * (x.v + 1)}).v);
  return {x.v < 1 ? Pack<T>{} + Limits<T>::nan() : result.v};
}
template <class T> SW_FN Vec<T> atanh(Vec<T> x) {
  const Pack<T> size = abs(x).v;
  return copysign(Vec<T>{log1p(Vec<T>{2 * size / (1 - size)}).v / 2}, x);
}

// atan(z) = z + z^3 * curve, for z up to 1.
template <class T> SW_FN Vec<T> atan_curve(Vec<T> square) {
  if constexpr (same<T, f32>)
    return polynomial(
        square, -0.33333153f, 0.19993773f, -0.14211056f, 0.10666003f, -0.07552211f, 0.043211818f,
        -0.0163679f, 0.0029206842f);
  else
    return polynomial(
        square, -0.33333333333333093, 0.1999999999995537, -0.14285714282793807, 0.11111111013329397,
        -0.0909090711299127, 0.07692281111407515, -0.06666414381556843, 0.058805889356185866,
        -0.05253789721471049, 0.04723240612903686, -0.042215820732941466, 0.03669080857135872,
        -0.029981326418158306, 0.022080009880509163, -0.013990208349797018, 0.007260016263066228,
        -0.002917641940816401, 0.0008428908096371135, -0.00015466974795238722, 1.3476651857735998e-05);
}
template <class T> SW_FN Vec<T> atan2(Vec<T> y, Vec<T> x) {
  constexpr T pi = T(3.141592653589793), excess = by_type<T>(8.74227766e-8f, -1.2246467991473532e-16);
  const Pack<T> up = abs(y).v, along = abs(x).v, none{};
  const Pack<T> ratio = (up > along ? along : up) / (up > along ? up : along);
  const Vec<T> z{up == along ? (up == 0 ? none : none + 1) : ratio}, square = mul(z, z);
  const Pack<T> flat = multiply_add(mul(square, z), atan_curve(square), z).v;
  const Pack<T> right = up > along ? pi / 2 - (flat + excess / 2) : flat;
  return copysign(where(signbit(x), Vec<T>{pi - (right + excess)}, {right}), y);
}
template <class T> SW_FN Vec<T> atan(Vec<T> x) { return atan2(x, splat<Vec<T>>(1)); }
template <class T> SW_FN Vec<T> other_leg(Vec<T> x) { return sqrt(Vec<T>{(1 - x.v) * (1 + x.v)}); }
template <class T> SW_FN Vec<T> asin(Vec<T> x) { return atan2(x, other_leg(x)); }
template <class T> SW_FN Vec<T> acos(Vec<T> x) { return atan2(other_leg(x), x); }

template <class T> SW_FN Vec<T> hypot(Vec<T> x, Vec<T> y) {
  constexpr T large = by_type<T>(0x1p50f, 0x1p480), infinite = T(__builtin_inf());
  constexpr T down = by_type<T>(0x1p-70f, 0x1p-600), up = by_type<T>(0x1p100f, 0x1p700);
  const Pack<T> a = abs(x).v, b = abs(y).v, most = a > b ? a : b, one = Pack<T>{} + 1;
  const Pack<T> scale = most > large ? one * down : most < 1 / large ? one * up : one;
  const Vec<T> first{a * scale}, second{b * scale};
  const Pack<T> result = sqrt(multiply_add(first, first, mul(second, second))).v / scale;
  return {(a == infinite) | (b == infinite) ? one * infinite : result};
}

// erfc(x) = e^(-x * x) * rest / (1 + 2 x)
template <class T> SW_FN Vec<T> erfc_rest(Vec<T> x) {
  if constexpr (same<T, f32>)
    return polynomial(
        Vec<T>{(x.v - 2) / (x.v + 2)}, 1.2769784f, -0.09276398f, -0.16603144f, 0.16405536f,
        -0.05420421f, -0.008059933f, 0.008631344f, 0.0013134785f, -0.0012295161f, -0.0004003362f);
  else
    return polynomial(
        Vec<T>{(x.v - 4) / (x.v + 4)}, 1.2329951186255526, -0.13962111684056322, 0.01537965210260629,
        0.06809705425476789, -0.1010390660355813, 0.09373283499606355, -0.06633036582776958,
        0.03716751556802638, -0.01619773388380396, 0.0050319697674420655, -0.000757774431928028,
        -0.00019925591747830819, 0.00015062635648532523, -2.4400551212208815e-05,
        -1.1234219279456766e-05, 5.709539100657307e-06, 3.13764356248299e-07, -8.204337796158161e-07,
        5.516848918506671e-08, 1.0161492052725032e-07, -7.997652584941698e-09, -8.375813068361202e-09);
}
template <class T> SW_FN Vec<T> erfc(Vec<T> x) {
  const Vec<T> size = at_most(abs(x), by_type<T>(10.1f, 27.3));
  // It has half the digits, so its square is exact.
  const Pack<T> high = (Pack<T>)(bits_of(size) & ~Bits<T>(0) << (same<T, f32> ? 12 : 27));
  const Vec<T> part{erfc_rest(size).v / (1 + 2 * size.v)};
  const Vec<T> corrected = multiply_add(part, expm1(Vec<T>{(high - size.v) * (high + size.v)}), part);
  const Pack<T> tail = size.v == 0 ? Pack<T>{} + 1 : corrected.v * exp(Vec<T>{-high * high}).v;
  return {x.v < 0 ? 2 - tail : tail};
}

// lgamma(2 + z) = z * (z + 1) * curve, for z in [-1, 1].
template <class T> SW_FN Vec<T> lgamma_curve(Vec<T> z) {
  if constexpr (same<T, f32>)
    return polynomial(
        z, 0.42278433f, -0.10031731f, 0.03296515f, -0.012384056f, 0.0049978523f, -0.0021093257f,
        0.00091610063f, -0.0004008311f, 0.00018646171f, -9.347969e-05f, 2.7727965e-05f,
        -5.981144e-06f, 1.7005616e-05f, -1.0056591e-05f);
  else
    return polynomial(
        z, 0.42278433509846713, -0.1003173016743539, 0.0329650006211572, -0.01238419219337397,
        0.0049986411646155615, -0.0021081308338403307, 0.0009153769242467841, -0.0004057073997743408,
        0.00018255261331440243, -8.30951013718116e-05, 3.816908947841193e-05, -1.7661847545552196e-05,
        8.221182060033451e-06, -3.8465439794479135e-06, 1.811535621161245e-06, -8.554044221875264e-07,
        3.956168743903048e-07, -1.8627232714631108e-07, 1.0457082041842901e-07,
        -5.1859579394901613e-08, 5.581316587992012e-09, -9.419443452856513e-10, 1.6385919089506854e-08,
        -8.863617160792282e-09, -4.3776204762103544e-09, 2.4399907456742422e-09,
        1.5844820518690038e-09, -8.146412559684479e-10);
}
// What Stirling's series adds to (x - 1 / 2) (ln x - 1), from 8 on.
template <class T> SW_FN Pack<T> stirling_rest(Pack<T> inverse) {
  const Vec<T> square{inverse * inverse};
  Vec<T> series;
  if constexpr (same<T, f32>) series = polynomial(square, 1.0f / 12, -1.0f / 360);
  else
    series = polynomial(
        square, 1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680, 1.0 / 1188, -691.0 / 360360, 1.0 / 156,
        -3617.0 / 122400);
  return T(0.4189385332046727) + inverse * series.v;
}
// Below 8, Gamma(x + 1) = x Gamma(x) leads into [1, 3).
template <class T> SW_FN Vec<T> lgamma(Vec<T> x) {
  Pack<T> inside = x.v, product = Pack<T>{} + 1;
  SW_UNROLL for (int k = 1; k < 6; ++k) {
    inside = x.v >= T(k + 2) ? x.v - T(k) : inside;
    product = x.v >= T(k + 2) ? product * inside : product;
  }
  const Pack<T> past_one = x.v < 1 ? x.v : inside - 1, z = past_one - 1;
  const Pack<T> ln = log(Vec<T>{(x.v < 1) | (x.v >= 8) ? x.v : product}).v;
  const Pack<T> near = z * past_one * lgamma_curve(Vec<T>{z}).v + (x.v < 1 ? -ln : ln);
  const Pack<T> far = (x.v - T(0.5)) * (ln - 1) + stirling_rest<T>(1 / x.v);
  const Mask usual = as_mask((x.v > 0) & (x.v < T(0x1p100)));
  return unless_odd(usual, Vec<T>{x.v < 8 ? near : far}, [](T odd) { return lgamma(odd); }, x);
}

}  // namespace sw
