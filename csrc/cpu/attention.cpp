// Attention in one pass over the edges. A row's softmax is a state that merges: the
// top score so far, and the sums of the weights and of the values relative to it.
#include "scores.h"

namespace bls {
namespace {

template <typename Real>
class Attender final : public Scorer<Real> {
  using Base = Scorer<Real>;
  using Base::head_of, Base::kWidth;
  using typename Base::PerEntry;
  using typename Base::V;

  struct Softmax {  // It follows the sum of the values.
    Real top, total;
    bool has_entries;
  };

 public:
  static int64_t state_bytes(const Attention& job) { return Base::sum_bytes(job) + 64; }

  explicit Attender(const AttentionForward& job)
      : Base(job),
        job_(job),
        sum_bytes_(Base::sum_bytes(job)),
        bytes_(state_bytes(job)) {}

  Inputs inputs(int64_t head) const override {
    const Matrix value = head_of(job_.value, head), key = head_of(job_.key, head);
    return {value, is_shared() ? Matrix{} : key};
  }

  void visit(const Batch& batch, const Inputs& inputs, int64_t head,
             char* states) override {
    const Matrix& key = inputs[is_shared() ? 0 : 1];
    Real *z = z_, *weight = weight_;
    if (job_.score == Score::kScalar) gather(key, batch.col, batch.size, z);
    this->score(batch, key, head_of(job_.query, head), head, z);

    // Each step is a loop of its own, so that short rows do not wait for each other.
    constexpr Real kLowest = std::numeric_limits<Real>::lowest();
    const Real slope = this->outer_slope();
    const auto score_at = [&](int i) { return leaky_relu(load<V>(z + i), slope); };
    const auto softmax_at = [&](int s) -> Softmax& {
      return softmax_of(states + batch.place[s] * bytes_);
    };
    Real top[Run::kRows], decay[Run::kRows + kWidth] = {};
    for (int s = 0; s < batch.count; ++s) {
      Softmax& softmax = softmax_at(s);
      const Real before = softmax.has_entries ? softmax.top : kLowest;
      top[s] = softmax.top =
          std::max(before, Base::fold(batch, s, kLowest, kMax, score_at));
      decay[s] = before - top[s];
      softmax.has_entries = true;
    }
    for (int s = 0; s < batch.count; s += kWidth)
      store(decay + s, exponential(load<V>(decay + s)));
    Base::spread(batch, weight, [&](int s) { return top[s]; });
    for (int i = 0; i < batch.size; i += kWidth)
      store(weight + i, exponential(score_at(i) - load<V>(weight + i)));
    for (int s = 0; s < batch.count; ++s)
      softmax_at(s).total =
          softmax_at(s).total * decay[s] +
          Base::fold(batch, s, 0, kAdd, [&](int i) { return load<V>(weight + i); });

    this->drop(batch, head, weight);
    read_features<Real>(Reading::kWeighted, batch,
                        {.x = inputs[0],
                         .weight = weight,
                         .decay = decay,
                         .sums = states,
                         .state_bytes = bytes_});
  }

  void merge(char* state, const char* other) const override {
    Softmax& a = softmax_of(state);
    const Softmax b = load<Softmax>(other + sum_bytes_);
    const Real top = std::max(a.top, b.top);
    const Real of_a = std::exp(a.top - top), of_b = std::exp(b.top - top);
    for (int64_t i = 0; i < sum_bytes_; i += sizeof(V))
      store(state + i, load<V>(state + i) * of_a + load<V>(other + i) * of_b);
    a = {top, a.total * of_a + b.total * of_b, true};
  }

  void finish(const int32_t* rows, int64_t count, int64_t head,
              const char* states) const override {
    const Matrix out = head_of(job_.out, head), plain = head_of(job_.plain, head);
    const Matrix bias = head_of(job_.bias, head), kept = head_of(job_.softmax, head);
    with_storage<Real>(out.type, [&]<typename S>(S) {
      const typename S::RowAccess access(out.width);
      for (int64_t r = 0; r < count; ++r) {
        const char* state = states + r * bytes_;
        const Softmax softmax = load<Softmax>(state + sum_bytes_);
        const Real inverse = softmax.total == 0 ? 0 : 1 / softmax.total;
        const int64_t row = rows[r];
        kept.row<Real>(row)[kTop] = softmax.top;
        kept.row<Real>(row)[kInverseSum] = inverse;
        for (int64_t v = 0; v <= access.last; ++v) {
          const V mean = load<V>(state + v * sizeof(V)) * inverse;
          if (plain) access.write(plain, row, v, mean);
          access.write(out, row, v, bias ? mean + access.read(bias, 0, v) : mean);
        }
      }
    });
  }

 private:
  bool is_shared() const {
    return job_.score != Score::kScalar && job_.key.data == job_.value.data &&
           job_.key.stride == job_.value.stride;
  }

  Softmax& softmax_of(char* state) const {
    return *reinterpret_cast<Softmax*>(state + sum_bytes_);
  }

  const AttentionForward& job_;
  const int64_t sum_bytes_, bytes_;
  PerEntry z_, weight_;
};

template <typename S>
void compute_terms(const AttentionTerms job, int64_t first, int64_t last) {
  using Real = typename S::Real;
  const typename S::RowAccess access(job.channels);
  for (int64_t row = first; row < last; ++row)
    for (int64_t head = 0; head < job.heads; ++head) {
      const Matrix plain = job.plain.columns(head * job.channels, job.channels);
      const Matrix grad = job.grad.columns(head * job.channels, job.channels);
      typename S::V dot = {};
      for (int64_t v = 0; v <= access.last; ++v)
        dot += access.read(plain, row, v) * access.read(grad, row, v);
      Real* terms = job.terms.row<Real>(row) + head * kTerms;
      std::copy_n(job.softmax.row<Real>(row) + 2 * head, 2, terms);
      terms[kMeanDot] = reduce(dot, kAdd);
      terms[kScalarQuery] = job.query ? job.query.row<Real>(row)[head] : 0;
    }
}

}  // namespace

void run(const AttentionForward& job) {
  with_real(job.value.type, [&]<typename Real>(Real) {
    walk_heads(job, Attender<Real>::state_bytes(job), false,
               [&](int64_t) { return std::make_unique<Attender<Real>>(job); });
  });
}

void run(const AttentionTerms& job) {
  const int64_t step = 1 + (1 << 17) / job.plain.width;
  with_real(job.plain.type, [&]<typename Real>(Real) {
    with_storage<Real>(job.plain.type, [&]<typename S>(S) {
      parallel_tasks((job.num_rows + step - 1) / step, [&] {
        return [&](int64_t task) {
          compute_terms<S>(job, task * step, std::min(job.num_rows, (task + 1) * step));
        };
      });
    });
  });
}

}  // namespace bls
