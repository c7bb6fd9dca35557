// Sampling the neighbourhoods of a mini-batch, hop by hop and relation by relation.
// Time and memory follow the size of the batch, whatever the size of the graph.
// torch_bls/ops/sample.py describes the arguments.
#include "sample.h"

#include <tuple>

#include "../tensor.h"

namespace bls {
namespace {

using Tensors = std::vector<Tensor>;

// The edges of one type, and those that were drawn from them.
struct Relation {
  const int32_t* ptr;
  const Entry* entries;
  const int64_t* time;  // null: every edge is in the past
  int64_t num_rows, num_entries, source_type, target_type;
  const int64_t* fanouts;
  std::vector<int32_t> source, target, id;
};

class Sampler {
 public:
  std::vector<BatchNodes> types;

  Sampler(size_t num_types, const int64_t* seed_time, bool last, uint64_t seed)
      : types(num_types), seed_time_(seed_time), last_(last), subsets_(seed) {}

  // Draws the edges into the nodes [begin, end) of the relation's target type.
  // Each stage is a pass of its own, so that it can fetch ahead of itself.
  int64_t expand(Relation& relation, int64_t begin, int64_t end, int64_t fanout) {
    if (fanout == 0 || begin == end) return 0;
    const int32_t most = fanout < 0 ? INT32_MAX : std::min<int64_t>(fanout, INT32_MAX);
    const int64_t before = relation.id.size();
    find_rows(relation, begin, end);
    draw_entries(relation, begin, most);
    add_sources(relation, before);
    return relation.id.size() - before;
  }

 private:
  void find_rows(const Relation& relation, int64_t begin, int64_t end) {
    const BatchNode* nodes = types[relation.target_type].nodes.data() + begin;
    const int64_t count = end - begin;
    rows_.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(relation.ptr + nodes[std::min(i + kAhead, count - 1)].id);
      const int32_t node = nodes[i].id;
      require(0 <= node && node < relation.num_rows, "a node index is out of range");
      const int32_t start = relation.ptr[node], stop = relation.ptr[node + 1];
      require(0 <= start && start <= stop && stop <= relation.num_entries,
              "row pointers must ascend within the edges");
      rows_[i] = {start, stop - start};
    }
    if (relation.time)
      cut_to_past(rows_, relation.time,
                  [&](size_t i) { return seed_time_[nodes[i].tree]; });
  }

  // Leaves the place of each drawn entry in `id`.
  void draw_entries(Relation& relation, int64_t begin, int32_t most) {
    int64_t at = relation.id.size(), total = at;
    for (const Span row : rows_) total += std::min(row.size, most);
    require(total + types[relation.source_type].nodes.size() < INT32_MAX,
            "too many edges in a batch");
    // Whole vectors are written past a row's end, so short rows cost no branch.
    constexpr int32_t kLanes = 16;
    const auto resize = [&](int64_t size) {
      for (auto* part : {&relation.source, &relation.target, &relation.id})
        part->resize(size);
    };
    resize(total + kLanes);
    for (size_t i = 0; i < rows_.size(); ++i) {
      const Span row = rows_[i];
      const int32_t count = std::min(row.size, most);
      const uint32_t first = row.start + row.size - count, target = begin + i;
      int32_t *entries = &relation.id[at], *targets = &relation.target[at];
      int64_t done = 0;
      do {
        for (uint32_t k = 0; k < kLanes; ++k) entries[done + k] = first + done + k;
        std::fill_n(targets + done, kLanes, target);
      } while ((done += kLanes) < count);
      if (count < row.size && !(last_ && relation.time))
        subsets_.draw(row, count, entries);
      at += count;
    }
    resize(total);
  }

  void add_sources(Relation& relation, int64_t first) {
    const int64_t end = relation.id.size();
    int32_t *source = relation.source.data(), *id = relation.id.data();
    torch::stable::parallel_for(first, end, kGrain, [&](int64_t from, int64_t to) {
      for (int64_t e = from; e < to; ++e) {
        __builtin_prefetch(relation.entries + id[std::min(e + kAhead, to - 1)]);
        const Entry entry = relation.entries[id[e]];
        source[e] = entry.source;
        id[e] = entry.id;
      }
    });
    const std::vector<BatchNode>& targets = types[relation.target_type].nodes;
    const int32_t* target = relation.target.data();
    types[relation.source_type].add(
        end - first,
        [&](int64_t i) {
          return BatchNode{source[first + i], targets[target[first + i]].tree};
        },
        [&](int64_t i, int32_t place) { source[first + i] = place; });
  }

