// Eq. 5 and the threshold of each row, in one pass over the edges.
#include "../distance.h"
#include "quickselect.h"
#include "rows.h"

namespace bls {
namespace {

constexpr int64_t kLongestShared = 1 << 15;  // The threads share a longer row's keys.

template <typename Real>
class Selector {
  using Key = typename Distance<Real>::Key;
  static constexpr Key kLoop = Distance<Real>::kMax, kNaN = Distance<Real>::kNaN;
  static constexpr int kWidth = kLanes<Key>;
  static constexpr int kTiny = std::min(kWidth, 8);  // rows ranked in a register

 public:
  explicit Selector(const Selection& job) : job_(job) {
    if (job.active && !*job.active) job_.numerator = job_.denominator;
    for (int degree = 0; degree <= kTiny; ++degree)
      tiny_quota_[degree] = quota(job_, degree);
  }

  void operator()(const Run& run) {
    if (run.size() == 0) {  // as for the last hop of a mini-batch
      for (int r = 0; r < run.count; ++r) write_row(run.first + r, kNaN, 0, 0);
      return;
    }
    read(run.start, run.size());
    // Rows write whole vectors of the mask, and later rows overwrite the excess.
    uint8_t* keep = job_.keep ? keep_.reserve(run.size()) : nullptr;
    for (int r = 0; r < run.count; ++r) {
      const int offset = run.offset[r], size = run.offset[r + 1] - offset;
      if (size <= kTiny) {
        select_tiny(run.first + r, offset, size, keep ? keep + offset : keep);
      } else {
        Key* keys = keys_.reserve(size);
        const int64_t loops = write_keys(run.first + r, offset, size, keys);
        select_long(run.first + r, keys, size, loops, keep ? keep + offset : keep);
      }
    }
    if (keep) std::memcpy(job_.keep + run.start, keep, run.size());
  }

  // Gathers the probabilities of these entries, class by class.
  void read(int64_t start, int64_t size) {
    col_ = col_memory_.reserve(size);
    read_columns(job_.rows, start, size, col_);
    std::fill_n(col_ + size, kWidth, 0);
    stride_ = size + kWidth;
    other_ = other_memory_.reserve(stride_ * job_.source.width);
    for (int64_t c = 0; c < job_.source.width; ++c) {
      gather(job_.source.columns(c, 1), col_, size, other_ + c * stride_);
      std::fill_n(other_ + c * stride_ + size, kWidth, 0);
    }
  }

  // Writes whole vectors. Returns the number of self loops, which rank last of all.
  int64_t write_keys(int64_t row, int64_t offset, int64_t size, Key* keys) const {
    Vector<Key> loops = {};
    for (int64_t i = 0; i < size; i += kWidth) {
      const Vector<Key> some = keys_at<kWidth>(row, offset + i);
      loops -= (some == kLoop) & (iota<Vector<Key>>() < Key(size - i));
      store(keys + i, some);
    }
    return reduce(loops, kAdd);
  }

  void select_long(int64_t row, Key* keys, int64_t size, int64_t loops, uint8_t* keep) {
    const int64_t degree = size - loops, wanted = quota(job_, degree);
    const Key threshold =
        wanted < degree ? quickselect(keys, size, wanted, spare_.reserve(size)) : kNaN;
    store(keys + size, splat<Vector<Key>>(kLoop));
    Vector<Key> kept = {};
    for (int64_t i = 0; i < size; i += kWidth) {
      const Vector<Key> some = load<Vector<Key>>(keys + i);
      kept -= some <= threshold;
      if (keep) store(keep + i, to_bytes((some <= threshold) | (some == kLoop)));
    }
    write_row(row, threshold, reduce(kept, kAdd), loops);
  }

 private:
  template <int Lanes>
  BLS_INLINE Vector<Key, Lanes> keys_at(int64_t row, int64_t offset) const {
    using Reals = Vector<Real, Lanes>;
    using Keys = Vector<Key, Lanes>;
    const Real* own = job_.target.row<Real>(row);
    Reals sum = magnitude(load<Reals>(other_ + offset) - own[0]);
    for (int64_t c = 1; c < job_.source.width; ++c)
      sum = magnitude(sum +
                      magnitude(load<Reals>(other_ + c * stride_ + offset) - own[c]));
    const auto is_loop = load<Vector<int32_t, Lanes>>(col_ + offset) ==
                         int32_t(job_.rows.loops ? row : -1);
    return __builtin_convertvector(is_loop, Keys) ? splat<Keys>(kLoop)
                                                  : kMin(Keys(sum), splat<Keys>(kNaN));
  }

  BLS_INLINE void select_tiny(int64_t row, int offset, int size, uint8_t* keep) {
    using Keys = Vector<Key, kTiny>;
    const Keys keys =
        iota<Keys>() < size ? keys_at<kTiny>(row, offset) : splat<Keys>(kLoop);
    const int degree = __builtin_popcount(bitmask(keys != kLoop));
    Keys rank = {};
#pragma GCC unroll 8
    for (int other = 0; other < kTiny; ++other) rank -= keys[other] < keys;
    const Key wanted = tiny_quota_[degree];
    const Keys kept = rank < wanted;
    if (keep) store(keep, to_bytes(kept | (keys == kLoop)));
    const Key threshold =
        std::max(reduce(Keys(keys & kept), kMax), -Key(wanted == degree) & kNaN);
    write_row(row, threshold, __builtin_popcount(bitmask(kept)), size - degree);
  }

  BLS_INLINE void write_row(int64_t row, Key threshold, int64_t kept, int64_t loops) {
    *job_.threshold.row<Real>(row) = load<Real>(&threshold);
    job_.degree[row] = kept;
    job_.degree[job_.rows.num_rows + row] = kept + loops;
  }

  Selection job_;
  Key tiny_quota_[kTiny + 1];
  Scratch<int32_t> col_memory_;
  Scratch<Real> other_memory_;
  Scratch<Key> keys_, spare_;
  Scratch<uint8_t> keep_;
  int32_t* col_ = nullptr;
  Real* other_ = nullptr;
  int64_t stride_ = 0;  // between the classes of other_
};

template <typename Real>
void select_hub(const Selection& job, int64_t row) {
  constexpr int64_t kPiece = 1 << 12;
  const int64_t start = job.rows.ptr[row], size = job.rows.ptr[row + 1] - start;
  require(size < INT32_MAX - kPiece, "a node has 2^31 or more neighbours");
  Scratch<typename Distance<Real>::Key> memory;
  auto* keys = memory.reserve(size);
  std::atomic<int64_t> loops{0};
  parallel_tasks((size + kPiece - 1) / kPiece, [&] {
    return [&, selector = Selector<Real>(job)](int64_t piece) mutable {
      const int64_t offset = piece * kPiece, count = std::min(kPiece, size - offset);
      selector.read(start + offset, count);
      loops += selector.write_keys(row, 0, count, keys + offset);
    };
  });
  Scratch<uint8_t> mask;
  uint8_t* keep = job.keep ? mask.reserve(size) : nullptr;
  Selector<Real>(job).select_long(row, keys, size, loops, keep);
  if (keep) std::memcpy(job.keep + start, keep, size);
}

}  // namespace

void run(const Selection& job) {
  with_real(job.source.type, [&]<typename Real>(Real) {
    for (const int32_t hub : parallel_runs(
             job.rows, 0, job.rows.num_rows, {job.source.width, kLongestShared},
             [&](int64_t) { return Selector<Real>(job); }))
      select_hub<Real>(job, hub);
  });
}

}  // namespace bls
