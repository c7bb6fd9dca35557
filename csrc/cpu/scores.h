// What both passes of attention do to a batch: its scores, and its dropout.
#pragma once

#include "../dropout.h"
#include "storage.h"
#include "tiles.h"

namespace bls {

// Each pass of the walk is one head.
template <typename Real>
class Scorer : public Visitor {
 public:
  // The bytes of a head's sum, in whole vectors.
  static int64_t sum_bytes(const Attention& job) {
    return round_up(job.channels, kLanes<Real>) * sizeof(Real);
  }

 protected:
  using V = Vector<Real>;
  static constexpr int kWidth = kSize<V>;
  struct alignas(64) PerEntry {
    Real values[Batch::kCapacity] = {};
    operator Real*() { return values; }
  };

  explicit Scorer(const Attention& job)
      : attention_(job),
        slope_(job.slope),
        lanes_(lane_memory_.reserve(Batch::kCapacity * kWidth)) {
    if (!job.att) return;
    const int64_t padded = round_up(job.channels, kWidth);
    att_.resize(job.heads * padded);
    for (int64_t head = 0; head < job.heads; ++head)
      std::copy_n(job.att.row<Real>(0) + head * job.channels, job.channels,
                  &att_[head * padded]);
  }

  Matrix head_of(const Matrix& matrix, int64_t head) const {
    const int64_t width = matrix.width / attention_.heads;
    return matrix.columns(head * width, width);
  }

  // to[i] = value_of(the segment of entry i)
  template <typename ValueOf>
  static void spread(const Batch& batch, Real* to, const ValueOf& value_of) {
    for (int s = 0; s < batch.count; ++s) {
      const V value = splat<V>(value_of(s));
      const int end = batch.offset[s + 1];
      int i = batch.offset[s];
      do store(to + i, value);
      while ((i += kWidth) < end);
    }
  }

  // Folds f(i), the vector of the entries from i on, over a segment.
  template <typename F, typename Combine>
  static BLS_INLINE Real fold(const Batch& batch, int s, Real neutral,
                              const Combine& combine, const F& f) {
    V result = splat<V>(neutral);
    const int end = batch.offset[s + 1];
    int i = batch.offset[s];
    do result = combine(result, iota<V>() < Real(end - i) ? f(i) : splat<V>(neutral));
    while ((i += kWidth) < end);
    return reduce(result, combine);
  }

  // For kScalar, z holds the columns' scalars and becomes the sum before LeakyReLU.
  // For the others, `other` is the columns' features and z becomes the score.
  void score(const Batch& batch, const Matrix& other, const Matrix& own, int64_t head,
             Real* z) {
    const Attention& job = attention_;
    if (job.score != Score::kScalar) {
      const bool additive = job.score == Score::kAdditive;
      const Real* att = additive ? &att_[head * att_.size() / job.heads] : nullptr;
      return read_features<Real>(additive ? Reading::kAdditive : Reading::kDot, batch,
                                 {.x = other,
                                  .own = own,
                                  .dots = z,
                                  .lanes = lanes_,
                                  .att = att,
                                  .slope = slope_});
    }
    Real* term = term_;
    const auto add_term = [&] {
      for (int i = 0; i < batch.size; i += kWidth)
        store(z + i, load<V>(z + i) + load<V>(term + i));
    };
    spread(batch, term, [&](int s) { return *own.row<Real>(batch.row[s]); });
    add_term();
    if (!job.edge) return;
    gather(head_of(job.edge, head), batch.slot, batch.size, term);
    add_term();
  }

  // The slope of what follows `score`.
  Real outer_slope() const { return attention_.score == Score::kScalar ? slope_ : 1; }

  void drop(const Batch& batch, int64_t head, Real* __restrict values) const {
    if (!attention_.seed) return;
    const Dropout<Real> dropout(attention_, head);
    for (int i = 0; i < batch.size; ++i) values[i] *= dropout(batch.slot[i]);
  }

  const Attention& attention_;
  const Real slope_;
  Scratch<Real> lane_memory_;
  Real* const lanes_;

 private:
  std::vector<Real> att_;
  PerEntry term_;
};

template <typename MakeVisitor>
void walk_heads(const Attention& job, int64_t state_bytes, bool fixed_order,
                const MakeVisitor& make_visitor) {
  run(Walk{job.edges, 0, job.edges.num_rows, job.heads, state_bytes,
           4 + job.channels / 16, job.edge || job.seed, fixed_order, make_visitor});
}

}  // namespace bls
