// Planning the layout of blocks.h, or finding that it would not pay.
#include "blocks.h"

#include <unistd.h>

#include <numeric>

#include "../tensor.h"
#include "walk.h"

namespace bls {
namespace {

using Ints = std::vector<int32_t>;

// A part copies each of its columns once, and a segment loads and stores its row's
// state. Below these numbers of entries for each, rows are the faster order.
constexpr int64_t kLeastPerColumn = 4, kLeastPerSegment = 10;
// Parts are halved while each keeps this many entries for each column, and in all.
constexpr int64_t kAmplePerColumn = 64, kSmallestPart = 1 << 16;

int64_t cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 1 << 20;
}

// label[row] = f(row, its validated columns, their number)
template <typename F>
Ints label_rows(const Rows& rows, const F& f) {
  Ints label(rows.num_rows);
  parallel_runs(rows, 0, rows.num_rows, {1, INT32_MAX}, [&](int64_t) {
    return [&, memory = Scratch<int32_t>()](const Run& run) mutable {
      int32_t* col = memory.reserve(run.size());
      read_columns(rows, run.start, run.size(), col);
      for (int r = 0; r < run.count; ++r)
        label[run.first + r] =
            f(run.first + r, col + run.offset[r], run.offset[r + 1] - run.offset[r]);
    };
  });
  return label;
}

// Dense fraud graphs are mostly cliques: the reviews of one product, the users of
// one device. Each row takes the label of its smallest neighbour and then the label
// that most of its neighbours took, if there is one. Rows are sorted by label.
Ints schedule(const Rows& rows) {
  const Ints smallest = label_rows(rows, [](int32_t row, const int32_t* col, int size) {
    return std::accumulate(col, col + size, row, kMin);
  });
  Ints order(rows.num_rows);
  std::iota(order.begin(), order.end(), 0);
  if (rows.num_rows != rows.num_cols) return order;
  const Ints label = label_rows(rows, [&](int32_t row, const int32_t* col, int size) {
    constexpr int kVoters = 15;
    int32_t votes[kVoters];
    for (int i = 0; i < kVoters; ++i)
      votes[i] = smallest[size ? col[int64_t(size) * i / kVoters] : row];
    int32_t winner = INT32_MAX;  // Rows in no clique stay in their order.
    int most = kVoters / 4;
    for (const int32_t vote : votes)
      if (const int count = std::count(votes, votes + kVoters, vote); count > most)
        winner = vote, most = count;
    return winner;
  });
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return label[a] < label[b]; });
  return order;
}

struct Part {
  Ints nodes, slot;
  Ints node_starts, segment_starts;  // of each block
  std::vector<Segment> segments;
  std::vector<uint16_t> col;
};

class Planner {
 public:
  Planner(const Edges& edges, int64_t block_size, bool slots)
      : edges_(edges), block_size_(block_size), slots_(slots), order_(schedule(edges)) {
    rank_.resize(edges.num_cols);
    std::iota(rank_.begin(), rank_.end(), 0);
    work_.push_back(0);
    for (int64_t place = 0; place < edges.num_rows; ++place) {
      const int32_t row = order_[place];
      if (edges.num_rows == edges.num_cols) rank_[row] = place;
      work_.push_back(work_.back() + edges.ptr[row + 1] - edges.ptr[row] + 16);
    }
  }

  const Ints& order() const { return order_; }

  int64_t first_place(int64_t part, int64_t parts) const {
    const int64_t work = work_.back() * part / parts;
    return std::lower_bound(work_.begin(), work_.end(), work) - work_.begin();
  }

  // Judges by the part in the middle.
  int64_t count_parts() const {
    int64_t parts = num_threads();
    for (Ints seen(edges_.num_cols, -1);; parts *= 2) {
      int64_t entries = 0, columns = 0;
      each_entry(parts, 2 * parts, [&](int32_t, int32_t col, int32_t) {
        ++entries, columns += std::exchange(seen[col], parts) != parts;
      });
      if (entries < kSmallestPart || entries < kAmplePerColumn * columns ||
          parts > edges_.num_rows)
        return parts;
    }
  }

