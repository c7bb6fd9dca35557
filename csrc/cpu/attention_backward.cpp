// The gradients of attention. Each weight is computed again from its target's terms:
//
//   alpha = exp(score - top) / sum,   d score = alpha * (grad . value - grad . out).
#include "scores.h"

namespace bls {
namespace {

template <typename Real>
class Differentiator final : public Scorer<Real> {
  using Base = Scorer<Real>;
  using Base::head_of, Base::kWidth;
  using typename Base::PerEntry;
  using typename Base::V;
  enum Input { kFeatures, kOther, kOtherTerms };

 public:
  // A state holds the gradient of the row's value, if any, then that of its own side.
  static int64_t value_bytes(const Attention& job) {
    return job.edges.transposed ? Base::sum_bytes(job) : 0;
  }
  static int64_t state_bytes(const Attention& job) {
    return value_bytes(job) + (job.score == Score::kScalar ? 64 : Base::sum_bytes(job));
  }

  // `at_targets` is this thread's [heads, targets] sum for grad_query, or null.
  Differentiator(const AttentionBackward& job, Real* at_targets)
      : Base(job),
        job_(job),
        at_sources_(job.edges.transposed),
        scalar_(job.score == Score::kScalar),
        value_bytes_(value_bytes(job)),
        bytes_(state_bytes(job)),
        at_targets_(at_targets) {}

  Inputs inputs(int64_t head) const override {
    if (!at_sources_) return {head_of(job_.value, head), head_of(job_.key, head)};
    return {head_of(job_.grad, head), scalar_ ? Matrix{} : head_of(job_.query, head),
            head_of(job_.terms, head)};
  }

  void visit(const Batch& batch, const Inputs& inputs, int64_t head,
             char* states) override {
    Real *z = terms_[kScalarQuery], *alpha = alpha_, *slope = slope_;
    const Matrix own = head_of(at_sources_ ? job_.key : job_.query, head);
    read_terms(batch, inputs, head);
    this->score(batch, inputs[kOther], own, head, z);
    const Real outer = this->outer_slope();
    for (int i = 0; i < batch.size; i += kWidth) {
      const V before = leaky_relu(load<V>(z + i), outer) - load<V>(terms_[kTop] + i);
      store(alpha + i, exponential(before) * load<V>(terms_[kInverseSum] + i));
    }

    Real* weight = alpha;
    if (job_.seed) {
      std::copy_n(alpha, batch.size, weight = terms_[kTop]);
      this->drop(batch, head, weight);
    }
    read_features<Real>(at_sources_ ? Reading::kWeightedAndDot : Reading::kDot, batch,
                        {.x = inputs[kFeatures],
                         .own = head_of(at_sources_ ? job_.value : job_.grad, head),
                         .weight = weight,
                         .sums = states,
                         .state_bytes = bytes_,
                         .dots = slope,
                         .lanes = this->lanes_});
    for (int i = 0; i < batch.size; i += kWidth) {
      const V change = load<V>(weight + i) * load<V>(slope + i) -
                       load<V>(alpha + i) * load<V>(terms_[kMeanDot] + i);
      store(slope + i, load<V>(z + i) > 0 ? change : change * outer);
    }

    if (scalar_) return add_scalars(batch, head, states + value_bytes_);
    read_features<Real>(
        job_.score == Score::kDot ? Reading::kWeighted : Reading::kGated, batch,
        {.x = inputs[kOther],
         .own = own,
         .weight = slope,
         .sums = states + value_bytes_,
         .state_bytes = bytes_,
         .slope = Base::slope_});
  }

  void merge(char* state, const char* other) const override {
    add_state<Real>(state, other, bytes_);
  }

  void finish(const int32_t* rows, int64_t count, int64_t head,
              const char* states) const override {
    if (at_sources_) write(head_of(job_.grad_value, head), rows, count, states);
    write(head_of(job_.grad_own, head), rows, count, states + value_bytes_);
  }

