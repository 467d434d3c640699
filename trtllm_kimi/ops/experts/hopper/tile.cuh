// What the sort hands to the products.
#pragma once

#include <ptx.cuh>

// Consecutive sorted rows that belong to one expert.
struct alignas(16) Tile {
  int expert, first_row, rows;
  int alone;  // the expert has no other tile, so its weights are read once
};
