// Eq. 5's L1 distances are compared as integers: the bits of a non-negative
// float sort as its value does, with every NaN folded into one last rank.
#pragma once

#include <cstdint>

namespace bls {

template <typename Prob>
struct Distance {
  using Real = float;
  using Key = int32_t;
  static constexpr Key kMax = INT32_MAX;  // also clears a float's sign
  static constexpr Key kNaN = 0x7f800001;
};

template <>
struct Distance<double> {
  using Real = double;
  using Key = int64_t;
  static constexpr Key kMax = INT64_MAX;
  static constexpr Key kNaN = 0x7ff0000000000001;
};

}  // namespace bls
