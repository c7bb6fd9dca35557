// The k-th smallest of an array of non-negative keys, by a quickselect that
// tries a whole vector of pivots in each pass.
#pragma once

#include <limits>

#include "simd.h"

namespace bls {

// `keys` and `spare` need room for n keys and two vectors more. keys[:n] is
// left as it is.
template <typename Key>
BLS_INLINE Key quickselect(Key* keys, int64_t n, int64_t k, Key* spare) {
  using V = Vector<Key>;
  constexpr int kWidth = kSize<V>;
  const V padding = splat<V>(std::numeric_limits<Key>::max());
  for (uint64_t random = n;; keys = spare) {
    store(keys + n, padding);
    if constexpr (kWidth < 4) store(keys + n + kWidth, padding);
    // One pivot from each stretch of the keys keeps sorted input linear, and a
    // random place within the stretch does so for periodic input.
    random = random * 6364136223846793005u + 1442695040888963407u;
    const int64_t stride = n > kWidth ? n / kWidth : 1;
    const int64_t offset = (random >> 33) * stride >> 31;
    const V pivots =
        generate<V>([&](int lane) { return keys[lane * stride + offset]; });

    V count = {};  // of the keys that do not exceed each pivot
    const auto exceeds = [&](Key key) {
      return (pivots - key) >> (8 * sizeof(Key) - 1);
    };
    for (int64_t i = 0; i < n; i += 4)
      count += exceeds(keys[i]) + exceeds(keys[i + 1]) +
               (exceeds(keys[i + 2]) + exceeds(keys[i + 3]));
    count += Key((n + 3) / 4 * 4);

    const V is_low = count < Key(k);
    const Key high = reduce(is_low ? padding : pivots, kMin);
    if (bitmask(count == Key(k))) return high;
    const Key low = reduce(V(pivots | ~is_low), kMax);
    k -= reduce(V(count & is_low), kMax);

    // Leaving out both bounds removes their ties too, so every pass shrinks.
    int64_t between = 0;
    // Tests go ahead of stores, whose addresses would hold up the next loads.
    for (int64_t i = 0; i < n; i += 4 * kWidth) {
      V some[4];
      unsigned inside[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        some[j] = load<V>(keys + std::min(i + j * kWidth, n));
        inside[j] =
            ~at_most(some[j], splat<V>(low)) & at_most(some[j], splat<V>(high - 1));
      }
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j)
        between += compress(spare + between, some[j], inside[j]);
    }
    if (between < k) return high;
    n = between;
  }
}

}  // namespace bls