  // `where` has a -1 for each column, and has so again afterwards.
  Part plan(int64_t index, int64_t parts, Ints& where) const {
    Part part;
    each_entry(index, parts, [&](int32_t, int32_t col, int32_t) {
      if (std::exchange(where[col], 0) < 0) part.nodes.push_back(col);
    });
    std::sort(part.nodes.begin(), part.nodes.end(),
              [&](int32_t a, int32_t b) { return rank_[a] < rank_[b]; });
    const int64_t size = part.nodes.size();
    const int64_t blocks = (size + block_size_ - 1) / block_size_;
    if (blocks <= INT16_MAX) {
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t first = size * block / blocks, last = size * (block + 1) / blocks;
        part.node_starts.push_back(first);
        for (int64_t i = first; i < last; ++i)
          where[part.nodes[i]] = block << 16 | (i - first);
      }
      fill(index, parts, where, part);
    }
    for (const int32_t node : part.nodes) where[node] = -1;
    return part;
  }

 private:
  // Calls visit(the row's place in the part, col, slot).
  template <typename Visit>
  void each_entry(int64_t part, int64_t parts, const Visit& visit) const {
    const Indices ptr = edges_.ptr, cols = edges_.col;
    const int32_t* slot = slots_ ? edges_.slot : nullptr;
    const int64_t first = first_place(part, parts), last = first_place(part + 1, parts);
    for (int64_t place = first; place < last; ++place) {
      const int32_t row = order_[place], dropped = edges_.given ? -1 : row;
      if (edges_.added && row < edges_.num_cols)
        visit(place - first, row, edges_.num_entries + row);
      for (int64_t e = ptr[row], end = ptr[row + 1]; e < end; ++e)
        if (const int32_t col = cols[e]; col != dropped)
          visit(place - first, col, slot ? slot[e] : e);
    }
  }

  void fill(int64_t index, int64_t parts, const Ints& where, Part& part) const {
    const int64_t blocks = part.node_starts.size();
    Ints cursor(blocks + 1);
    each_entry(index, parts, [&](int32_t, int32_t col, int32_t) {
      ++cursor[1 + (where[col] >> 16)];
    });
    std::partial_sum(cursor.begin(), cursor.end(), cursor.begin());
    part.col.resize(cursor.back());
    part.slot.resize(slots_ ? cursor.back() : 0);

    // A row's segments are closed once it has been dealt out to the blocks.
    std::vector<std::vector<Segment>> segments(blocks);
    Ints closed = cursor;
    const int32_t* rows = order_.data() + first_place(index, parts);
    const auto close = [&](int32_t place) {
      const int32_t row = rows[place];
      const int32_t self = edges_.loops && row < edges_.num_cols ? where[row] : -1;
      for (int64_t b = 0; b < blocks; ++b)
        while (closed[b] < cursor[b]) {
          segments[b].push_back(
              {closed[b], place, self >> 16 == b ? self & 0xffff : -1});
          closed[b] += std::min(cursor[b] - closed[b], Batch::kLongest);
        }
    };
    int32_t open = -1;
    each_entry(index, parts, [&](int32_t place, int32_t col, int32_t slot) {
      if (place != open && open >= 0) close(open);
      open = place;
      const int32_t to = cursor[where[col] >> 16]++;
      part.col[to] = where[col];
      if (slots_) part.slot[to] = slot;
    });
    if (open >= 0) close(open);
    for (const std::vector<Segment>& of_block : segments) {
      part.segment_starts.push_back(part.segments.size());
      part.segments.insert(part.segments.end(), of_block.begin(), of_block.end());
    }
  }

  const Edges& edges_;
  const int64_t block_size_;
  const bool slots_;
  const Ints order_;
  Ints rank_;                  // of each column in the schedule
  std::vector<int64_t> work_;  // before each place of the schedule
};

bool pays(const Part& part) {
  const int64_t entries = part.col.size();
  return entries >= kLeastPerColumn * int64_t(part.nodes.size()) &&
         entries >= kLeastPerSegment * int64_t(part.segments.size()) && entries > 0;
}

