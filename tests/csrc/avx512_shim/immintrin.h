// The four AVX-512 intrinsics of csrc/cpu/simd.h in plain C++, so that the
// 16-lane kernels can be tested on any processor.
#pragma once

#include <cstdint>

typedef int64_t __m512i __attribute__((vector_size(64)));
typedef int32_t Words512 __attribute__((vector_size(64)));

template <typename V>
unsigned sign_bits(V lanes) {
  unsigned bits = 0;
  for (unsigned i = 0; i < sizeof lanes / sizeof lanes[0]; ++i)
    bits |= (lanes[i] < 0) << i;
  return bits;
}

template <typename V>
__m512i packed(V result, unsigned bits, V lanes) {
  for (unsigned i = 0, count = 0; i < sizeof lanes / sizeof lanes[0]; ++i)
    if (bits >> i & 1) result[count++] = lanes[i];
  return __m512i(result);
}

#define _mm512_movepi32_mask(a) sign_bits(Words512(a))
#define _mm512_movepi64_mask(a) sign_bits(a)
#define _mm512_mask_compress_epi32(rest, bits, a) \
  packed(Words512(rest), bits, Words512(a))
#define _mm512_mask_compress_epi64(rest, bits, a) packed(rest, bits, a)
