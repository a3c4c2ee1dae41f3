// A thread takes one channel of a strip of columns, and walks down the image. Each line is loaded
// once, and meets all lines of the filter in registers.

namespace sw {

template <class I, class T, int High, int Wide, int Strip> struct Depthwise {
  static constexpr int span = Strip + Wide - 1, ahead = 4;
  template <int N> struct Line { Pack<T, 1> own[N]; };
  I lines, columns, channels;  // of the result
  int top, left;               // padding
  I part, image, channel, column, first, end;

  // False for a thread past the end.
  SW_FN bool locate(I thread, I images, int bands) {
    const I strips = (columns + Strip - 1) / Strip, band_lines = (lines + bands - 1) / bands;
    part = thread / channels, channel = thread % channels, column = part % strips * Strip;
    image = part / strips / bands, first = part / strips % bands * band_lines, end = min(first + band_lines, lines);
    return image < images;
  }
  SW_FN bool has_line(I line) const { return line >= top && line < lines + High - 1 - top; }

  // `line` counts the padding.
  SW_FN Line<span> of_image(const T* x, I line) const {
    const I height = lines + High - 1 - 2 * top, width = columns + Wide - 1 - 2 * left;
    const T* const from = x + ((image * height + line - top) * width + column - left) * channels + channel;
    Line<span> got;
    SW_UNROLL for (int j = 0; j < span; ++j)
      got.own[j] = load<1>(from + j * channels, has_line(line) && column + j >= left && column + j - left < width);
    return got;
  }
  // A thread has one line in flight, so a later one starts towards L2. Neighbours share a sector,
  // and each asks for another column of it.
  SW_FN void approach(const T* x, I line) const {
    const I height = lines + High - 1 - 2 * top, width = columns + Wide - 1 - 2 * left;
    const I own = column + channel % 16 - left;
    if (has_line(line) && line < end + High - 1 && own >= 0 && own < min(width, column + span - left))
      prefetch(x + ((image * height + line - top) * width + own) * channels + channel);
  }
  SW_FN I in_result(I line) const { return ((image * lines + line) * columns + column) * channels + channel; }

  // What a line of padding adds. As in cuDNN, an infinity makes a NaN of it.
  template <int N> static SW_FN f32 times_zero(const f32* x) {
    f32 sum = 0.0f;
    SW_UNROLL for (int n = 0; n < N; ++n) sum = fma(x[n], 0.0f, sum);
    return sum;
  }

  struct Filter {
    f32 taps[High * Wide], sums[High][Strip];  // sums[k] has had k + 1 lines of the filter
  };
  SW_FN Filter of_channel(const T* filters) const {
    Filter own{};
    SW_UNROLL for (int n = 0; n < High * Wide; ++n) own.taps[n] = load<1>(filters + n * channels + channel, 1)[0];
    return own;
  }
  SW_FN void take(Filter& own, const Line<span>& now, I line, T* y) const {
    auto& [taps, sums] = own;
    if (has_line(line)) {
      SW_UNROLL for (int k = High - 1; k >= 0; --k)
        SW_UNROLL for (int i = 0; i < Wide; ++i)
          SW_UNROLL for (int j = 0; j < Strip; ++j)
            sums[k][j] = fma(now.own[i + j][0], taps[k * Wide + i], i ? sums[k][j] : k ? sums[k - 1][j] : 0.0f);
    } else {
      SW_UNROLL for (int k = High - 1; k >= 0; --k) {
        const f32 zero = times_zero<Wide>(taps + k * Wide);
        SW_UNROLL for (int j = 0; j < Strip; ++j) sums[k][j] = k ? sums[k - 1][j] + zero : zero;
      }
    }
    T* const to = y + in_result(line - High + 1);
    SW_UNROLL for (int j = 0; j < Strip; ++j)
      store_one(to + j * channels, sums[High - 1][j], line >= first + High - 1 && column + j < columns);
  }

  SW_FN void convolve(const T* x, const T* filters, T* y) const {
    SW_UNROLL for (int n = 1; n < ahead; ++n) approach(x, first + n);
    Filter own = of_channel(filters);
    Line<span> next = of_image(x, first);
    SW_NO_UNROLL for (I line = first; line < end + High - 1; ++line) {
      const Line<span> now = next;
      next = of_image(x, line + 1), approach(x, line + ahead);
      take(own, now, line, y);
    }
  }

  // Unrolled, a small image has several lines in flight, and no sums for results past its edges.
  template <int Lines> SW_FN void convolve_unrolled(const T* x, const T* filters, T* y) const {
    // As measured. With three, the smallest filter and image fit five blocks on a multiprocessor.
    constexpr int padded = Lines + High - 1, in_flight = Lines > 8 || High > 5 ? 5 : 3;
    Filter own = of_channel(filters);
    Line<span> all[padded];
    SW_UNROLL for (int line = 0; line < padded; ++line) {
      if (line < top + in_flight) all[line] = of_image(x, line);
      else if (High <= 5) approach(x, line);
    }
    SW_UNROLL for (int line = 0; line < padded; ++line) {
      if (line >= top && line + in_flight < padded) all[line + in_flight] = of_image(x, line + in_flight);
      take(own, all[line], line, y);
    }
  }

  // `IsWhole` says that no strip passes the last column.
  template <bool IsWhole> SW_FN void correlate(const T* x, const T* gradient, f32* partial) const {
    f32 sums[High * Wide] = {}, window[High][Strip] = {};  // window[k] is k lines above
    const auto of_gradient = [&](I line) {
      Line<Strip> got;
      SW_UNROLL for (int j = 0; j < Strip; ++j)
        got.own[j] = load<1>(gradient + in_result(line) + j * channels, line < end && (IsWhole || column + j < columns));
      return got;
    };
    Line<span> next = of_image(x, first);
    Line<Strip> entering = of_gradient(first);
    // The first lines have too little arithmetic to hide a load. Later, prefetching only costs.
    SW_UNROLL for (int n = 1; n <= ahead; ++n) {
      approach(x, first + n);
      if (first + n < end && channel % 16 < Strip && column + channel % 16 < columns)
        prefetch(gradient + in_result(first + n) + channel % 16 * channels);
    }
    SW_NO_UNROLL for (I line = first; line < end + High - 1; ++line) {
      SW_UNROLL for (int n = High * Strip - 1; n >= 0; --n)
        window[n / Strip][n % Strip] = n < Strip ? entering.own[n][0] : window[n / Strip - 1][n % Strip];
      const Line<span> now = next;
      next = of_image(x, line + 1), entering = of_gradient(line + 1);
      // A result that does not exist has no gradient, not even a zero for an infinity to meet.
      SW_UNROLL for (int k = 0; k < High; ++k) {
        if (line - k < first || line - k >= end) continue;
        if (!has_line(line)) {
          const f32 zero = times_zero<Strip>(window[k]);
          SW_UNROLL for (int i = 0; i < Wide; ++i) sums[k * Wide + i] += zero;
          continue;
        }
        SW_UNROLL for (int j = 0; j < Strip; ++j)
          if (IsWhole || column + j < columns)
            SW_UNROLL for (int i = 0; i < Wide; ++i) sums[k * Wide + i] = fma(now.own[i + j][0], window[k][j], sums[k * Wide + i]);
      }
    }
    SW_UNROLL for (int n = 0; n < High * Wide; ++n) store_one(partial + (part * High * Wide + n) * channels + channel, sums[n], 1);
  }
};

}  // namespace sw
