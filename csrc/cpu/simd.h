// Vectors as wide as the instruction set that this library is built for. The
// kernels are written once on GCC's vector types; only this file and storage.h name
// instructions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define BLS_INLINE inline __attribute__((always_inline))

namespace bls {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <typename T, int Lanes = kLanes<T>>
using Vector = typename VectorOf<T, Lanes>::type;

template <typename V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;
template <typename V>
constexpr int kSize = sizeof(V) / sizeof(Element<V>);

template <typename V>
BLS_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
BLS_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <typename V, typename F, int... Lane>
BLS_INLINE V generate(const F& f, std::integer_sequence<int, Lane...>) {
  return V{Element<V>(f(Lane))...};
}

// The vector {f(0), f(1), ...}.
template <typename V, typename F>
BLS_INLINE V generate(const F& f) {
  return generate<V>(f, std::make_integer_sequence<int, kSize<V>>{});
}

template <typename V>
BLS_INLINE V splat(Element<V> value) {
  return generate<V>([=](int) { return value; });
}

template <typename V>
BLS_INLINE V iota() {
  return generate<V>([](int lane) { return lane; });
}

// Folds the lanes with a function of two vectors.
template <typename V, typename F>
BLS_INLINE Element<V> reduce(V value, const F& f) {
  if constexpr (kSize<V> == 1) {
    return value[0];
  } else {
    using Part = Vector<Element<V>, kSize<V> / 2>;
    const Part low = generate<Part>([&](int i) { return value[i]; });
    const Part high = generate<Part>([&](int i) { return value[kSize<Part> + i]; });
    return reduce(Part(f(low, high)), f);
  }
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kMin = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto kMax = [](auto a, auto b) { return a > b ? a : b; };

// One bit for each lane of a comparison result.
template <typename V>
BLS_INLINE unsigned bitmask(V condition) {
  [[maybe_unused]] constexpr bool narrow = sizeof(Element<V>) == 4;
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 32)
    return _mm256_movepi32_mask(__m256i(condition));
  else
    return narrow ? _mm512_movepi32_mask(__m512i(condition))
                  : _mm512_movepi64_mask(__m512i(condition));
#elif defined(__AVX2__)
  return narrow ? _mm256_movemask_ps(__m256(condition))
                : _mm256_movemask_pd(__m256d(condition));
#else
  return reduce(V(condition & (1 << iota<V>())), kAdd);
#endif
}

// bitmask(a <= b) and bitmask(a == b) of integers. GCC would make vectors of
// AVX-512's masks, only to turn them back.
template <typename V>
BLS_INLINE unsigned at_most(V a, V b) {
#ifdef __AVX512F__
  if constexpr (kSize<V> == 16) return _mm512_cmple_epi32_mask(__m512i(a), __m512i(b));
#endif
  return bitmask(a <= b);
}

template <typename V>
BLS_INLINE unsigned equal(V a, V b) {
#ifdef __AVX512F__
  if constexpr (kSize<V> == 16) return _mm512_cmpeq_epi32_mask(__m512i(a), __m512i(b));
#endif
  return bitmask(a == b);
}

// The bits of the first `count` lanes.
template <typename V>
BLS_INLINE unsigned first_lanes(int64_t count) {
  return (1u << std::min<int64_t>(count, kSize<V>)) - 1;
}

// A comparison result as bytes of 0 and 1.
template <typename V>
BLS_INLINE Vector<uint8_t, kSize<V>> to_bytes(V condition) {
  using Bytes = Vector<uint8_t, kSize<V>>;
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (kSize<V> == 8) {
    const __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128(__m256i(condition)),
                        _mm256_extracti128_si256(__m256i(condition), 1));
    return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(words, words)) & 0x0101010101010101);
  }
#endif
  return __builtin_convertvector(condition & 1, Bytes);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
struct SetBits {
  uint8_t positions[256][8] = {};
  constexpr SetBits() {
    for (int bits = 0; bits < 256; ++bits)
      for (int lane = 0, n = 0; lane < 8; ++lane)
        if (bits >> lane & 1) positions[bits][n++] = lane;
  }
};
inline constexpr SetBits kSetBits;
#endif

// Packs the lanes whose bits are set at `to` and returns how many there are. May
// write a whole vector.
template <typename V>
BLS_INLINE int compress(Element<V>* to, V value, unsigned bits) {
#if defined(__AVX512F__)
  // In a register: the store form is very slow on AMD, and the zeroing form
  // waits for its destination there.
  const __m512i lanes = __m512i(value);
  store(to, sizeof(*to) == 4 ? _mm512_mask_compress_epi32(lanes, bits, lanes)
                             : _mm512_mask_compress_epi64(lanes, bits, lanes));
  return __builtin_popcount(bits);
#elif defined(__AVX2__)
  if constexpr (sizeof(*to) == 8)  // Each lane moves as two halves.
    bits = 3 * ((bits & 1) | (bits & 2) << 1 | (bits & 4) << 2 | (bits & 8) << 3);
  const __m256i order =
      _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(kSetBits.positions[bits])));
  store(to, _mm256_permutevar8x32_epi32(__m256i(value), order));
  return __builtin_popcount(bits) / (sizeof(*to) / 4);
#else
  int count = 0;
#pragma GCC unroll 4
  for (int lane = 0; lane < kSize<V>; ++lane) {
    to[count] = value[lane];
    count += bits >> lane & 1;
  }
  return count;
#endif
}

template <typename V>
BLS_INLINE V magnitude(V value) {
  using Bits = decltype(value < value);
  return V(Bits(value) & std::numeric_limits<Element<Bits>>::max());
}

template <typename V>
BLS_INLINE V leaky_relu(V value, Element<V> slope) {
  return value > 0 ? value : value * slope;
}

// exp of values that are not much above zero.
BLS_INLINE Vector<float> exponential(Vector<float> x) {
  using V = Vector<float>;
  constexpr float kRound = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  const V shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2
  V series = r * (1.f / 5040) + 1.f / 720;
  series = ((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  series = ((series * r + 0.5f) * r + 1) * r + 1;
  return x < -87.f ? V{} : series * V((Vector<uint32_t>(shifted) + 127) << 23);
}

inline Vector<double> exponential(Vector<double> x) {
  return generate<Vector<double>>([&](int lane) { return std::exp(x[lane]); });
}

// The sums of `Count` consecutive vectors, each spread over kSize / Count lanes.
template <typename V, int Count = kSize<V>>
BLS_INLINE V sum_each(const Element<V>* vectors) {
  if constexpr (Count == 1) {
    return load<V>(vectors);
  } else {
    const V a = sum_each<V, Count / 2>(vectors);
    const V b = sum_each<V, Count / 2>(vectors + Count / 2 * kSize<V>);
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
#if __has_builtin(__builtin_shufflevector)
      return __builtin_shufflevector(a, b, 2 * Lane...) +
             __builtin_shufflevector(a, b, (2 * Lane + 1)...);
#else  // GCC 11
      const decltype(a < b) even = {2 * Lane...};
      return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
#endif
    }(std::make_integer_sequence<int, kSize<V>>{});
  }
}

constexpr int64_t round_up(int64_t value, int64_t step) {
  return (value + step - 1) / step * step;
}

BLS_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64)
    __builtin_prefetch(static_cast<const char*>(from) + i);
}

}  // namespace bls
