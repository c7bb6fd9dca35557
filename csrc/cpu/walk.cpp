// The two orders in which entries are visited: row by row, or block by block.
#include <numeric>

#include "blocks.h"
#include "packer.h"

namespace bls {
namespace {

class RowWalker {
 public:
  RowWalker(const Walk& walk, int64_t thread)
      : walk_(walk),
        visitor_(walk.make_visitor(thread)),
        packer_(std::make_unique<Packer>(walk)) {
    std::iota(packer_->place, packer_->place + Run::kRows, 0);
  }

  void operator()(const Run& run) {
    const Batch batch = pack(run, true);
    const int64_t bytes = run.count * walk_.state_bytes;
    char* states = states_.reserve(bytes);
    for (int64_t pass = 0; pass < walk_.passes; ++pass) {
      visit(batch, pass, states);
      visitor_->finish(batch.row, batch.count, pass, states);
    }
  }

  // Leaves the state of each pass in `states`.
  void visit_piece(const Run& piece, bool is_first, char* states) {
    const Batch batch = pack(piece, is_first);
    for (int64_t pass = 0; pass < walk_.passes; ++pass)
      visit(batch, pass, states + pass * walk_.state_bytes);
  }

 private:
  void visit(const Batch& batch, int64_t pass, char* states) {
    const Inputs inputs = visitor_->inputs(pass);
    // The loops prefetch for later entries, but nothing does for the first ones.
    for (int i = 0; inputs[0] && i < std::min(batch.size, Batch::kLookAhead); ++i)
      prefetch(inputs[0].row<char>(batch.col[i]),
               std::min<int64_t>(inputs[0].width * bytes_of(inputs[0].type), 256));
    std::memset(states, 0, batch.count * walk_.state_bytes);
    visitor_->visit(batch, inputs, pass, states);
  }

  Batch pack(const Run& run, bool may_add) {
    const Edges& edges = walk_.edges;
    Packer& packer = *packer_;
    const int32_t first = run.first, num_loops = edges.loops ? edges.num_cols : 0;
    std::copy_n(run.offset, run.count + 1, packer.offset);
    for (int s = 0; s < run.count; ++s) {
      packer.row[s] = first + s;
      packer.self[s] = first + s < num_loops ? first + s : -1;
    }
    read_columns(edges, run.start, run.size(), packer.col);
    if (walk_.needs_slots && edges.slot)
      copy_checked(edges.slot + run.start, run.size(), edges.num_entries, packer.slot);
    else if (walk_.needs_slots)
      std::iota(packer.slot, packer.slot + run.size(), int32_t(run.start));
    return packer(run.count, edges.added && may_add, !edges.given, nullptr);
  }

  const Walk& walk_;
  std::unique_ptr<Visitor> visitor_;
  std::unique_ptr<Packer> packer_;
  Scratch<char> states_;
};

// The threads share each hub piece by piece. The pieces' states merge in order.
void walk_hubs(const Walk& walk, const std::vector<int32_t>& hubs) {
  const Indices ptr = walk.edges.ptr;
  std::vector<int64_t> pieces{0};  // before each hub
  for (const int32_t hub : hubs)
    pieces.push_back(pieces.back() + (ptr[hub + 1] - ptr[hub] - 1) / Batch::kLongest +
                     1);
  const int64_t bytes = walk.passes * walk.state_bytes;
  Scratch<char> memory;
  char* states = memory.reserve(pieces.back() * bytes);

  const auto make_worker = [&](int64_t thread) {
    return [&, walker = RowWalker(walk, thread)](int64_t index) mutable {
      const int64_t h =
          std::upper_bound(pieces.begin(), pieces.end(), index) - pieces.begin() - 1;
      const int64_t start = ptr[hubs[h]] + (index - pieces[h]) * Batch::kLongest;
      const int32_t size = std::min<int64_t>(Batch::kLongest, ptr[hubs[h] + 1] - start);
      walker.visit_piece({hubs[h], start, 1, {0, size}}, index == pieces[h],
                         states + index * bytes);
    };
  };
  parallel_tasks(pieces.back(), make_worker, walk.fixed_order);
  parallel_tasks(hubs.size(), [&](int64_t thread) {
    return [&, visitor = walk.make_visitor(thread)](int64_t h) {
      for (int64_t pass = 0; pass < walk.passes; ++pass) {
        char* state = states + pieces[h] * bytes + pass * walk.state_bytes;
        for (int64_t piece = 1; piece < pieces[h + 1] - pieces[h]; ++piece)
          visitor->merge(state, state + piece * bytes);
        visitor->finish(&hubs[h], 1, pass, state);
      }
    };
  });
}

// Copies of a block's rows: side by side, aligned, and on one huge page.
class Panels {
 public:
  static int64_t stride_of(const Matrix& matrix) {
    const int64_t bytes = matrix ? matrix.width * bytes_of(matrix.type) : 0;
    return bytes > 32 ? round_up(bytes, 64) : bytes;
  }

