// Attention in one pass over the edges, and its gradients in one for each side.
// cpu/attention.cpp and cpu/attention_backward.cpp explain the formulas.
#include <cmath>

#include "../dropout.h"
#include "walk.cuh"

namespace bls {
namespace {

template <typename Real>
__device__ Real leaky_slope(Real z, double slope) {
  return z > 0 ? 1 : Real(slope);
}

template <typename Real>
struct Scored {
  Real score, slope;  // The slope is that of GAT's LeakyReLU.
  Real kept;          // the factor of dropout

  __device__ Scored(const Attention& job, const Place& at, int64_t source,
                    int64_t target, int32_t slot)
      : slope(1), kept(job.seed ? Dropout<Real>(job, at.head)(slot) : 1) {
    if (job.score == Score::kScalar) {
      score = job.key.row<Real>(source)[at.head] + job.query.row<Real>(target)[at.head];
      if (job.edge) score += job.edge.row<Real>(slot)[at.head];
      score *= slope = leaky_slope(score, job.slope);
      return;
    }
    score =
        at.sum<Real>(job.key, source, job.query, target, [&](Real k, Real q, int c) {
          return job.att
                     ? job.att.row<Real>(0)[c] * (k + q) * leaky_slope(k + q, job.slope)
                     : k * q;
        });
  }
};

template <typename Real>
struct Attender {
  enum { kTopScore = kPack, kTotal, kHasEntries };  // after the sum of the values
  using State = Numbers<Real, kPack + 3>;
  AttentionForward job;

  __device__ void visit(State& state, const Place& at, Entry entry) const {
    const Scored<Real> edge(job, at, entry.col, at.row, entry.slot);
    if (edge.score == -Real(INFINITY)) return;
    const Pack<Real> value = at.read<Real>(job.value, entry.col);
    State one;
#pragma unroll
    for (int i = 0; i < kPack; ++i) one[i] = value[i] * edge.kept;
    one[kTopScore] = edge.score, one[kTotal] = one[kHasEntries] = 1;
    merge(state, one);
  }

  __device__ void merge(State& a, const State& b) const {
    if (!b[kHasEntries]) return;
    if (!a[kHasEntries]) return void(a = b);
    const bool rises = b[kTopScore] > a[kTopScore];
    const Real lower = exp(-fabs(a[kTopScore] - b[kTopScore]));
    const Real of_a = rises ? lower : 1, of_b = rises ? 1 : lower;
#pragma unroll
    for (int i = 0; i < kPack; ++i) a[i] = a[i] * of_a + b[i] * of_b;
    a[kTotal] = a[kTotal] * of_a + b[kTotal] * of_b;
    if (rises) a[kTopScore] = b[kTopScore];
  }

  __device__ void finish(const State& state, const Place& at) const {
    const Real inverse = state[kHasEntries] ? 1 / state[kTotal] : 0;
    if (at.is_leader()) {
      job.softmax.row<Real>(at.row)[2 * at.head + kTop] = state[kTopScore];
      job.softmax.row<Real>(at.row)[2 * at.head + kInverseSum] = inverse;
    }
    Pack<Real> out = state.pack(0, inverse);
    if (job.plain) at.write(job.plain, at.row, out);
    if (job.bias) {
      const Pack<Real> bias = at.read<Real>(job.bias, 0);
#pragma unroll
      for (int i = 0; i < kPack; ++i) out[i] += bias[i];
    }
    at.write(job.out, at.row, out);
  }
};

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    compute_terms(const AttentionTerms job, const Teams teams) {
  const Place at(teams);
  if (at.row >= job.num_rows) return;
  const Real dot = at.dot<Real>(job.plain, at.row, job.grad, at.row);
  if (!at.is_leader()) return;
  Real* terms = job.terms.row<Real>(at.row) + at.head * kTerms;
  const Real* softmax = job.softmax.row<Real>(at.row) + 2 * at.head;
  terms[kTop] = softmax[kTop], terms[kInverseSum] = softmax[kInverseSum];
  terms[kMeanDot] = dot;
  terms[kScalarQuery] = job.query ? job.query.row<Real>(at.row)[at.head] : 0;
}

template <typename Real>
struct Differentiator {
  using State = Numbers<Real, 2 * kPack>;  // the own side's gradient, then the value's
  AttentionBackward job;

  __device__ void visit(State& state, const Place& at, Entry entry) const {
    const bool at_sources = job.edges.transposed;
    const int64_t source = at_sources ? at.row : entry.col;
    const int64_t target = at_sources ? entry.col : at.row;
    const Scored<Real> edge(job, at, source, target, entry.slot);
    const Real* terms = job.terms.row<Real>(target) + at.head * kTerms;
    const Real alpha = exp(edge.score - terms[kTop]) * terms[kInverseSum];
    const Real dot = at.dot<Real>(job.grad, target, job.value, source);
    const Real slope = alpha * (edge.kept * dot - terms[kMeanDot]) * edge.slope;
    if (at_sources) {
      const Pack<Real> grad = at.read<Real>(job.grad, target);
#pragma unroll
      for (int i = 0; i < kPack; ++i) state[kPack + i] += alpha * edge.kept * grad[i];
    }
    if (job.score == Score::kScalar) {
      state[0] += slope;
      if (job.grad_edge && at.is_leader())
        job.grad_edge.row<Real>(entry.slot)[at.head] = slope;
      return;
    }
    const Pack<Real> key = at.read<Real>(job.key, source);
    const Pack<Real> query = at.read<Real>(job.query, target);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      state[i] += slope * (job.att      ? leaky_slope(key[i] + query[i], job.slope)
                           : at_sources ? query[i]
                                        : key[i]);
  }

  __device__ void merge(State& state, const State& other) const { state.add(other); }

  __device__ void finish(const State& state, const Place& at) const {
    if (job.grad_value) at.write(job.grad_value, at.row, state.pack(kPack));
    if (job.score != Score::kScalar)
      at.write(job.grad_own, at.row, state.pack(0));
    else if (at.is_leader())
      job.grad_own.row<Real>(at.row)[at.head] = state[0];
  }
};

}  // namespace

void run(const AttentionForward& job) {
  const Teams teams = teams_for(0, job.edges.num_rows, job.heads, job.channels);
  with_real(job.value.type,
            [&](auto real) { walk(Attender<decltype(real)>{job}, teams); });
}

void run(const AttentionTerms& job) {
  Teams teams = teams_for(0, job.num_rows, job.heads, job.channels);
  teams.tiles = 1;  // A dot product covers them all.
  with_real(job.plain.type, [&](auto real) {
    Launcher(job.device)(compute_terms<decltype(real)>, job.num_rows * job.heads,
                         kThreads / teams.size(), job, teams);
  });
}

void run(const AttentionBackward& job) {
  Teams teams = teams_for(0, job.edges.num_rows, job.heads, job.channels);
  if (job.score == Score::kScalar && !job.edges.transposed) teams.tiles = 1;
  with_real(job.value.type,
            [&](auto real) { walk(Differentiator<decltype(real)>{job}, teams); });
}

}  // namespace bls
