// Sums, counts and dot products over the kept neighbours of each row.
#include "walk.cuh"

namespace bls {
namespace {

template <typename Real>
__device__ Real factor(const Matrix& column, int64_t index) {
  return column ? *column.row<Real>(index) : 1;
}

template <typename Real>
struct Summer {
  using State = Numbers<Real, kPack>;
  Aggregation job;

  __device__ void visit(State& sum, const Place& at, Entry entry) const {
    const Pack<Real> x = at.read<Real>(job.x, entry.col);
    const Real weight =
        factor<Real>(job.weight, entry.slot) * factor<Real>(job.col_scale, entry.col);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] += weight * x[i];
  }

  __device__ void merge(State& sum, const State& other) const { sum.add(other); }

  __device__ void finish(const State& sum, const Place& at) const {
    Pack<Real> out = sum.pack(0, factor<Real>(job.row_scale, at.row));
    if (job.base) {
      const Pack<Real> base = at.read<Real>(job.base, at.row);
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        out[i] += factor<Real>(job.base_scale, 0) * base[i];
    }
    at.write(job.out, at.row - job.first, out);
  }
};

struct Counter {
  using State = Numbers<int32_t, 1>;
  Census job;

  __device__ void visit(State& count, const Place&, Entry entry) const {
    ++count[0];
    if (job.keep) job.keep[entry.slot] = true;
  }

  __device__ void merge(State& count, const State& other) const { count.add(other); }

  __device__ void finish(const State& count, const Place& at) const {
    if (job.degree) job.degree[at.row] = count[0];
  }
};

template <typename Real>
struct Multiplier {
  using State = Numbers<int32_t, 1>;  // unused
  EdgeDots job;

  __device__ void visit(State&, const Place& at, Entry entry) const {
    const Real dot = at.dot<Real>(job.source, entry.col, job.target, at.row);
    if (at.is_leader()) *job.out.row<Real>(entry.slot) = dot;
  }

  __device__ void merge(State&, const State&) const {}
  __device__ void finish(const State&, const Place&) const {}
};

__global__ void do_nothing(int) {}

}  // namespace

void run(const Probe& job) { Launcher(job.device)(do_nothing, 1, 1, 0); }

void run(const Aggregation& job) {
  with_real(job.x.type, [&](auto real) {
    walk(Summer<decltype(real)>{job}, teams_for(job.first, job.last, 1, job.x.width));
  });
}

void run(const Census& job) {
  walk(Counter{job}, teams_for(0, job.edges.num_rows, 1, 1));
}

void run(const EdgeDots& job) {
  Teams teams = teams_for(0, job.edges.num_rows, 1, job.source.width);
  teams.tiles = 1;  // A dot product covers them all.
  with_real(job.source.type,
            [&](auto real) { walk(Multiplier<decltype(real)>{job}, teams); });
}

}  // namespace bls
