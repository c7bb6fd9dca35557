// The AVX-512 intrinsics of csrc/cpu in plain C++, so that the
// 16-lane kernels can be tested on any processor.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <cstring>

typedef int64_t __m512i __attribute__((vector_size(64)));
typedef int32_t Words512 __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));
typedef int64_t __m256i __attribute__((vector_size(32)));
typedef int32_t Words256 __attribute__((vector_size(32)));
typedef uint16_t Halves256 __attribute__((vector_size(32)));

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
#define _mm512_cmple_epi32_mask(a, b) sign_bits(Words512(a) <= Words512(b))
#define _mm512_cmpeq_epi32_mask(a, b) sign_bits(Words512(a) == Words512(b))
#define _mm256_movepi32_mask(a) sign_bits(Words256(a))
#define _mm512_cvtepu16_epi32(a) __builtin_convertvector(Halves256(a), Words512)

// The kernels' masks select the first lanes.
template <typename V>
V load_first(unsigned mask, const void* from) {
  V result = {};
  std::memcpy(&result, from, 2 * __builtin_popcount(mask));
  return result;
}

template <typename V>
void store_first(void* to, unsigned mask, V value) {
  std::memcpy(to, &value, 2 * __builtin_popcount(mask));
}

#define _mm512_maskz_loadu_epi16 load_first<__m512i>
#define _mm256_maskz_loadu_epi16 load_first<__m256i>
#define _mm512_mask_storeu_epi16 store_first
#define _mm256_mask_storeu_epi16 store_first

inline __m512 _mm512_cvtph_ps(__m256i halves) {
  using torch::headeronly::Half;
  __m512 result;
  for (int i = 0; i < 16; ++i)
    result[i] = Half(Halves256(halves)[i], Half::from_bits());
  return result;
}

inline __m256i _mm512_cvtps_ph(__m512 floats, int /*to the nearest*/) {
  Halves256 result;
  for (int i = 0; i < 16; ++i) result[i] = torch::headeronly::Half(floats[i]).x;
  return __m256i(result);
}
