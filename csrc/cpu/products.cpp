#include "products.h"

#include <span>

#include "parallel.h"
#include "storage.h"

namespace bls {
namespace {

using Floats = Storage<Type::kFloat>;
using V = Vector<float>;

// The sums of a tile fill three quarters of the vector registers.
constexpr int kTileRows = 6, kTileVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int64_t kWidth = kLanes<float>, kPanel = kTileVectors * kWidth;
constexpr int64_t kBlockRows = 72;  // which stay in the first cache
constexpr int64_t kRowsAhead = 24;
constexpr int64_t kTaskCost = 1 << 15;  // operations on vectors that repay a task

// sum_t a[i, t] * b[t, :] for t below `depth`. Rows of `b` hold whole vectors, and its
// columns come in panels. Strides count floats.
struct Operands {
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  int64_t b_panel, b_step;
  int64_t depth;
};

// out = start + the terms. Rows of `start` hold whole vectors.
struct Block {
  std::span<const Operands> terms;
  Matrix start, out;
  int64_t num_rows;
};

int64_t floats_in(int64_t bytes) { return bytes / int64_t(sizeof(float)); }
int64_t vectors_in(int64_t width) { return (width + kWidth - 1) / kWidth; }

Matrix as_matrix(float* data, int64_t width, int64_t stride) {
  return {reinterpret_cast<char*>(data), nullptr, width, stride * 4, Type::kFloat};
}

template <int Rows, int Vectors>
void multiply_panel(const Block& block, int64_t panel) {
  const Matrix start = block.start, out = block.out;
  const int64_t column = panel * kPanel;
  const Floats::Tail tail(std::min(kPanel, out.width - column));
  for (int64_t first = 0; first < block.num_rows; first += Rows) {
    const int64_t last = std::min<int64_t>(Rows, block.num_rows - first) - 1;
    V sums[Rows][Vectors] = {};
    for (int r = 0; r <= last; ++r)
      prefetch(out.row<float>(first + r) + column, Vectors * sizeof(V));
    for (const Operands& term : block.terms) {
      const float* a[Rows];  // A short tile repeats its last row.
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r)
        a[r] = term.a + (first + std::min<int64_t>(r, last)) * term.a_row;
      // The hardware does not foresee short rows that are read side by side.
      if (term.a_step == 1 && panel == 0)
        for (int r = 0; r < Rows; ++r)
          prefetch(a[r] + kRowsAhead * term.a_row,
                   std::min<int64_t>(term.depth * sizeof(float), 512));
      const float* b = term.b + panel * term.b_panel;
      // Between them, the tiles of a gradient fetch the next block.
      const int64_t next = term.a_step == 1 ? 0 : kBlockRows;
      const float* next_a = a[Rows - 1] + next * term.a_step;
      const float* next_b = b + next * term.b_step + first / Rows % Vectors * kWidth;
      for (int64_t t = 0; t < term.depth; ++t) {
        __builtin_prefetch(next_a + t * term.a_step, 0, 2);
        __builtin_prefetch(next_b + t * term.b_step, 0, 2);
        V row[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v)
          row[v] = load<V>(b + t * term.b_step + v * kWidth);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v)
            sums[r][v] += a[r][t * term.a_step] * row[v];
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      if (r > last) break;
      const float* from = start.row<float>(first + r) + column;
      char* to = out.row<char>(first + r) + column * sizeof(float);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const V sum = sums[r][v] + load<V>(from + v * kWidth);
        v + 1 < Vectors ? store(to + v * sizeof(V), sum)
                        : tail.write(to + v * sizeof(V), sum);
      }
    }
  }
}

template <int Vectors = kTileVectors>
void multiply_panel_of(int64_t vectors, const Block& block, int64_t panel) {
  if constexpr (Vectors > 1)
    if (vectors < Vectors) return multiply_panel_of<Vectors - 1>(vectors, block, panel);
  // It takes eight sums to hide the latency of an addition.
  block.num_rows <= 2
      ? multiply_panel<1, Vectors>(block, panel)
      : multiply_panel<Vectors == 1 ? 8 : kTileRows, Vectors>(block, panel);
}

void multiply(const Block& block) {
  for (int64_t column = 0; column < block.out.width; column += kPanel)
    multiply_panel_of(vectors_in(block.out.width - column), block, column / kPanel);
}

