// Making a batch of the entries that count, by testing each against its threshold.
#pragma once

#include "../distance.h"
#include "walk.h"

namespace bls {

class Packer {
  using Ints = Vector<int32_t>;
  using Floats = Vector<float>;
  static constexpr int kLoops = Batch::kLongest + 32;  // where added ones wait

 public:
  // The caller fills these, with validated indices.
  int32_t offset[Run::kRows + 1], row[Run::kRows], place[Run::kRows];
  int32_t self[Run::kRows];  // the column that is a self loop, or -1
  alignas(64) int32_t col[Batch::kCapacity] = {}, slot[Batch::kCapacity] = {};
  // What the test reads by column. The threshold is so only against the edges.
  Matrix col_prob, col_threshold;

  explicit Packer(const Walk& walk)
      : col_prob(walk.edges.col_prob),
        col_threshold(walk.edges.transposed ? walk.edges.threshold : Matrix{}),
        edges_(walk.edges),
        slots_(walk.needs_slots) {}

  // `add` and `drop` say what remains to be done about self loops.
  Batch operator()(int count, bool add, bool drop, const int32_t* node) {
    const Matrix& prob = edges_.row_prob;
    if (!prob && !add && !drop) return batch(count, offset, col, slot, node);
    if (!prob) {
      filter(count, add, drop, [](int) { return [](int) { return ~0u; }; });
    } else if (prob.width > 1 || prob.type != Type::kFloat) {
      with_real(prob.type, [&](auto real) { test_each<decltype(real)>(count); });
      filter(count, add, drop, [&](int) {
        return [&](int i) { return bitmask(load<Floats>(other_ + i) > 0); };
      });
    } else {
      filter_by_one_float(count, add, drop);
    }
    return batch(count, kept_offset_, kept_col_, kept_slot_, node);
  }

 private:
  Batch batch(int count, const int32_t* offsets, int32_t* cols, const int32_t* slots,
              const int32_t* node) const {
    std::fill_n(cols + offsets[count], Batch::kLookAhead, 0);
    return {count, offsets[count], offsets, row, place, cols, slots, node};
  }

  template <typename Real>
  void test_each(int count) {
    const Matrix &prob = edges_.row_prob, &threshold = edges_.threshold;
    for (int s = 0; s < count; ++s)
      for (int i = offset[s]; i < offset[s + 1]; ++i)
        other_[i] =
            is_near(prob.row<Real>(row[s]), col_prob.row<Real>(col[i]), prob.width,
                    col_threshold ? *col_threshold.row<Real>(col[i])
                                  : *threshold.row<Real>(row[s]));
  }

  // The usual pseudo labels, a vector of entries at a time.
  void filter_by_one_float(int count, bool add, bool drop) {
    const Matrix prob = edges_.row_prob, threshold = edges_.threshold;
    const auto near = [&](int i, float own, Floats limit) {
      const Ints key = Ints(magnitude(load<Floats>(other_ + i) - own));
      return at_most(kMin(key, splat<Ints>(Distance<float>::kNaN)), Ints(limit));
    };
    gather(col_prob, col, offset[count], other_);
    if (col_threshold) {
      gather(col_threshold, col, offset[count], limit_);
      filter(count, add, drop, [&](int s) {
        return [&, own = *prob.row<float>(row[s])](int i) {
          return near(i, own, load<Floats>(limit_ + i));
        };
      });
    } else {
      filter(count, add, drop, [&](int s) {
        const Floats limit = splat<Floats>(*threshold.row<float>(row[s]));
        return [&, limit, own = *prob.row<float>(row[s])](int i) {
          return near(i, own, limit);
        };
      });
    }
  }

  // test_of(segment)(i) gives a bit for each near entry from i on. All tests come
  // first: a store whose address waited for one would hold up the next one's loads.
  template <typename TestOf>
  void filter(int count, bool add, bool drop, const TestOf& test_of) {
    const unsigned keeps_loops = drop ? 0 : ~0u;
    int steps = 0;
    for (int s = 0; s < count; ++s) {
      kept_offset_[s] = steps;
      const int32_t loop = self[s], end = offset[s + 1];
      if (add && loop >= 0) {
        col[kLoops + s] = loop, slot[kLoops + s] = edges_.num_entries + loop;
        steps_[steps++] = {kLoops + s, 1};
      }
      const auto test = test_of(s);
      int i = offset[s];
      do {
        const unsigned loops = equal(load<Ints>(col + i), splat<Ints>(loop));
        const unsigned kept = (test(i) & ~loops) | (loops & keeps_loops);
        steps_[steps++] = {i, first_lanes<Ints>(end - i) & kept};
      } while ((i += kSize<Ints>) < end);
    }
    kept_offset_[count] = steps;
    if (slots_) pack(slot, steps, kept_slot_);
    pack(col, steps, kept_col_);
    for (int s = 0; s <= count; ++s) kept_offset_[s] = before_[kept_offset_[s]];
  }

  void pack(const int32_t* from, int steps, int32_t* to) {
    int size = 0;
    for (int k = 0; k < steps; ++k) {
      const Step step = steps_[k];
      before_[k] = size;
      size += compress(to + size, load<Ints>(from + step.first), step.kept);
    }
    before_[steps] = size;
  }

  struct Step {  // a vector of entries
    int32_t first;
    unsigned kept;
  };
  static constexpr int kSteps = Batch::kLongest / kSize<Ints> + 2 * Run::kRows + 1;

  const Edges& edges_;
  const bool slots_;
  Step steps_[kSteps];
  int32_t kept_offset_[Run::kRows + 1], before_[kSteps + 1];
  alignas(64) int32_t kept_col_[Batch::kCapacity], kept_slot_[Batch::kCapacity];
  alignas(64) float other_[Batch::kCapacity] = {}, limit_[Batch::kCapacity] = {};
};

}  // namespace bls
