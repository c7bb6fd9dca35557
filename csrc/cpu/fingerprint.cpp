// A 64-bit hash of a tensor's bytes at the speed of memory, for noticing edits
// that bypass the version counter. It is no defence against an adversary.
#include <array>

#include "../tensor.h"
#include "parallel.h"
#include "simd.h"

namespace bls {
namespace {

constexpr int64_t kWords = 512, kBlockBytes = kWords * 8, kBlocksPerTask = 256;

constexpr uint64_t scramble(uint64_t value) {  // SplitMix64
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

constexpr auto kSalt = [] {
  std::array<uint64_t, kWords> salt = {};
  for (int i = 0; i < kWords; ++i) salt[i] = scramble(i + 1);
  return salt;
}();

// The NH hash: a product of salted halves for each word.
uint64_t hash_block(const char* bytes, uint64_t index) {
  uint64_t sum = 0;
  for (int i = 0; i < kWords; ++i) {
    const uint64_t word = load<uint64_t>(bytes + 8 * i) ^ kSalt[i];
    sum += (word & UINT32_MAX) * (word >> 32) + word;
  }
  return scramble(sum + scramble(index));
}

Tensor fingerprint(Tensor tensor) {
  require(tensor.is_contiguous(), "the tensor must be contiguous");
  const char* bytes = static_cast<const char*>(tensor.const_data_ptr());
  const int64_t size = tensor.numel() * tensor.element_size(),
                blocks = size / kBlockBytes;
  char rest[kBlockBytes] = {};
  std::copy(bytes + blocks * kBlockBytes, bytes + size, rest);
  std::atomic<uint64_t> total{hash_block(rest, blocks)};
  parallel_tasks((blocks + kBlocksPerTask - 1) / kBlocksPerTask, [&] {
    return [&](int64_t task) {
      uint64_t sum = 0;
      for (int64_t i = task * kBlocksPerTask;
           i < std::min(blocks, (task + 1) * kBlocksPerTask); ++i)
        sum += hash_block(bytes + i * kBlockBytes, i);
      total += sum;
    };
  });
  Tensor out = allocate(tensor, {1}, ScalarType::Long);
  *write<int64_t>(out) = total;
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("fingerprint", TORCH_BOX(&fingerprint));
}

}  // namespace bls