// Calls body(task, first, last) on `tasks` runs of whole blocks.
void share_rows(int64_t num_rows, int64_t tasks,
                const std::function<void(int64_t, int64_t, int64_t)>& body) {
  const auto bound = [=](int64_t task) {
    return std::min(round_up(num_rows * task / tasks, kBlockRows), num_rows);
  };
  parallel_tasks(tasks, [&] {
    return [&](int64_t task) { body(task, bound(task), bound(task + 1)); };
  });
}

float* zeros(Scratch<float>& memory, int64_t size) {
  return static_cast<float*>(
      std::memset(memory.reserve(size), 0, size * sizeof(float)));
}

// A factor's term for all rows, with its weight copied into panels.
Operands pack(const Factor& factor, bool transposed, int64_t width,
              Scratch<float>& memory) {
  const int64_t depth = factor.x.width,
                step = std::min(round_up(width, kWidth), kPanel);
  float* panels = zeros(memory, round_up(width, step) * depth);
  for (int64_t column = 0; column < width; column += step)
    for (int64_t t = 0; t < depth; ++t) {
      float* to = panels + column * depth + t * step;
      const int64_t count = std::min(step, width - column);
      if (transposed)
        std::copy_n(factor.weight.row<float>(t) + column, count, to);
      else
        for (int64_t c = 0; c < count; ++c)
          to[c] = factor.weight.row<float>(column + c)[t];
    }
  const Matrix& x = factor.x;
  return {x.row<float>(0), floats_in(x.stride), 1, panels, depth * step, step, depth};
}

// With so few columns a tile's vectors would be empty, so they run along the inputs.
void multiply_narrow(const Product& job, int64_t first, int64_t last) {
  for (; first < last; first += kWidth)
    for (int64_t column = 0; column < job.out.width; ++column) {
      float lanes[kWidth * kWidth] = {};
      for (const Factor& factor : job.factors) {
        const Matrix x = factor.x;
        const int64_t count = std::min(kWidth, std::min(last, factor.num_rows) - first);
        if (x.width == 0) continue;
        const Floats::RowAccess access(x.width);
        const float* weight = factor.weight.row<float>(column);
        const V last_weights = access.read(factor.weight, column, access.last);
        for (int64_t r = 0; r < count; ++r) {
          const float* row = x.row<float>(first + r);
          const float* later = x.row<float>(first + r + kRowsAhead);
          V sum = access.read(x, first + r, access.last) * last_weights;
          __builtin_prefetch(later + x.width - 1);
          for (int64_t c = 0; c < access.last * kWidth; c += kWidth) {
            __builtin_prefetch(later + c);
            sum += load<V>(row + c) * load<V>(weight + c);
          }
          store(lanes + r * kWidth, load<V>(lanes + r * kWidth) + sum);
        }
      }
      const V sums = sum_each<V>(lanes) + (job.bias ? *job.bias.row<float>(column) : 0);
      for (int64_t r = 0; r < std::min(kWidth, last - first); ++r)
        job.out.row<float>(first + r)[column] = sums[r];
    }
}

// a.T @ b, summed over rows. Vectors run along `b`.
struct Gram {
  Matrix a, b;

  int64_t stride() const { return round_up(b.width, kWidth); }
  int64_t size() const { return a.width * stride(); }

  void add(int64_t first, int64_t count, float* sums, Scratch<float>& memory) const {
    Matrix whole = b;
    whole.data = b.row<char>(first);
    if (b.width % kWidth) {
      whole = as_matrix(memory.reserve(count * stride()), stride(), stride());
      const Floats::RowAccess access(b.width);
      for (int64_t r = 0; r < count; ++r)
        for (int64_t v = 0; v <= access.last; ++v)
          store(whole.row<float>(r) + v * kWidth, access.read(b, first + r, v));
    }
    const Operands term{
        a.row<float>(first),     1,    floats_in(a.stride), whole.row<float>(0), kPanel,
        floats_in(whole.stride), count};
    const Matrix out = as_matrix(sums, stride(), stride());
    multiply({{&term, 1}, out, out, a.width});
  }
};

}  // namespace