  Panels(Scratch<char>& memory, int64_t row_bytes, const int32_t* node, int64_t count)
      : next_(memory.reserve(row_bytes * count + 64 * 8)), node_(node), count_(count) {}

  Matrix copy(const Matrix& from) {
    if (!from) return from;
    const int64_t stride = stride_of(from), bytes = from.width * bytes_of(from.type);
    char* to = next_;
    next_ += round_up(stride * count_, 64);
    if (bytes == 4)
      gather(from, node_, count_, reinterpret_cast<float*>(to));
    else
      for (int64_t i = 0; i < count_; ++i) {
        prefetch(from.row<char>(node_[std::min(i + 16, count_ - 1)]), bytes);
        copy_row(from.row<char>(node_[i]), bytes, to + i * stride);
      }
    return {to, next_, from.width, stride, from.type};
  }

 private:
  static BLS_INLINE void copy_row(const char* from, int64_t bytes, char* to) {
    using Bytes = Vector<char>;
    int64_t i = 0;
    for (; i + kVectorBytes <= bytes; i += kVectorBytes) {
      store(to + i, load<Bytes>(from + i));
      asm("");  // or this would become a call of memcpy
    }
    if (i < bytes) std::memcpy(to + i, from + i, bytes - i);
  }

  char* next_;
  const int32_t* node_;
  const int64_t count_;
};

class BlockWalker {
 public:
  BlockWalker(const Walk& walk, int64_t thread)
      : walk_(walk),
        layout_(walk.edges.blocks),
        visitor_(walk.make_visitor(thread)),
        packer_(std::make_unique<Packer>(walk)) {}

  void operator()(int64_t part) {
    // Fresh pages would cost a small graph as much as its sums, so these stay.
    static thread_local Scratch<char> panels, states;
    constexpr int64_t kMostKept = 1 << 24;
    const auto [first_row, num_rows] = range(layout_.parts, part, 0, layout_.rows.size);
    const auto [first, count] =
        range(layout_.parts, part, 1, layout_.blocks.size / 2 - 1);
    rows_ = layout_.rows.data + first_row, num_rows_ = num_rows;
    check_below(rows_, num_rows, walk_.edges.num_rows);
    char* state = states.reserve(num_rows * walk_.state_bytes);
    for (int64_t pass = 0; pass < walk_.passes; ++pass) {
      std::memset(state, 0, num_rows * walk_.state_bytes);
      for (int64_t block = first; block < first + count; ++block)
        visit_block(block, pass, panels, state);
      visitor_->finish(rows_, num_rows, pass, state);
    }
    for (Scratch<char>* memory : {&panels, &states})
      if (memory->capacity() > kMostKept) *memory = {};
  }

 private:
  // What one column of a table of two says of an item: its start and its size.
  static std::pair<int64_t, int64_t> range(Blocks::Array<int32_t> table, int64_t item,
                                           int column, int64_t limit) {
    const int64_t begin = table.data[2 * item + column];
    const int64_t end = table.data[2 * item + 2 + column];
    require(0 <= begin && begin <= end && end <= limit, kBadPointers);
    return {begin, end - begin};
  }

  static void check_below(const int32_t* index, int64_t size, int64_t limit) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < size; ++i) largest = std::max<uint32_t>(largest, index[i]);
    require(size == 0 || largest < limit, kBadIndex);
  }

