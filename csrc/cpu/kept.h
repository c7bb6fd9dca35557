// The kept entries of a batch of rows, packed so that the loops over them have
// no branch and can prefetch across the ends of short rows.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace bls {

struct Kept {
  static constexpr int kLookAhead = 8;  // `col` can be read this far past `size`

  int64_t first_row;
  int num_rows, size;
  const int32_t* offset;  // [num_rows + 1], into col and slot
  const int32_t* col;
  const int32_t* slot;
};

class Packer {
  using V = Vector<int32_t>;
  using Unsigned = Vector<uint32_t>;
  static constexpr int kWidth = kSize<V>;

 public:
  Kept operator()(const Edges& edges, const Batch& batch) {
    const int size = batch.stop - batch.start;
    const uint8_t* keep = read_flags(edges, batch);
    int32_t* col = col_.reserve(size);
    int32_t* slot = slot_.reserve(size);
    const V lane = iota<V>();
    Unsigned largest = {};
    int count = 0;
    for (int64_t row = batch.first; row < batch.last; ++row) {
      offset_[row - batch.first] = count;
      const int64_t end = edges.end[row];
      int64_t i = edges.begin[row];
      do {
        const uint8_t* flags = keep + (i - batch.start);
        const V kept = (generate<V>([&](int j) { return flags[j]; }) > 0) & (lane < int32_t(end - i));
        const V cols = read(edges.col, i, edges.num_entries);
        largest = kMax(largest, Unsigned(cols & kept));
        compress(col + count, cols, kept);
        count += compress(slot + count,
                          edges.slot ? read(edges.slot, i, edges.num_entries) : lane + int32_t(i), kept);
      } while ((i += kWidth) < end);
    }
    require(count == 0 || reduce(largest, kMax) < edges.num_cols, "a column index is out of range");
    offset_[batch.last - batch.first] = count;
    std::fill_n(col + count, Kept::kLookAhead, 0);
    return {batch.first, int(batch.last - batch.first), count, offset_, col, slot};
  }

 private:
  static BLS_INLINE V read(const int32_t* data, int64_t i, int64_t size) {
    if (__builtin_expect(i + kWidth <= size, true)) return load<V>(data + i);
    V tail = {};
    for (int lane = 0; i + lane < size; ++lane) tail[lane] = data[i + lane];
    return tail;
  }

  // Whether each entry of the batch is kept. Validates the slots.
  const uint8_t* read_flags(const Edges& edges, const Batch& batch) {
    const int size = batch.stop - batch.start;
    uint8_t* __restrict flags = flags_.reserve(size);
    const int32_t* slot = edges.slot ? edges.slot + batch.start : nullptr;
    const bool* keep = edges.keep;
    if (slot && size) {
      uint32_t largest = 0;
      for (int i = 0; i < size; ++i) largest = std::max<uint32_t>(largest, slot[i]);
      require(largest < edges.num_entries, "a slot is out of range");
    }
    if (!keep)
      std::memset(flags, true, size);
    else if (!slot)
      std::memcpy(flags, keep + batch.start, size);
    else
      for (int i = 0; i < size; ++i) flags[i] = keep[slot[i]];
    return flags;
  }

  int32_t offset_[Batch::kRows + 1];
  Scratch<int32_t> col_, slot_;
  Scratch<uint8_t> flags_;
};

// Calls body(kept, scratch) on every batch; `scratch` belongs to the thread.
template <typename T, typename Body>
void parallel_kept(const Edges& edges, int64_t cost, const Body& body) {
  parallel_batches(edges, cost, [&] {
    return [&, pack = Packer(), scratch = Scratch<T>()](const Batch& batch) mutable {
      body(pack(edges, batch), scratch);
    };
  });
}

template <typename T>
BLS_INLINE void prefetch(const T* from, int64_t size) {
  for (int64_t i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(from + i);
}

// to[i] = from[index[i]], for rows of `width` elements.
template <typename T>
void gather_rows(const T* from, const int32_t* index, int size, int64_t width, T* __restrict to) {
  if (width == 1)
    for (int i = 0; i < size; ++i) to[i] = from[index[i]];
  else
    for (int i = 0; i < size; ++i)
      for (int64_t j = 0; j < width; ++j) to[i * width + j] = from[index[i] * width + j];
}

}  // namespace bls
