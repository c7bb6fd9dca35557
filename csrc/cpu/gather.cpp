// Gathering a batch's rows from the attributes of a large graph. Each row is a miss in
// the cache and in the TLB, so the time goes by how many reads are in flight.
#include <cstring>

#include "../tensor.h"
#include "sample.h"

namespace bls {
namespace {

template <int64_t kBytes>  // 0: as many as `bytes`
void copy_rows(const char* from, const int64_t* index, int64_t begin, int64_t end,
               int64_t bytes, char* to) {
  if (kBytes) bytes = kBytes;
  for (int64_t i = begin; i < end; ++i) {
    const char* later = from + index[std::min(i + kAhead, end - 1)] * bytes;
    __builtin_prefetch(later);
    if (!kBytes) __builtin_prefetch(later + std::min<int64_t>(bytes - 1, 64));
    std::memcpy(to + i * bytes, from + index[i] * bytes, bytes);
  }
}

Tensor gather_rows(Tensor values, Tensor index) {
  const int64_t count = index.numel(), num_rows = size(values, 0);
  require(values.is_cpu() && values.is_contiguous(), "values must be contiguous");
  const int64_t* rows = Arguments{values}.read<int64_t>("index", index, {count});
  bool is_inside = true;
  for (int64_t i = 0; i < count; ++i)
    is_inside &= uint64_t(rows[i]) < uint64_t(num_rows);
  require(is_inside, "an index is out of range");
  std::vector<int64_t> shape(values.sizes().begin(), values.sizes().end());
  shape[0] = count;
  Tensor out = torch::stable::new_empty(values, shape);
  if (out.numel() == 0) return out;
  const int64_t bytes = out.numel() / count * out.element_size();
  const auto copy = bytes == 1   ? copy_rows<1>
                    : bytes == 4 ? copy_rows<4>
                    : bytes == 8 ? copy_rows<8>
                                 : copy_rows<0>;
  const char* from = static_cast<const char*>(values.const_data_ptr());
  char* to = write<char>(out);
  torch::stable::parallel_for(0, count, kGrain, [&](int64_t begin, int64_t end) {
    copy(from, rows, begin, end, bytes, to);
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("gather_rows", TORCH_BOX(&gather_rows));
}

}  // namespace bls
