// Sums over the kept neighbours of each row, without atomics.
#include "pack.cuh"

namespace bls {

template <typename Team, typename T, int Size>
__device__ void process(Team, const Packed<Aggregation<T>, Size>& job, int64_t row,
                        Span span) {
  using P = Pack<T, Size>;
  constexpr int kUnroll = 4;
  const int64_t width = job.heads * job.channels;
  const int lanes = lanes_for(width / Size), stride = Team::kSize / lanes;

  for (int64_t tile = 0; tile < width; tile += lanes * Size) {
    const int64_t c = tile + Team::rank() % lanes * Size;
    const int64_t head = job.heads > 1 ? c / job.channels : 0;
    P sum = {}, gate = {};
    if (job.gate && c < width) gate = P::load(job.gate + row * width + c);
    for (int64_t first = Team::rank() / lanes; first < span.size && c < width;
         first += kUnroll * stride) {
      Entry entry[kUnroll];
      P value[kUnroll] = {};
      T weight[kUnroll] = {};
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
        entry[i] = entry_of(job.edges, span, first + i * stride);
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (!entry[i].kept) continue;
        value[i] = P::load(job.x + entry[i].col * width + c);
        weight[i] = (job.weight ? job.weight[entry[i].slot * job.heads + head] : 1) *
                    (job.col_scale ? job.col_scale[entry[i].col] : 1);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
#pragma unroll
        for (int j = 0; j < Size; ++j)
          sum[j] += weight[i] * (!job.gate                   ? value[i][j]
                                 : value[i][j] + gate[j] > 0 ? 1
                                                             : job.slope);
    }
    const T scale = job.row_scale ? job.row_scale[row] : 1;
#pragma unroll
    for (int j = 0; j < Size; ++j) sum[j] = scale * Team::reduce(sum[j], Add{}, lanes);
    if (Team::rank() < lanes && c < width) sum.store(job.out + row * width + c);
  }
}

template <typename Team, typename T>
__device__ void process(Team, const RowSum<T>& job, int64_t row, Span span) {
  for (int64_t head = 0; head < job.heads; ++head) {
    T sum = 0;
    for (int64_t i = Team::rank(); i < span.size; i += Team::kSize) {
      const Entry entry = entry_of(job.edges, span, i);
      if (entry.kept) sum += job.value ? job.value[entry.slot * job.heads + head] : 1;
    }
    sum = Team::reduce(sum, Add{});
    if (Team::rank() == 0) job.out[row * job.heads + head] = sum;
  }
}

template <typename T>
void run(const Aggregation<T>& job) {
  launch_packed(job, job.x, job.gate, job.out);
}

template <typename T>
void run(const RowSum<T>& job) {
  launch_rows(job);
}

BLS_INSTANTIATE(Aggregation)
BLS_INSTANTIATE(RowSum)

}  // namespace bls
