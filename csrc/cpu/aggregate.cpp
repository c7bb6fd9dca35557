// Sums, counts and dot products over the kept neighbours of each row.
#include "storage.h"
#include "tiles.h"

namespace bls {
namespace {

// A pass sums this much of each feature row. ops/aggregate.py plans blocks for it.
constexpr int64_t kPassBytes = 256;

template <typename Real>
class Summer final : public Visitor {
  using V = Vector<Real>;

 public:
  // The number of features in a pass.
  static int64_t step_of(const Matrix& x) {
    return std::min(kPassBytes / bytes_of(x.type), round_up(x.width, kLanes<Real>));
  }

  explicit Summer(const Aggregation& job) : job_(job), step_(step_of(job.x)) {}

  Inputs inputs(int64_t pass) const override {
    return {slice(job_.x, pass), job_.col_scale};
  }

  // Scaling a block's copy once saves scaling each entry. It would round a half.
  void prepare(Inputs& inputs, int64_t num_rows) const override {
    const Matrix x = inputs[0], scale = inputs[1];
    if (!scale || bytes_of(x.type) != sizeof(Real) || x.stride % sizeof(V)) return;
    for (int64_t row = 0; row < num_rows; ++row) {
      const Real factor = *scale.row<Real>(row);
      for (int64_t c = 0; c < x.width; c += kSize<V>)
        store(x.row<Real>(row) + c, load<V>(x.row<Real>(row) + c) * factor);
    }
    inputs[1] = {};
  }

  void visit(const Batch& batch, const Inputs& inputs, int64_t, char* states) override {
    const Matrix& scale = inputs[1];
    if (job_.weight) gather(job_.weight, batch.slot, batch.size, weight_);
    if (scale) gather(scale, batch.col, batch.size, job_.weight ? scale_ : weight_);
    if (scale && job_.weight)
      for (int i = 0; i < batch.size; ++i) weight_[i] *= scale_[i];
    read_features<Real>(scale || job_.weight ? Reading::kWeighted : Reading::kSum,
                        batch,
                        {.x = inputs[0],
                         .weight = weight_,
                         .sums = states,
                         .state_bytes = state_bytes()});
  }

  void merge(char* state, const char* other) const override {
    add_state<Real>(state, other, state_bytes());
  }

  void finish(const int32_t* rows, int64_t count, int64_t pass,
              const char* states) const override {
    const Matrix out = slice(job_.out, pass), base = slice(job_.base, pass);
    const Matrix row_scale = job_.row_scale;
    const Real base_scale = job_.base_scale ? *job_.base_scale.row<Real>(0) : 1;
    const int64_t first = job_.first, bytes = state_bytes();
    with_storage<Real>(out.type, [&]<typename S>(S) {
      const typename S::RowAccess access(out.width);
      for (int64_t r = 0; r < count; ++r) {
        const int64_t row = rows[r];
        const Real scale = row_scale ? *row_scale.row<Real>(row) : 1;
        for (int64_t v = 0; v <= access.last; ++v) {
          V sum = load<V>(states + r * bytes + v * sizeof(V)) * scale;
          if (base) sum += access.read(base, row, v) * base_scale;
          access.write(out, row - first, v, sum);
        }
      }
    });
  }

 private:
  int64_t state_bytes() const { return step_ * sizeof(Real); }

  Matrix slice(const Matrix& matrix, int64_t pass) const {
    return matrix.columns(pass * step_, std::min(step_, job_.x.width - pass * step_));
  }

  const Aggregation& job_;
  const int64_t step_;
  Real weight_[Batch::kCapacity], scale_[Batch::kCapacity];
};

class Counter final : public Visitor {
 public:
  explicit Counter(const Census& job) : job_(job) {}

  void visit(const Batch& batch, const Inputs&, int64_t, char* states) override {
    int32_t* count = reinterpret_cast<int32_t*>(states);
    for (int s = 0; s < batch.count; ++s)
      count[batch.place[s]] += batch.offset[s + 1] - batch.offset[s];
    if (bool* keep = job_.keep)
      for (int i = 0; i < batch.size; ++i) keep[batch.slot[i]] = true;
  }

  void merge(char* state, const char* other) const override {
    add_state<int32_t>(state, other, sizeof(int32_t));
  }

  void finish(const int32_t* rows, int64_t count, int64_t,
              const char* states) const override {
    for (int64_t r = 0; job_.degree && r < count; ++r)
      job_.degree[rows[r]] = load<int32_t>(states + r * sizeof(int32_t));
  }

 private:
  const Census& job_;
};

template <typename Real>
class Multiplier final : public Visitor {
 public:
  explicit Multiplier(const EdgeDots& job) : job_(job) {}

  Inputs inputs(int64_t) const override { return {job_.source}; }

  void visit(const Batch& batch, const Inputs& inputs, int64_t, char*) override {
    Real* lanes = lanes_.reserve(Batch::kCapacity * kLanes<Real>);
    read_features<Real>(
        Reading::kDot, batch,
        {.x = inputs[0], .own = job_.target, .dots = dots_, .lanes = lanes});
    for (int i = 0; i < batch.size; ++i) *job_.out.row<Real>(batch.slot[i]) = dots_[i];
  }

 private:
  const EdgeDots& job_;
  Scratch<Real> lanes_;
  Real dots_[Batch::kCapacity];
};

}  // namespace

void run(const Aggregation& job) {
  if (job.x.width == 0) return;
  with_real(job.x.type, [&]<typename Real>(Real) {
    const int64_t step = Summer<Real>::step_of(job.x), bytes = step * sizeof(Real);
    run(Walk{job.edges, job.first, job.last, (job.x.width + step - 1) / step, bytes,
             1 + bytes / 64, bool(job.weight), false,
             [&](int64_t) { return std::make_unique<Summer<Real>>(job); }});
  });
}

void run(const Census& job) {
  run(Walk{job.edges, 0, job.edges.num_rows, 1, sizeof(int32_t), 1, job.keep != nullptr,
           false, [&](int64_t) { return std::make_unique<Counter>(job); }});
}

void run(const EdgeDots& job) {
  if (job.source.width == 0) return;
  with_real(job.source.type, [&]<typename Real>(Real) {
    run(Walk{job.edges, 0, job.edges.num_rows, 1, 0, 2 + job.source.width / 16, true,
             false, [&](int64_t) { return std::make_unique<Multiplier<Real>>(job); }});
  });
}

}  // namespace bls
