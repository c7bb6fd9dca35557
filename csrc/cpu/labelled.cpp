// Finding a batch's labelled rows and its meta rows. torch_bls/ops/rows.py describes
// the results.
#include <algorithm>
#include <bit>
#include <tuple>
#include <vector>

#include "../tensor.h"

namespace bls {
namespace {

std::tuple<Tensor, Tensor> labelled_rows(Tensor y, Tensor rows, int64_t limit,
                                         OptTensor ids) {
  const int64_t size = y.numel(), given = rows.numel();
  require(0 <= limit && limit <= size, "limit must lie within y");
  const Arguments in{y};
  const int64_t* labels = in.read<int64_t>("y", y, {size});
  const int64_t* global = in.read<int64_t>("ids", ids, {size});
  const bool is_mask = rows.scalar_type() == ScalarType::Bool;
  const bool* mask = is_mask ? in.read<bool>("rows", rows, {size}) : nullptr;
  const int64_t* index = is_mask ? nullptr : in.read<int64_t>("rows", rows, {given});

  int64_t known = 0, members = 0, invalid = 0, unknown = 0;
  for (int64_t row = 0; row < limit; ++row) unknown += labels[row] < 0;
  if (is_mask)
    for (int64_t row = 0; row < limit; ++row) known += mask[row] & (labels[row] >= 0);
  else
    for (int64_t i = 0; i < given; ++i) {
      invalid += index[i] < 0 || index[i] >= size;
      known += 0 <= index[i] && index[i] < limit && labels[index[i]] >= 0;
    }

  Tensor table = allocate(y, {4, known}), figures = allocate(y, {12});
  int64_t *out = write<int64_t>(table), *figure = write<int64_t>(figures);
  for (int64_t i = 0, at = 0; i < (is_mask ? limit : given); ++i) {
    const int64_t row = is_mask ? i : index[i];
    if (is_mask ? !mask[i] : row < 0 || row >= limit) continue;
    if (labels[row] >= 0) {
      out[at] = row;
      out[known + at] = labels[row];
      out[2 * known + at] = members;
      out[3 * known + at++] = global ? global[row] : row;
    }
    ++members;
  }
  const int64_t counts[] = {known, members, invalid, unknown};
  std::copy_n(counts, 4, figure);
  for (int line = 0; line < 4; ++line) {
    int64_t low = INT64_MAX, high = -1;
    for (int64_t i = line * known; i < (line + 1) * known; ++i) {
      low = std::min(low, out[i]);
      high = std::max(high, out[i]);
    }
    figure[4 + line] = low;
    figure[8 + line] = high;
  }
  return {table, figures};
}

std::tuple<Tensor, Tensor> locate(Tensor wanted, Tensor ids, int64_t start) {
  const int64_t count = wanted.numel(), size = ids.numel();
  const Arguments in{ids};
  const int64_t* keys = in.read<int64_t>("wanted", wanted, {count});
  const int64_t* id = in.read<int64_t>("ids", ids, {size});
  Tensor rows = allocate(ids, {count}), mask = allocate(ids, {size}, ScalarType::Bool);
  int64_t* row = write<int64_t>(rows);
  bool* is_wanted = write<bool>(mask);

  // Most rows are not wanted, and in so empty a table they find that out at once.
  std::vector<int32_t> table(std::bit_ceil(uint64_t(16 * count + 2)), -1);
  require(count < INT32_MAX, "too many ids are wanted");
  const int shift = 64 - std::countr_zero(table.size());
  const auto find = [&](int64_t key) -> int32_t& {
    size_t i = uint64_t(key) * 0x9E3779B97F4A7C15 >> shift;
    while (table[i] >= 0 && keys[table[i]] != key) i = (i + 1) & (table.size() - 1);
    return table[i];
  };
  for (int64_t i = 0; i < count; ++i) {
    find(keys[i]) = i;
    row[i] = -1;
  }
  const auto is_in_place = [&](int64_t r) {
    return start <= r && uint64_t(r) - start < uint64_t(count);
  };
  for (int64_t r = 0; r < size; ++r) {
    const int32_t i = find(id[r]);
    is_wanted[r] = i >= 0;
    if (i >= 0 && (row[i] < 0 || (is_in_place(r) && !is_in_place(row[i])))) row[i] = r;
  }
  for (int64_t i = 0; i < count; ++i) row[i] = row[find(keys[i])];
  return {rows, mask};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("labelled_rows", TORCH_BOX(&labelled_rows));
  m.impl("locate", TORCH_BOX(&locate));
}

}  // namespace bls