template <typename T>
Tensor joined(const Tensor& like, const std::vector<Part>& parts,
              std::vector<T> Part::* of, ScalarType type) {
  int64_t size = 0;
  for (const Part& part : parts) size += (part.*of).size();
  const Tensor tensor = allocate(like, {size}, type);
  T* to = write<T>(tensor);
  for (const Part& part : parts)
    to = std::copy((part.*of).begin(), (part.*of).end(), to);
  return tensor;
}

std::vector<Tensor> to_tensors(const Tensor& like, const Planner& planner,
                               const std::vector<Part>& parts) {
  Ints part_table, block_table, segment_table;
  int32_t nodes = 0, entries = 0;
  for (size_t p = 0; p <= parts.size(); ++p) {
    part_table.push_back(planner.first_place(p, parts.size()));
    part_table.push_back(block_table.size() / 2);
    if (p == parts.size()) break;
    for (size_t b = 0; b < parts[p].node_starts.size(); ++b) {
      block_table.push_back(nodes + parts[p].node_starts[b]);
      block_table.push_back(segment_table.size() / 3 + parts[p].segment_starts[b]);
    }
    for (const Segment& s : parts[p].segments)
      segment_table.insert(segment_table.end(), {entries + s.start, s.place, s.self});
    nodes += parts[p].nodes.size(), entries += parts[p].col.size();
  }
  block_table.insert(block_table.end(), {nodes, int32_t(segment_table.size() / 3)});
  segment_table.insert(segment_table.end(), {entries, 0, 0});
  const auto of = [&](const Ints& values) {
    const Tensor tensor = allocate(like, {int64_t(values.size())}, ScalarType::Int);
    std::copy(values.begin(), values.end(), write<int32_t>(tensor));
    return tensor;
  };
  return {of(part_table),
          of(block_table),
          of(segment_table),
          of(planner.order()),
          joined(like, parts, &Part::nodes, ScalarType::Int),
          joined(like, parts, &Part::slot, ScalarType::Int),
          joined(like, parts, &Part::col, ScalarType::Short)};
}

// The layout for features of `row_bytes` for each column, or else nothing.
std::vector<Tensor> plan_blocks(Tensor ptr, Tensor col, OptTensor slot,
                                int64_t num_cols, int64_t flags, int64_t row_bytes,
                                bool slots) {
  const Edges edges = read_edges(ptr, col, slot, num_cols, flags);
  require(row_bytes > 0, "row_bytes must be positive");
  check_pointers(edges);
  int64_t longest = 0;
  for (int64_t row = 0; row < edges.num_rows; ++row)
    longest = std::max(longest, edges.ptr[row + 1] - edges.ptr[row]);
  const int64_t entries = edges.ptr[edges.num_rows] - edges.ptr[0];
  // One thread does all of a row here, so a hub would leave the others idle.
  if (entries < kLeastPerColumn * std::max(num_cols, edges.num_rows) ||
      4 * longest * num_threads() >= entries)
    return {};

  const int64_t block_size =
      std::clamp<int64_t>(cache_bytes() * 3 / 4 / row_bytes, 64, 1 << 14);
  const Planner planner(edges, block_size, slots);
  const int64_t count = planner.count_parts();
  Ints where(num_cols, -1);
  const Part sample = planner.plan(4 * count, 8 * count, where);
  if (sample.col.size() < kLeastPerSegment * sample.segments.size()) return {};
  std::vector<Part> parts(count);
  parallel_tasks(count, [&] {
    return [&, where](int64_t p) mutable { parts[p] = planner.plan(p, count, where); };
  });
  const auto is_whole = [](const Part& p) { return p.nodes.empty() || !p.col.empty(); };
  if (!std::all_of(parts.begin(), parts.end(), is_whole) ||
      2 * std::count_if(parts.begin(), parts.end(), pays) < count)
    return {};
  return to_tensors(col, planner, parts);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("plan_blocks", TORCH_BOX(&plan_blocks));
}

}  // namespace bls
