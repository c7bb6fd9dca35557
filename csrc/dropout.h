// Attention dropout as a hash of the edge, so that no mask has to be stored.
#pragma once

#include "kernels.h"

namespace bls {

template <typename Real>
class Dropout {
 public:
  BLS_ANY_DEVICE Dropout(const Attention& job, int64_t head)
      : first_(uint32_t(*job.seed)),
        second_(uint32_t(*job.seed >> 32) + uint32_t(head) * 0x9e3779b1u),
        dropped_(uint32_t(job.dropout * (1 << 24))),
        kept_(job.dropout < 1 ? 1 / (1 - job.dropout) : 0) {}

  BLS_ANY_DEVICE Real operator()(uint32_t slot) const {
    return mix(mix(slot + first_) ^ second_) >> 8 < dropped_ ? 0 : kept_;
  }

 private:
  BLS_ANY_DEVICE static uint32_t mix(uint32_t bits) {  // MurmurHash3's finaliser
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
  }

  uint32_t first_, second_, dropped_;
  Real kept_;
};

}  // namespace bls
