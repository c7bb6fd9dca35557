// The parts of the neighbour sampler: numbering a batch's nodes, finding how much
// of a row lies in the past, and drawing from it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace bls {

constexpr int64_t kAhead = 32;  // how many reads from memory are kept in flight

struct Entry {
  int32_t source, id;
};

// In a disjoint batch each seed has a tree of its own; otherwise all share tree 0.
struct BatchNode {
  int32_t id, tree;
  bool operator==(const BatchNode&) const = default;
};

// A batch's nodes of one type in order, and a hash table of each one's first place.
class BatchNodes {
 public:
  std::vector<BatchNode> nodes;

  // The batch must not grow by more than `count` before the next call.
  void expect(size_t count) {
    const size_t most = nodes.size() + count;
    if (most > nodes.capacity()) nodes.reserve(std::max(most, 2 * nodes.size()));
    if (2 * most < table_.size()) return;
    table_.assign(std::bit_ceil(3 * most + 2), -1);
    shift_ = 64 - std::countr_zero(table_.size());
    for (size_t place = 0; place < nodes.size(); ++place)
      if (int32_t& slot = find(nodes[place]); slot < 0) slot = place;
  }

  void prefetch(BatchNode node) const { __builtin_prefetch(&table_[home(node)]); }

  int32_t place_of(BatchNode node) {
    int32_t& slot = find(node);
    if (slot < 0) {
      slot = nodes.size();
      nodes.push_back(node);
    }
    return slot;
  }

 private:
  size_t home(BatchNode node) const {
    const uint64_t mixed = std::bit_cast<uint64_t>(node) * 0x9E3779B97F4A7C15;
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> shift_;
  }

  int32_t& find(BatchNode node) {
    size_t i = home(node);
    while (table_[i] >= 0 && nodes[table_[i]] != node)
      i = (i + 1) & (table_.size() - 1);
    return table_[i];
  }

  std::vector<int32_t> table_;
  int shift_ = 0;
};

// The entries [start, start + size) of a row.
struct Span {
  int32_t start, size;
};

// Shortens each span, whose times ascend, to the entries no later than limit(i).
// The rows are bisected side by side, so that their cache misses overlap.
template <typename Limit>
void cut_to_past(std::vector<Span>& spans, const int64_t* time, const Limit& limit) {
  constexpr size_t kGroup = 64;
  struct Search {
    int32_t row, low, size;
    int64_t limit;
  } open[kGroup];
  for (size_t first = 0; first < spans.size(); first += kGroup) {
    size_t count = 0;
    for (size_t i = first; i < std::min(first + kGroup, spans.size()); ++i) {
      open[count] = {int32_t(i), spans[i].start, spans[i].size, limit(i)};
      __builtin_prefetch(time + spans[i].start + spans[i].size / 2);
      count += spans[i].size > 0;
    }
    while (count > 0) {
      size_t left = 0;
      for (size_t i = 0; i < count; ++i) {
        Search search = open[i];
        const int32_t half = search.size / 2;
        const int32_t past = time[search.low + half] <= search.limit;
        search.low += past * (half + 1);
        search.size = (search.size - past) / 2;
        __builtin_prefetch(time + search.low + search.size / 2);
        spans[search.row].size = search.low - spans[search.row].start;
        open[left] = search;
        left += search.size > 0;
      }
      count = left;
    }
  }
}

// Draws subsets of a row by Floyd's algorithm, in time that follows their size.
class Subsets {
 public:
  explicit Subsets(uint64_t seed) : state_(seed) {}

  void draw(Span row, int32_t count, int32_t* out) {
    if (taken_.size() * 64 < size_t(row.size)) taken_.resize(row.size / 64 + 1);
    for (int32_t i = 0; i < count; ++i) {
      const uint32_t last = row.size - count + i, drawn = below(last + 1);
      const uint32_t chosen = taken_[drawn / 64] >> drawn % 64 & 1 ? last : drawn;
      taken_[chosen / 64] |= uint64_t(1) << chosen % 64;
      out[i] = row.start + chosen;
    }
    for (int32_t i = 0; i < count; ++i) taken_[(out[i] - row.start) / 64] = 0;
  }

 private:
  // SplitMix64, scaled to the bound. Its bias is below 2^-32.
  uint32_t below(uint32_t bound) {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return __uint128_t(z ^ z >> 31) * bound >> 64;
  }

  uint64_t state_;
  std::vector<uint64_t> taken_;
};

}  // namespace bls
