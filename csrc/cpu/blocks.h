// The layout in which a dense graph is summed from the L2 cache.
//
// The rows are scheduled so that those with like neighbours follow each other, and
// cut into parts of equal work. The columns that a part reads are cut into blocks
// whose features fit in the cache. A segment is the entries of one row in one block.
// Self loops are already added or dropped.
//
//   parts     [parts + 1, 2]     each one's start in `rows` and in `blocks`
//   blocks    [blocks + 1, 2]    each one's start in `nodes` and in `segments`
//   segments  [segments + 1, 3]  see below
//   rows      the schedule
//   nodes     the columns of each block
//   col       for each entry, its column's place in its block
//   slot      for each entry; empty unless asked for
#pragma once

#include <cstdint>

namespace bls {

struct Segment {
  int32_t start;  // in `col`
  int32_t place;  // of its row in the part
  int32_t self;   // the place in the block that is its self loop, or -1
};

}  // namespace bls
