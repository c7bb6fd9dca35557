// Per-edge scores and their softmax, on the kept edges only.
#include <cmath>

#include "pack.cuh"

namespace bls {

template <typename T>
__device__ T leaky_relu(T value, T slope) {
  return value > 0 ? value : value * slope;
}

// A thread for each head of each edge: no reduction across lanes.
template <typename Team, typename T, int Size>
__device__ void process(Team, const Packed<Scoring<T>, Size>& job, int64_t row,
                        Span span) {
  using P = Pack<T, Size>;
  const int lanes = lanes_for(job.heads);
  for (int64_t i = Team::rank() / lanes; i < span.size; i += Team::kSize / lanes) {
    const Entry entry = entry_of(job.edges, span, i);
    if (!entry.kept) continue;
    for (int64_t head = Team::rank() % lanes; head < job.heads; head += lanes) {
      const T* source = job.source + (entry.col * job.heads + head) * job.channels;
      const T* target = job.target + (row * job.heads + head) * job.channels;
      T sum = 0;
#pragma unroll 4
      for (int64_t c = 0; c < job.channels; c += Size) {
        P a = P::load(source + c), b = P::load(target + c);
        if (job.att) {
#pragma unroll
          for (int j = 0; j < Size; ++j) a[j] = leaky_relu(a[j] + b[j], job.slope);
          b = P::load(job.att + head * job.channels + c);
        }
#pragma unroll
        for (int j = 0; j < Size; ++j) sum += a[j] * b[j];
      }
      job.out[entry.slot * job.heads + head] = sum;
    }
  }
}

template <typename Team, typename T>
__device__ void process(Team, const Softmax<T>& job, int64_t row, Span span) {
  const int lanes = lanes_for(job.heads);
  for (int64_t tile = 0; tile < job.heads; tile += lanes) {
    const int64_t head = tile + Team::rank() % lanes;
    // Calls visit(position in the per-edge arrays, score before LeakyReLU).
    const auto each_edge = [&](auto visit) {
      for (int64_t i = Team::rank() / lanes; i < span.size && head < job.heads;
           i += Team::kSize / lanes) {
        const Entry entry = entry_of(job.edges, span, i);
        if (!entry.kept) continue;
        const int64_t at = entry.slot * job.heads + head;
        visit(at, (job.source ? job.source[entry.col * job.heads + head] : 0) +
                      (job.target ? job.target[row * job.heads + head] : 0) +
                      (job.edge ? job.edge[at] : 0));
      }
    };
    T sum = 0;
    if (job.grad) {
      each_edge([&](int64_t at, T) { sum += job.alpha[at] * job.grad[at]; });
      sum = Team::reduce(sum, Add{}, lanes);
      each_edge([&](int64_t at, T z) {
        job.out[at] = job.alpha[at] * (job.grad[at] - sum) * (z > 0 ? 1 : job.slope);
      });
    } else {
      T top = -INFINITY;
      each_edge([&](int64_t, T z) { top = Max{}(top, leaky_relu(z, job.slope)); });
      top = Team::reduce(top, Max{}, lanes);
      each_edge([&](int64_t, T z) { sum += exp(leaky_relu(z, job.slope) - top); });
      sum = Team::reduce(sum, Add{}, lanes);
      each_edge([&](int64_t at, T z) {
        job.out[at] = exp(leaky_relu(z, job.slope) - top) / sum;
      });
    }
  }
}

template <typename T>
void run(const Scoring<T>& job) {
  launch_packed(job, job.source, job.target, job.att);
}

template <typename T>
void run(const Softmax<T>& job) {
  launch_rows(job);
}

BLS_INSTANTIATE(Scoring)
BLS_INSTANTIATE(Softmax)

}  // namespace bls
