// The loops that read features: over a batch, a few vectors of each row at a time.
#pragma once

#include "walk.h"

namespace bls {

// With x the row of an entry's column, and `own` that of its segment's row:
enum class Reading {
  kSum,             // sums += x
  kWeighted,        // sums = sums * decay + weight * x
  kWeightedAndDot,  // both of these
  kDot,             // dots = x . own
  kAdditive,        // dots = att . LeakyReLU(x + own)
  kGated,           // sums += weight * LeakyReLU'(x + own)
};

template <typename Real>
struct Features {
  Matrix x, own = {};            // of one type and width
  const Real* weight = nullptr;  // of each entry
  const Real* decay = nullptr;   // of each segment; optional
  char* sums = nullptr;          // whole vectors, at the place of each segment
  int64_t state_bytes = 0;       // between places
  Real* dots = nullptr;          // of each entry
  Real* lanes = nullptr;         // room for a vector for each entry, and kLanes more
  const Real* att = nullptr;     // padded to whole vectors
  Real slope = 0;
};

template <typename Real>
void read_features(Reading, const Batch&, const Features<Real>&);

}  // namespace bls
