// Reading and writing vectors of any floating type as float or double.
#pragma once

#include <algorithm>

#include "../kernels.h"
#include "simd.h"

#ifndef __AVX2__
#include <torch/headeronly/util/Half.h>
#endif

namespace bls {

template <Type Of>
struct Storage {
  static constexpr int kBytes = bytes_of(Of);
  using Real = std::conditional_t<Of == Type::kDouble, double, float>;
  using V = Vector<Real>;
  static constexpr int kLanes = kSize<V>, kStep = kLanes * kBytes;
  using Raw = Vector<std::conditional_t<kBytes == 2, uint16_t, Real>, kLanes>;
  using Bits = Vector<uint32_t>;

  static BLS_INLINE V widen(Raw raw) {
    if constexpr (kBytes > 2) {
      return raw;
    } else if constexpr (Of == Type::kBFloat16) {
#if defined(__AVX512F__)
      return V(Bits(_mm512_cvtepu16_epi32(__m256i(raw))) << 16);
#elif defined(__AVX2__)
      return V(Bits(_mm256_cvtepu16_epi32(__m128i(raw))) << 16);
#else
      return V(__builtin_convertvector(raw, Bits) << 16);
#endif
    } else {
#if defined(__AVX512F__)
      return _mm512_cvtph_ps(__m256i(raw));
#elif defined(__AVX2__)
      return _mm256_cvtph_ps(__m128i(raw));
#else
      // Scaling moves the exponent, and normalises subnormal numbers.
      const Bits bits = __builtin_convertvector(raw, Bits), rest = (bits & 0x7fff)
                                                                   << 13;
      const Bits size =
          rest >= 0x0f800000 ? rest | 0x7f800000 : Bits(V(rest) * 0x1p112f);
      return V(size | (bits & 0x8000) << 16);
#endif
    }
  }

  // Rounds to the nearest, and ties to even.
  static BLS_INLINE Raw narrow(V value) {
    if constexpr (kBytes > 2) {
      return value;
    } else if constexpr (Of == Type::kBFloat16) {
      const Bits bits = Bits(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      return __builtin_convertvector(value == value ? rounded : 0x7fc0, Raw);
    } else {
#if defined(__AVX512F__)
      return Raw(_mm512_cvtps_ph(value, 0));
#elif defined(__AVX2__)
      return Raw(_mm256_cvtps_ph(value, 0));
#else
      return generate<Raw>([&](int i) { return torch::headeronly::Half(value[i]).x; });
#endif
    }
  }

  static BLS_INLINE V read(const char* from) { return widen(load<Raw>(from)); }
  static BLS_INLINE void write(char* to, V value) { store(to, narrow(value)); }

  // The last vector of a row, whose missing lanes read as zero.
  class Tail {
   public:
    explicit Tail(int64_t width) : bytes_(((width - 1) % kLanes + 1) * kBytes) {
#ifdef __AVX512F__
      mask_ = (2u << (bytes_ / 2 - 1)) - 1;
#else
      mask_ = iota<Bytes>() < int8_t(bytes_);
#endif
    }

    // Memory up to `end` may be touched.
    BLS_INLINE V read(const char* from, [[maybe_unused]] const char* end) const {
#ifdef __AVX512F__
      if constexpr (kStep == 64)
        return Raw(_mm512_maskz_loadu_epi16(mask_, from));
      else
        return widen(Raw(_mm256_maskz_loadu_epi16(mask_, from)));
#else
      if (__builtin_expect(end - from >= kStep, true))
        return widen(Raw(load<Bytes>(from) & mask_));
      return widen(read_slowly(from, bytes_));
#endif
    }

    BLS_INLINE void write(char* to, V value) const {
      const Raw raw = narrow(value);
      if (bytes_ == kStep) return store(to, raw);
#ifdef __AVX512F__
      if constexpr (kStep == 64)
        _mm512_mask_storeu_epi16(to, mask_, __m512i(raw));
      else
        _mm256_mask_storeu_epi16(to, mask_, __m256i(raw));
#else
      std::memcpy(to, &raw, bytes_);
#endif
    }

   private:
    int bytes_;
#ifdef __AVX512F__
    uint32_t mask_;
#else
    using Bytes = Vector<int8_t, kStep>;
    Bytes mask_;

    __attribute__((cold, noinline)) static Raw read_slowly(const char* from,
                                                           int bytes) {
      Raw raw = {};
      std::memcpy(&raw, from, bytes);
      return raw;
    }
#endif
  };

  // Reads and writes vector v of rows that have `width` numbers.
  struct RowAccess {
    explicit RowAccess(int64_t width) : last((width - 1) / kLanes), tail(width) {}

    BLS_INLINE V read(const Matrix& matrix, int64_t row, int64_t v) const {
      const char* from = matrix.row<char>(row) + v * kStep;
      return v < last ? Storage::read(from) : tail.read(from, matrix.end);
    }
    BLS_INLINE void write(const Matrix& matrix, int64_t row, int64_t v, V value) const {
      char* to = matrix.row<char>(row) + v * kStep;
      v < last ? Storage::write(to, value) : tail.write(to, value);
    }

    const int64_t last;
    const Tail tail;
  };
};

// Calls body(Storage<type>{}), for a type that is summed as Real.
template <typename Real, typename Body>
void with_storage(Type type, const Body& body) {
  if constexpr (std::is_same_v<Real, double>)
    body(Storage<Type::kDouble>{});
  else if (type == Type::kFloat)
    body(Storage<Type::kFloat>{});
  else if (type == Type::kHalf)
    body(Storage<Type::kHalf>{});
  else
    body(Storage<Type::kBFloat16>{});
}

}  // namespace bls
