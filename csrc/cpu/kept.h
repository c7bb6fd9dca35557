// The kept entries of some rows, packed so that the loops over them have no
// branch and can prefetch across the ends of short rows.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace bls {

struct Kept {
  static constexpr int kLookAhead = 16;  // `col` can be read this far past `size`

  int num_rows, size;
  const int32_t* row;     // [num_rows]
  const int32_t* offset;  // [num_rows + 1], into col and slot
  const int32_t* col;
  const int32_t* slot;
};

class Packer {
  using V = Vector<int32_t>;
  using Unsigned = Vector<uint32_t>;
  static constexpr int kWidth = kSize<V>;

 public:
  explicit Packer(const Edges& edges) : edges_(edges) {}

  // Packs the validated rows row_at(0 .. num_rows), which hold `size` entries.
  template <typename RowAt>
  Kept operator()(int num_rows, int64_t size, const RowAt& row_at) {
    const Edges edges = edges_;
    int32_t* col = col_.reserve(size);
    int32_t* slot = slot_.reserve(size);
    const V lane = iota<V>();
    // A slot's flag is a cache miss, so that filter waits until all are known.
    const bool* keep = edges.slot ? nullptr : edges.keep;
    Unsigned largest = {};
    int count = 0;
    for (int r = 0; r < num_rows; ++r) {
      const int32_t row = row_[r] = row_at(r);
      offset_[r] = count;
      const int64_t end = edges.end[row];
      int64_t i = edges.begin[row];
      do {
        V kept = lane < int32_t(end - i);
        if (keep)
          kept &=
              read(reinterpret_cast<const uint8_t*>(keep), i, edges.num_entries) > 0;
        const V cols = read(edges.col, i, edges.num_entries);
        largest = kMax(largest, Unsigned(cols & kept));
        compress(col + count, cols, kept);
        const V slots =
            edges.slot ? read(edges.slot, i, edges.num_entries) : lane + int32_t(i);
        count += compress(slot + count, slots, kept);
      } while ((i += kWidth) < end);
    }
    offset_[num_rows] = count;
    require(count == 0 || reduce(largest, kMax) < edges.num_cols,
            "a column index is out of range");
    if (edges.slot) count = filter_by_slot(num_rows, col, slot);
    std::fill_n(col + count, Kept::kLookAhead, 0);
    return {num_rows, count, row_, offset_, col, slot};
  }

 private:
  template <typename T>
  static BLS_INLINE V read(const T* data, int64_t i, int64_t size) {
    if (__builtin_expect(i + kWidth <= size, true))
      return generate<V>([&](int lane) { return data[i + lane]; });
    V tail = {};
    for (int lane = 0; i + lane < size; ++lane) tail[lane] = data[i + lane];
    return tail;
  }

  int filter_by_slot(int num_rows, int32_t* col, int32_t* slot) {
    const int size = offset_[num_rows];
    uint32_t largest = 0;
    for (int i = 0; i < size; ++i) largest = std::max<uint32_t>(largest, slot[i]);
    require(size == 0 || largest < edges_.num_entries, "a slot is out of range");
    const bool* keep = edges_.keep;
    if (!keep) return size;
    int32_t* __restrict before = before_.reserve(size);  // kept entries before each
    for (int i = 0; i < size; ++i) before[i] = keep[slot[i]];
    int count = 0;
    for (int i = 0; i < size; ++i) {
      col[count] = col[i], slot[count] = slot[i];
      count += std::exchange(before[i], count);
    }
    before[size] = count;
    for (int r = 0; r <= num_rows; ++r) offset_[r] = before[offset_[r]];
    return count;
  }

  const Edges edges_;
  int32_t row_[Batch::kRows], offset_[Batch::kRows + 1];
  Scratch<int32_t> col_, slot_, before_;
};

// Calls body(kept, scratch) on batches of rows; `scratch` belongs to the thread.
template <typename T, typename Body>
void parallel_kept(const Edges& edges, int64_t cost, const Body& body) {
  parallel_batches(edges, cost, [&] {
    return [&, pack = Packer(edges),
            scratch = Scratch<T>()](const Batch& batch) mutable {
      const auto row_at = [first = batch.first](int r) { return first + r; };
      body(pack(batch.last - batch.first, batch.stop - batch.start, row_at), scratch);
    };
  });
}

template <typename T>
BLS_INLINE void prefetch(const T* from, int64_t size) {
  for (int64_t i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(from + i);
}

// to[i] = from[index[i]], for rows of `width` elements.
template <typename T>
void gather_rows(const T* from, const int32_t* index, int size, int64_t width,
                 T* __restrict to) {
  if (width == 1)
    for (int i = 0; i < size; ++i) to[i] = from[index[i]];
  else
    for (int i = 0; i < size; ++i)
      for (int64_t j = 0; j < width; ++j)
        to[i * width + j] = from[index[i] * width + j];
}

}  // namespace bls