 private:
  // Gives each entry its target's terms and, for kScalar, its column's scalar.
  void read_terms(const Batch& batch, const Inputs& inputs, int64_t head) {
    if (at_sources_) {
      gather(inputs[kOtherTerms], batch.col, batch.size, gathered_);
      for (int i = 0; i < batch.size; ++i)
        for (int term = 0; term < kTerms; ++term)
          terms_[term].values[i] = gathered_[i][term];
      return;
    }
    const Matrix terms = head_of(job_.terms, head);
    for (const int term : {kTop, kInverseSum, kMeanDot})
      Base::spread(batch, terms_[term],
                   [&](int s) { return terms.row<Real>(batch.row[s])[term]; });
    if (scalar_)
      gather<Real>(inputs[kOther], batch.col, batch.size, terms_[kScalarQuery]);
  }

  void add_scalars(const Batch& batch, int64_t head, char* states) {
    const Real* slope = slope_;
    for (int s = 0; s < batch.count; ++s)
      *reinterpret_cast<Real*>(states + batch.place[s] * bytes_) +=
          Base::fold(batch, s, 0, kAdd, [&](int i) { return load<V>(slope + i); });
    if (job_.grad_edge)
      for (int i = 0; i < batch.size; ++i)
        job_.grad_edge.row<Real>(batch.slot[i])[head] = slope[i];
    if (!at_targets_) return;
    Real* sums = at_targets_ + head * job_.edges.num_cols;
    const int32_t *col = batch.col, *node = batch.node;
#pragma GCC unroll 4
    for (int i = 0; i < batch.size; ++i) sums[node ? node[col[i]] : col[i]] += slope[i];
  }

  void write(const Matrix out, const int32_t* rows, int64_t count,
             const char* states) const {
    with_storage<Real>(out.type, [&]<typename S>(S) {
      const typename S::RowAccess access(out.width);
      for (int64_t r = 0; r < count; ++r)
        for (int64_t v = 0; v <= access.last; ++v)
          access.write(out, rows[r], v, load<V>(states + r * bytes_ + v * sizeof(V)));
    });
  }

  const AttentionBackward& job_;
  const bool at_sources_, scalar_;
  const int64_t value_bytes_, bytes_;
  Real* const at_targets_;
  PerEntry terms_[kTerms], alpha_, slope_;  // the slope of the loss in each score
  std::array<Real, kTerms> gathered_[Batch::kCapacity];
};

template <typename Real>
void differentiate(const AttentionBackward& job) {
  const int64_t targets = job.edges.num_cols, size = job.heads * targets;
  std::vector<Scratch<Real>> sums(job.grad_query ? num_threads() : 0);
  const auto sum_of = [&](int64_t thread) -> Real* {
    if (sums.empty()) return nullptr;
    if (sums[thread].capacity() < 0) std::fill_n(sums[thread].reserve(size), size, 0);
    return sums[thread].reserve(size);
  };
  walk_heads(job, Differentiator<Real>::state_bytes(job), !sums.empty(),
             [&](int64_t thread) {
               return std::make_unique<Differentiator<Real>>(job, sum_of(thread));
             });
  if (sums.empty()) return;

  std::vector<const Real*> used;
  for (Scratch<Real>& sum : sums)
    if (sum.capacity() >= 0) used.push_back(sum.reserve(size));
  constexpr int64_t kStep = 1 << 15;
  parallel_tasks((targets + kStep - 1) / kStep, [&] {
    return [&](int64_t task) {
      for (int64_t i = task * kStep; i < std::min(targets, (task + 1) * kStep); ++i)
        for (int64_t head = 0; head < job.heads; ++head) {
          Real total = 0;
          for (const Real* sum : used) total += sum[head * targets + i];
          job.grad_query.row<Real>(i)[head] = total;
        }
    };
  });
}

}  // namespace

void run(const AttentionBackward& job) {
  with_real(job.value.type, [&]<typename Real>(Real) { differentiate<Real>(job); });
}

}  // namespace bls