  void visit_block(int64_t block, int64_t pass, Scratch<char>& memory, char* states) {
    const Edges& edges = walk_.edges;
    const auto [first_node, num_nodes] =
        range(layout_.blocks, block, 0, layout_.nodes.size);
    const auto [first, count] =
        range(layout_.blocks, block, 1, layout_.segments.size / 3 - 1);
    const int32_t* node = layout_.nodes.data + first_node;
    check_below(node, num_nodes, edges.num_cols);

    Inputs inputs = visitor_->inputs(pass);
    const Matrix threshold = edges.transposed ? edges.threshold : Matrix{};
    int64_t row_bytes =
        Panels::stride_of(edges.col_prob) + Panels::stride_of(threshold);
    for (const Matrix& input : inputs) row_bytes += Panels::stride_of(input);
    Panels panels(memory, row_bytes, node, num_nodes);
    for (Matrix& input : inputs) input = panels.copy(input);
    visitor_->prepare(inputs, num_nodes);
    packer_->col_prob = panels.copy(edges.col_prob);
    packer_->col_threshold = panels.copy(threshold);

    const auto* segments = reinterpret_cast<const Segment*>(layout_.segments.data);
    for (int64_t s = first; s < first + count;) {
      const Batch batch = pack(segments + s, first + count - s, node, num_nodes);
      visitor_->visit(batch, inputs, pass, states);
      s += batch.count;
    }
  }

  Batch pack(const Segment* segment, int64_t left, const int32_t* node,
             int64_t num_nodes) {
    Packer& packer = *packer_;
    const int64_t start = segment->start, most = std::min<int64_t>(left, Run::kRows);
    int count = 0;
    int64_t size = packer.offset[0] = 0;
    for (; count < most; ++count) {
      const int64_t end = segment[count + 1].start - start;
      if (count && end > Run::kEntries) break;
      const uint32_t place = segment[count].place;
      require(size <= end && end <= Batch::kLongest && place < num_rows_, kBadPointers);
      packer.offset[count + 1] = size = end;
      packer.place[count] = place, packer.row[count] = rows_[place];
      packer.self[count] = segment[count].self;
    }
    require(0 <= start && start + size <= layout_.col.size, kBadPointers);
    // The hardware gives up on streams that are read in bursts.
    const int64_t ahead =
        std::min<int64_t>(start + 2 * Run::kEntries, layout_.col.size - size);
    prefetch(layout_.col.data + ahead, size * sizeof(uint16_t));
    prefetch(segment + std::min<int64_t>(2 * count, left - count),
             count * sizeof(Segment));
    copy_checked(layout_.col.data + start, size, num_nodes, packer.col);
    if (walk_.needs_slots)
      copy_checked(layout_.slot.data + start, size, walk_.edges.num_slots(),
                   packer.slot);
    return packer(count, false, false, node);
  }

  const Walk& walk_;
  const Blocks& layout_;
  std::unique_ptr<Visitor> visitor_;
  std::unique_ptr<Packer> packer_;
  const int32_t* rows_ = nullptr;  // of the current part
  int64_t num_rows_ = 0;
};

}  // namespace

void walk_rows(const Walk& walk) {
  const Sharing sharing{walk.cost * walk.passes, Batch::kLongest, walk.fixed_order};
  const std::vector<int32_t> hubs =
      parallel_runs(walk.edges, walk.first, walk.last, sharing,
                    [&](int64_t thread) { return RowWalker(walk, thread); });
  if (!hubs.empty()) walk_hubs(walk, hubs);
}

void walk_blocks(const Walk& walk) {
  const Blocks& layout = walk.edges.blocks;
  require(layout.parts.size >= 4 && layout.rows.size == walk.edges.num_rows &&
              (!walk.needs_slots || layout.slot.size == layout.col.size),
          "these blocks do not fit the call");
  parallel_tasks(
      layout.parts.size / 2 - 1,
      [&](int64_t thread) { return BlockWalker(walk, thread); }, walk.fixed_order);
}

}  // namespace bls
