// On Linux, page faults and TLB misses cost as much as the kernels' own work.
// Like NumPy, ask for huge pages for large arrays before first writing them.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace bls {

constexpr uintptr_t kHugePage = 1 << 21;

inline void prefer_huge_pages([[maybe_unused]] void* data,
                              [[maybe_unused]] uint64_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t from = (uintptr_t(data) + kHugePage - 1) & -kHugePage,
                  to = (uintptr_t(data) + bytes) & -kHugePage;
  if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_HUGEPAGE);
#endif
}

}  // namespace bls
