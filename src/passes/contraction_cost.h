#pragma once

#include <map>

#include "ir/graph.h"
#include "schedule/register_tile.h"

namespace tremula {

/// Such a product packs its factors, however they lie, and wants them narrow.
bool suits_dot_instruction(const Node& contraction, const Target& target);

/// Estimates of contractions' running times, before layouts are fixed.
class ContractionCosts {
 public:
  struct Choice {
    int64_t vector_label;
    double cycles;
  };

  explicit ContractionCosts(const Target& target) : target_(target) {}

  /// Each label that vector lanes could run along, if it were minor wherever it occurs.
  std::vector<Choice> choices(const Node& contraction);
  double best_cycles(const Node& contraction);

 private:
  const Target& target_;
  std::map<std::tuple<std::vector<ContractionAxis>, int, int>, double> known_;
};

}  // namespace tremula
