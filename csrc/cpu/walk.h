// Visiting the kept entries of every row. A kernel says what to do with a batch of
// entries; the walk chooses their order, the threads and where features are read.
#pragma once

#include <array>

#include "rows.h"

namespace bls {

// Kept entries in segments, each of which is a row or a part of one. There are no
// gaps, so loops over them have no branch and can prefetch across short rows.
struct Batch {
  static constexpr int kLongest = 2048;  // segment
  static constexpr int kCapacity = kLongest + Run::kRows + 64;
  static constexpr int kLookAhead = 24;  // `col` can be read this far past `size`

  int count, size;        // of segments, and of entries
  const int32_t* offset;  // [count + 1], into col and slot
  const int32_t* row;     // [count]
  const int32_t* place;   // [count], among the states
  const int32_t* col;     // rows of the inputs
  const int32_t* slot;    // if the walk asked for them
  const int32_t* node;    // the node of each row of the inputs, if they are copies
};

using Inputs = std::array<Matrix, 4>;

// One thread's side of a kernel. In each pass a row has a state, which starts as
// zero bytes, takes in any number of segments, and is finished once.
class Visitor {
 public:
  virtual ~Visitor() = default;
  // What the pass reads by column. The walk may hand back copies of their rows.
  virtual Inputs inputs(int64_t /*pass*/) const { return {}; }
  // May change such copies before they are visited.
  virtual void prepare(Inputs&, int64_t /*num_rows*/) const {}
  virtual void visit(const Batch&, const Inputs&, int64_t pass, char* states) = 0;
  virtual void merge(char* /*state*/, const char* /*other*/) const {}
  virtual void finish(const int32_t* /*rows*/, int64_t /*count*/, int64_t /*pass*/,
                      const char* /*states*/) const {}
};

struct Walk {
  const Edges& edges;
  int64_t first, last;  // rows
  int64_t passes, state_bytes;
  int64_t cost;  // of an entry in one pass, as in Sharing
  bool needs_slots;
  bool fixed_order;  // whether a thread must get the same rows on every run
  std::function<std::unique_ptr<Visitor>(int64_t thread)> make_visitor;
};

void walk_rows(const Walk&);
void walk_blocks(const Walk&);

inline void run(const Walk& walk) {
  walk.edges.blocks.parts.data ? walk_blocks(walk) : walk_rows(walk);
}

// Visitor::merge for states that are sums.
template <typename Real>
void add_state(char* state, const char* other, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += sizeof(Real))
    store(state + i, load<Real>(state + i) + load<Real>(other + i));
}

}  // namespace bls