void run(const Product& job) {
  const int64_t width = job.out.width, count = job.factors.size();
  if (width == 0) return;
  int64_t cost = job.num_rows;
  for (const Factor& factor : job.factors) cost += factor.num_rows * factor.x.width;
  const int64_t tasks =
      std::clamp<int64_t>(cost * vectors_in(width) / kTaskCost, 1, 8 * num_threads());
  if (width <= 2 && !job.transposed)
    return share_rows(job.num_rows, tasks, [&](int64_t, int64_t first, int64_t last) {
      multiply_narrow(job, first, last);
    });

  std::vector<Scratch<float>> memory(count + 1);
  float* bias = zeros(memory[count], round_up(width, kWidth));
  if (job.bias) std::copy_n(job.bias.row<float>(0), width, bias);
  std::vector<Operands> packed;
  for (int64_t i = 0; i < count; ++i)
    packed.push_back(pack(job.factors[i], job.transposed, width, memory[i]));
  share_rows(job.num_rows, tasks, [&](int64_t, int64_t first, int64_t last) {
    std::vector<Operands> terms;
    for (int64_t stop; first < last; first = stop) {
      stop = std::min(first + kBlockRows, last);
      terms.clear();
      for (int64_t i = 0; i < count; ++i) {
        if (job.factors[i].num_rows <= first) continue;
        stop = std::min(stop, job.factors[i].num_rows);
        terms.emplace_back(packed[i]).a += first * packed[i].a_row;
      }
      Matrix out = job.out;
      out.data = out.row<char>(first);
      multiply({terms, as_matrix(bias, width, 0), out, stop - first});
    }
  });
}

void run(const WeightGradients& job) {
  std::vector<Gram> grams;
  std::vector<bool> is_transposed;
  std::vector<int64_t> offsets{0};
  int64_t num_rows = 0;
  for (const Factor& factor : job.factors) {
    const Gram plain{job.grad, factor.x}, transposed{factor.x, job.grad};
    is_transposed.push_back(transposed.size() < plain.size());
    grams.push_back(is_transposed.back() ? transposed : plain);
    offsets.push_back(offsets.back() + grams.back().size());
    num_rows = std::max(num_rows, factor.num_rows);
  }
  // Each task has sums of its own, which a few hundred rows repay.
  const int64_t size = offsets.back(), repaid = num_rows * size / kWidth / kTaskCost;
  const int64_t tasks = std::clamp<int64_t>(std::min(num_rows / 256, repaid), 1, 64);
  Scratch<float> memory;
  float* sums = memory.reserve(tasks * size);
  share_rows(num_rows, tasks, [&](int64_t task, int64_t first, int64_t last) {
    Scratch<float> copy;
    std::fill_n(sums + task * size, size, 0.f);
    for (; first < last; first += kBlockRows)
      for (size_t i = 0; i < grams.size(); ++i) {
        const int64_t left = std::min(last, job.factors[i].num_rows) - first;
        if (left > 0 && grams[i].size())
          grams[i].add(first, std::min(left, kBlockRows),
                       sums + task * size + offsets[i], copy);
      }
  });
  for (int64_t task = 1; task < tasks; ++task)
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[task * size + i];
  for (size_t i = 0; i < grams.size(); ++i) {
    const Matrix& weight = job.factors[i].weight;
    const int64_t stride = grams[i].stride();
    const int64_t by_row = is_transposed[i] ? 1 : stride;
    const int64_t by_column = is_transposed[i] ? stride : 1;
    for (int64_t row = 0; row < job.grad.width; ++row)
      for (int64_t c = 0; c < weight.width; ++c)
        weight.row<float>(row)[c] = sums[offsets[i] + row * by_row + c * by_column];
  }
}

int64_t count_used_rows(const Matrix& matrix, int64_t num_rows) {
  const auto is_zero = [&](int64_t first, int64_t last) {
    const bool is_flat = floats_in(matrix.stride) == matrix.width;
    const int64_t size = matrix.width * (is_flat ? last - first : 1);
    uint32_t bits = 0;
    for (int64_t row = first; row < (is_flat ? first + 1 : last); ++row)
      for (int64_t i = 0; i < size; ++i)
        bits |= load<uint32_t>(matrix.row<float>(row) + i);
    return bits << 1 == 0;  // of either sign
  };
  if (num_rows == 0 || !is_zero(num_rows - 1, num_rows)) return num_rows;
  const int64_t tasks =
      std::clamp<int64_t>(num_rows * matrix.width >> 17, 1, 4 * num_threads());
  std::vector<int64_t> ends(tasks);
  share_rows(num_rows, tasks, [&](int64_t task, int64_t first, int64_t last) {
    for (const int64_t step : {4 * kBlockRows, int64_t(1)})
      while (last - step >= first && is_zero(last - step, last)) last -= step;
    ends[task] = last > first ? last : 0;
  });
  return *std::max_element(ends.begin(), ends.end());
}

}  // namespace bls
