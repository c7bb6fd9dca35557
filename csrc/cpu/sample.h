// The parts of the neighbour sampler: numbering a batch's nodes, finding how much
// of a row lies in the past, and drawing from it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace bls {

constexpr int64_t kAhead = 32;    // how many reads from memory are kept in flight
constexpr int64_t kGrain = 2048;  // how many such reads are worth a thread

struct Entry {
  int32_t source, id;
};

// In a disjoint batch each seed has a tree of its own; otherwise all share tree 0.
struct BatchNode {
  int32_t id, tree;
};

// A batch's nodes of one type in order, and a hash table of each one's first place.
class BatchNodes {
 public:
  std::vector<BatchNode> nodes;

  // Calls found(i, place) for node(0) .. node(count - 1), and appends the new ones.
  template <typename Node, typename Found>
  void add(int64_t count, const Node& node, const Found& found) {
    int32_t size = nodes.size();
    make_room(size + count);
    nodes.resize(size + count);
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(&table_[home(node(std::min(i + kAhead / 2, count - 1)))]);
      // Whether a node is new cannot be predicted, so both cases take the same path.
      const BatchNode next = nodes[size] = node(i);
      int32_t& slot = find(next, size);
      slot = std::min(slot, size);
      size += slot == size;
      found(i, slot);
    }
    nodes.resize(size);
  }

 private:
  static constexpr int32_t kFree = INT32_MAX;

  void make_room(size_t most) {
    if (3 * most < table_.size()) return;
    table_.assign(std::bit_ceil(4 * most + 2), kFree);
    shift_ = 64 - std::countr_zero(table_.size());
    for (int32_t place = 0; place < int32_t(nodes.size()); ++place) {
      int32_t& slot = find(nodes[place], place);
      slot = std::min(slot, place);
    }
  }

  size_t home(BatchNode node) const {
    const uint64_t mixed = std::bit_cast<uint64_t>(node) * 0x9E3779B97F4A7C15;
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> shift_;
  }

  // The node's slot, or a free one. It stands at `last`, after all in the table.
  int32_t& find(BatchNode node, int32_t last) {
    size_t i = home(node);
    while (std::bit_cast<uint64_t>(nodes[std::min(table_[i], last)]) !=
           std::bit_cast<uint64_t>(node))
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
