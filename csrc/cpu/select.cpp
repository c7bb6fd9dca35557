// Eq. 5 and the top-rho selection of each row, in one pass over the edges.
#include "../distance.h"
#include "parallel.h"
#include "quickselect.h"

namespace bls {
namespace {

template <typename Index, typename Prob>
class Selector {
  using Real = typename Distance<Prob>::Real;
  using Key = typename Distance<Prob>::Key;
  static constexpr int kWidth = kLanes<Key>;
  static constexpr int kTiny = std::min(kWidth, 8);  // rows ranked in a register
  static constexpr int kBytes = 32;                  // of the mask per step
  // Short rows alone would keep too few cache misses in flight.
  static constexpr int kLookAhead = 48;

 public:
  explicit Selector(const Selection<Index, Prob>& job) : job_(job) {
    for (int degree = 0; degree <= kTiny; ++degree) {
      tiny_quota_[degree] = quota(degree);
      if (quota(degree) == degree) whole_degree_ = degree;
    }
  }

  void operator()(const Batch& batch) {
    const Rows<Index> rows = job_.rows;
    const int64_t size = batch.stop - batch.start;
    const uint32_t* col = read_columns(batch);
    // Rows write whole vectors of the mask. What they overrun is set to true,
    // which is right for gaps and whole rows, and later rows overwrite it.
    uint8_t* keep = keep_.reserve(size);
    std::memset(keep, true, size);

    // Listing the rows that drop something avoids a branch that cannot be
    // predicted on sparse graphs.
    int32_t todo[Batch::kRows];
    int count = 0;
    for (int64_t row = batch.first, whole = whole_degree_; row < batch.last; ++row) {
      todo[count] = row - batch.first;
      count += rows.end[row] - rows.begin[row] > whole;
    }
    for (int i = 0; i < count; ++i) {
      const int64_t row = batch.first + todo[i];
      const int64_t offset = rows.begin[row] - batch.start;
      const int64_t degree = rows.end[row] - rows.begin[row];
      if (degree <= kTiny)
        select_tiny(row, col + offset, degree, keep + offset);
      else
        select_long(row, col + offset, degree, keep + offset);
    }
    if (size) std::memcpy(job_.keep + batch.start, keep, size);
  }

 private:
  int64_t quota(int64_t degree) const {
    return (degree * job_.numerator - 1 + job_.denominator) / job_.denominator;
  }

  // A validated and padded copy, which a vector can read past a row's end.
  const uint32_t* read_columns(const Batch& batch) {
    using Unsigned = std::make_unsigned_t<Index>;
    const int64_t size = batch.stop - batch.start;
    require(size < INT32_MAX - kBytes, "a node has 2^31 or more neighbours");
    const Index* __restrict from = job_.rows.col + batch.start;
    uint32_t* __restrict col = col_.reserve(size);
    const Unsigned last =
        std::min<int64_t>(job_.rows.num_cols - 1, std::numeric_limits<Index>::max());
    Unsigned signs = 0;
    for (int64_t i = 0; i < size; ++i) {
      col[i] = from[i];
      signs |= from[i] | (last - from[i]);
    }
    require(Index(signs) >= 0, "a column index is out of range");
    std::fill_n(col + size, kLookAhead + 16, 0);
    for (int i = 0; i < kLookAhead; ++i)
      __builtin_prefetch(job_.source + col[i] * job_.classes);
    return col;
  }

  template <int Lanes>
  static BLS_INLINE Vector<Key, Lanes> distances(const Prob* source, const Prob* target,
                                                 int64_t classes, const uint32_t* col) {
    using Reals = Vector<Real, Lanes>;
    using Keys = Vector<Key, Lanes>;
    const auto magnitude = [](Reals value) {
      return Keys(value) & Distance<Prob>::kMax;
    };
    const auto term = [&](int64_t c) {
      const Reals other =
          generate<Reals>([&](int lane) { return source[col[lane] * classes + c]; });
      return magnitude(other - Real(target[c]));
    };
    Keys sum = term(0);
    for (int64_t c = 1; c < classes; ++c) sum = magnitude(Reals(sum) + Reals(term(c)));
    return kMin(sum, splat<Keys>(Distance<Prob>::kNaN));
  }

  // Calls body(classes), with a constant in the usual cases.
  template <typename Body>
  BLS_INLINE void with_classes(const Body& body) const {
    if (job_.classes == 1)
      body(std::integral_constant<int64_t, 1>{});
    else if (job_.classes == 2)
      body(std::integral_constant<int64_t, 2>{});
    else
      body(job_.classes);
  }

  BLS_INLINE void select_tiny(int64_t row, const uint32_t* col, int degree,
                              uint8_t* keep) {
    using Keys = Vector<Key, kTiny>;
    const Keys lane = iota<Keys>(), beyond = lane >= degree;
    Keys keys;
    with_classes([&](auto classes) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i)
        __builtin_prefetch(job_.source + col[kLookAhead + i] * classes);
      keys = distances<kTiny>(job_.source, job_.target + row * classes, classes, col);
    });
    keys = kMax(keys, beyond & Distance<Prob>::kNaN);
    Keys rank = {};
#pragma GCC unroll 8
    for (int other = 0; other < kTiny; ++other) rank -= keys[other] < keys;
    const Keys kept = (rank < tiny_quota_[degree]) | beyond;
    store(keep, to_bytes(kept));
  }

  void select_long(int64_t row, const uint32_t* col, int64_t degree, uint8_t* keep) {
    Key* keys = keys_.reserve(degree);
    with_classes([&, source = job_.source, target = job_.target](auto classes) {
      for (int64_t i = 0; i < degree; i += kWidth)
        store(keys + i,
              distances<kWidth>(source, target + row * classes, classes, col + i));
    });
    const auto threshold =
        quickselect(keys, degree, quota(degree), spare_.reserve(degree));

    std::fill_n(keys + degree, kBytes, -1);
    write_mask(keys, 0, degree, threshold, keep);
  }

  static BLS_INLINE void write_mask(const Key* __restrict keys, int64_t from,
                                    int64_t to, Key limit, uint8_t* __restrict keep) {
    for (int64_t i = from; i < to; i += kBytes)
      for (int j = 0; j < kBytes; ++j) keep[i + j] = keys[i + j] <= limit;
  }

  const Selection<Index, Prob> job_;
  Key tiny_quota_[kTiny + 1];
  int whole_degree_ = 0;  // Rows up to this degree keep every edge.
  Scratch<uint32_t> col_;
  Scratch<Key> keys_, spare_;
  Scratch<uint8_t> keep_;
};

}  // namespace

template <typename Index, typename Prob>
void run(const Selection<Index, Prob>& job) {
  const Rows<Index>& rows = job.rows;
  parallel_batches(rows, job.classes, [&] { return Selector<Index, Prob>(job); });
  std::fill_n(job.keep, rows.num_rows ? rows.begin[0] : rows.num_entries, true);
}

BLS_INSTANTIATE_SELECTION(int32_t)
BLS_INSTANTIATE_SELECTION(int64_t)

}  // namespace bls