  const int64_t* seed_time_;
  bool last_;
  Subsets subsets_;
  std::vector<Span> rows_;
};

std::vector<Relation> read_relations(const Tensors& ptr, const Tensors& entries,
                                     const Tensors& time, const Tensor& plan,
                                     int64_t num_types, bool has_seed_time) {
  const int64_t count = ptr.size(), width = size(plan, 1);
  require(entries.size() == ptr.size() && time.size() == ptr.size(),
          "each relation needs its ptr, entries and time");
  require(width >= 2 && plan.is_cpu(), "plan must start with two node types");
  const Arguments in{plan};
  const int64_t* row = in.read<int64_t>("plan", plan, {count, width});
  std::vector<Relation> relations;
  for (int64_t r = 0; r < count; ++r, row += width) {
    const int64_t num_rows = ptr[r].numel() - 1, num_entries = size(entries[r], 0);
    const bool timed = time[r].numel() > 0;
    require(0 <= std::min(row[0], row[1]) && std::max(row[0], row[1]) < num_types,
            "a node type is out of range");
    require(!timed || has_seed_time, "timed edges need seed_time");
    relations.push_back(
        {in.read<int32_t>("ptr", ptr[r], {num_rows + 1}),
         reinterpret_cast<const Entry*>(
             in.read<int32_t>("entries", entries[r], {num_entries, 2})),
         timed ? in.read<int64_t>("time", time[r], {num_entries}) : nullptr, num_rows,
         num_entries, row[0], row[1], row + 2});
  }
  return relations;
}

std::tuple<Tensors, Tensors, Tensor> sample(Tensors ptr, Tensors entries, Tensors time,
                                            Tensor plan, Tensors seeds,
                                            OptTensor seed_time, bool disjoint,
                                            bool last, int64_t seed) {
  const int64_t num_types = seeds.size();
  auto relations =
      read_relations(ptr, entries, time, plan, num_types, seed_time.has_value());
  const int64_t num_relations = relations.size(), hops = plan.size(1) - 2;
  int64_t num_seeds = 0;
  for (const Tensor& part : seeds) num_seeds += part.numel();
  require(num_seeds < INT32_MAX, "too many seeds");
  require(disjoint || !seed_time, "a batch with times must be disjoint");
  const Arguments in{plan};
  Sampler sampler(num_types, in.read<int64_t>("seed_time", seed_time, {num_seeds}),
                  last, seed);

  Tensor sizes = allocate(plan, {num_types + num_relations, hops + 1});
  const auto count = [data = write<int64_t>(sizes), hops](int64_t row,
                                                          int64_t hop) -> int64_t& {
    return data[row * (hops + 1) + hop];
  };
  for (int32_t type = 0, tree = 0; type < num_types; ++type) {
    const int64_t size = count(type, 0) = seeds[type].numel();
    const int64_t* ids = in.read<int64_t>("seeds", seeds[type], {size});
    for (int64_t i = 0; i < size; ++i, tree += disjoint) {
      require(0 <= ids[i] && ids[i] < INT32_MAX, "a node index is out of range");
      sampler.types[type].nodes.push_back({int32_t(ids[i]), tree});
    }
  }
  for (int64_t r = 0; r < num_relations; ++r) count(num_types + r, 0) = 0;

  std::vector<int64_t> begin(num_types), end(num_types);
  for (int64_t hop = 0; hop < hops; ++hop) {
    for (int64_t type = 0; type < num_types; ++type) {
      begin[type] = end[type];
      end[type] += count(type, hop);
    }
    for (int64_t r = 0; r < num_relations; ++r) {
      Relation& relation = relations[r];
      count(num_types + r, hop + 1) =
          sampler.expand(relation, begin[relation.target_type],
                         end[relation.target_type], relation.fanouts[hop]);
    }
    for (int64_t type = 0; type < num_types; ++type)
      count(type, hop + 1) = sampler.types[type].nodes.size() - end[type];
  }

  Tensors nodes, edges;
  for (const BatchNodes& type : sampler.types) {
    const int64_t size = type.nodes.size();
    int64_t* out =
        write<int64_t>(nodes.emplace_back(allocate(plan, {1 + disjoint, size})));
    for (const BatchNode node : type.nodes) *out++ = node.id;
    if (disjoint)
      for (const BatchNode node : type.nodes) *out++ = node.tree;
  }
  for (const Relation& relation : relations) {
    const int64_t size = relation.id.size();
    int64_t* out = write<int64_t>(edges.emplace_back(allocate(plan, {3, size})));
    for (const auto* part : {&relation.source, &relation.target, &relation.id})
      out = std::copy(part->begin(), part->end(), out);
  }
  return {nodes, edges, sizes};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) { m.impl("sample", TORCH_BOX(&sample)); }

}  // namespace bls
