// Sampling the neighbourhoods of a mini-batch, hop by hop. Time and memory follow
// the size of the batch, whatever the size of the graph.
#include <bit>
#include <algorithm>
#include <random>
#include <tuple>
#include <vector>

#include "../tensor.h"

namespace bls {
namespace {

constexpr int64_t kAhead = 16;  // how many reads from memory are kept in flight

// The nodes of a batch in order, and a hash table from each to its first place.
class BatchNodes {
 public:
  std::vector<int32_t> nodes;

  // The batch must not grow by more than `count` before the next call.
  void expect(size_t count) {
    if (2 * (nodes.size() + count) < table_.size()) return;
    table_.assign(std::bit_ceil(2 * (nodes.size() + count) + 2), Slot{});
    shift_ = 64 - std::countr_zero(table_.size());
    for (size_t place = 0; place < nodes.size(); ++place)
      if (Slot& slot = find(nodes[place]); slot.node < 0)
        slot = {nodes[place], int32_t(place)};
  }

  int32_t place_of(int32_t node) {
    Slot& slot = find(node);
    if (slot.node < 0) {
      slot = {node, int32_t(nodes.size())};
      nodes.push_back(node);
    }
    return slot.place;
  }

 private:
  struct Slot {
    int32_t node = -1, place = 0;
  };

  Slot& find(int32_t node) {
    size_t i = uint64_t(node) * 0x9E3779B97F4A7C15 >> shift_;
    while (table_[i].node >= 0 && table_[i].node != node)
      i = (i + 1) & (table_.size() - 1);
    return table_[i];
  }

  std::vector<Slot> table_;
  int shift_ = 0;
};

// Draws subsets of a row by Floyd's algorithm, in time that follows their size.
class Subsets {
 public:
  explicit Subsets(uint64_t seed) : random_(seed) {}

  void draw(int32_t start, int32_t degree, int32_t count, std::vector<int32_t>& out) {
    if (taken_.size() < size_t(degree)) taken_.resize(degree);
    for (int32_t last = degree - count; last < degree; ++last) {
      const int32_t drawn = std::uniform_int_distribution<int32_t>(0, last)(random_);
      const int32_t chosen = taken_[drawn] ? last : drawn;
      taken_[chosen] = true;
      out.push_back(start + chosen);
    }
    for (auto entry = out.end() - count; entry != out.end(); ++entry)
      taken_[*entry - start] = false;
  }

 private:
  std::mt19937_64 random_;
  std::vector<bool> taken_;
};

Tensor to_tensor(const Tensor& like, const std::vector<int32_t>& values) {
  Tensor tensor = allocate(like, {int64_t(values.size())}, ScalarType::Long);
  std::copy(values.begin(), values.end(), write<int64_t>(tensor));
  return tensor;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> sample(Tensor ptr, Tensor col,
                                                          Tensor id, Tensor seeds,
                                                          Tensor fanouts,
                                                          int64_t seed) {
  const int64_t num_nodes = ptr.numel() - 1, size = col.numel(), hops = fanouts.numel();
  require(num_nodes >= 0 && num_nodes + seeds.numel() < INT32_MAX,
          "too many nodes for int32");
  const Arguments in{col};
  const int32_t* starts = in.read<int32_t>("ptr", ptr, {num_nodes + 1});
  const int32_t* cols = in.read<int32_t>("col", col, {size});
  const int32_t* ids = in.read<int32_t>("id", id, {size});
  const int64_t* first = in.read<int64_t>("seeds", seeds, {seeds.numel()});
  const int64_t* limits = in.read<int64_t>("fanouts", fanouts, {hops});
  const auto checked = [=](int64_t node) {
    require(0 <= node && node < num_nodes, "a node index is out of range");
    return int32_t(node);
  };

  BatchNodes batch;
  Subsets subsets(seed);
  std::vector<int32_t> source, target, edge, entries;
  std::vector<int32_t> sizes{int32_t(seeds.numel())};  // then edges, nodes by hop
  for (int64_t i = 0; i < seeds.numel(); ++i) batch.nodes.push_back(checked(first[i]));

  // Each hop takes three passes, so that each can fetch ahead of itself.
  for (int64_t hop = 0, begin = 0; hop < hops; ++hop) {
    const int64_t end = batch.nodes.size();
    entries.clear();
    for (int64_t place = begin; place < end; ++place) {
      __builtin_prefetch(starts + batch.nodes[std::min(place + kAhead, end - 1)]);
      const int32_t start = starts[batch.nodes[place]],
                    stop = starts[batch.nodes[place] + 1];
      require(0 <= start && start <= stop && stop <= size,
              "row pointers must ascend within the edges");
      if (0 <= limits[hop] && limits[hop] < stop - start)
        subsets.draw(start, stop - start, limits[hop], entries);
      else
        for (int32_t entry = start; entry < stop; ++entry) entries.push_back(entry);
      require(edge.size() + entries.size() < INT32_MAX, "too many edges in a batch");
      target.resize(edge.size() + entries.size(), place);
    }
    const int64_t count = entries.size();
    for (int64_t i = 0; i < count; ++i) {
      const int32_t later = entries[std::min(i + kAhead, count - 1)];
      __builtin_prefetch(cols + later);
      __builtin_prefetch(ids + later);
      source.push_back(checked(cols[entries[i]]));
      edge.push_back(ids[entries[i]]);
    }
    batch.expect(std::min(count, num_nodes));
    for (auto node = source.end() - count; node != source.end(); ++node)
      *node = batch.place_of(*node);
    sizes.insert(sizes.end(), {int32_t(count), int32_t(batch.nodes.size() - end)});
    begin = end;
  }
  return {to_tensor(col, batch.nodes), to_tensor(col, source), to_tensor(col, target),
          to_tensor(col, edge), to_tensor(col, sizes)};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) { m.impl("sample", TORCH_BOX(&sample)); }

}  // namespace bls
