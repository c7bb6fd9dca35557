// Eq. 5's L1 distances are ranked as integers: the bits of a non-negative float
// sort as its value does. Every NaN shares one rank after them.
#pragma once

#include "kernels.h"

namespace bls {

template <typename Real>
struct Distance {
  using Key = int32_t;
  static constexpr Key kMax = INT32_MAX;  // also clears a float's sign
  static constexpr Key kNaN = 0x7fc00000;
};

template <>
struct Distance<double> {
  using Key = int64_t;
  static constexpr Key kMax = INT64_MAX;
  static constexpr Key kNaN = 0x7ff8000000000000;
};

BLS_ANY_DEVICE inline int64_t quota(const Selection& job, int64_t degree) {
  return (degree * job.numerator + job.denominator - 1) / job.denominator;
}

// Whether a neighbour is kept. `own` is its row, and `other` its column.
template <typename Real>
BLS_ANY_DEVICE bool is_near(const Real* own, const Real* other, int64_t classes,
                            Real threshold) {
  Real sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // There are few classes, and fewer registers to spare.
#endif
  for (int64_t c = 0; c < classes; ++c) {
    const Real gap = own[c] - other[c];
    sum += gap < 0 ? -gap : gap;
  }
  return sum <= threshold || threshold != threshold;
}

}  // namespace bls
