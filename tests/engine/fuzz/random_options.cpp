#include "random_options.h"

#include "ir/error.h"

namespace tremula {
namespace {

using Vectors = Target::Vectors;
constexpr auto kAllVectors = {Vectors::Portable, Vectors::Neon, Vectors::Avx2, Vectors::Avx512};

void for_each_setting(auto& options, const auto& visit) {
  visit("l1_bytes", options.target.l1_bytes);
  visit("l2_bytes", options.target.l2_bytes);
  visit("threads", options.target.threads);
  visit("min_shared_cycles", options.target.min_shared_cycles);
  visit("fold_budget_bytes", options.fold_budget_bytes);
  visit("tile_samples", options.tile_samples);
  visit("recompute", options.recompute);
  visit("tiles_worth_packing", options.target.costs.tiles_worth_packing);
  visit("kernel_start", options.target.costs.kernel_start);
  visit("dot", options.target.dot);
  visit("dot_handicap", options.target.costs.dot_handicap);
  visit("has_uneven_cores", options.target.has_uneven_cores);
  visit("fewest_strips", options.target.costs.fewest_strips);
}

/// Products of these sizes would never choose the instruction for its speed.
void force_dot(Target& target, int dot) {
  if (dot < 0 || target.vectors != Vectors::Avx512 || !dot_instructions()[dot].is_present()) return;
  target.dot = dot;
  target.costs.dot_handicap = 0.001;
}

}  // namespace

CompileOptions random_options(Choices& choices) {
  CompileOptions options = {
      .target = {.vectors = choices.among(kAllVectors),
                 .l1_bytes = choices.among({32 << 10, 4 << 10, 1 << 10}),
                 .l2_bytes = choices.among({1 << 20, 64 << 10, 8 << 10}),
                 .threads = choices.among({1, 2, 2, 3, 4, 7, 16, 64}),
                 .min_shared_cycles = choices.among({8000., 100., 0.}),
                 .costs = {.kernel_start = choices.among({7000., 0.}),
                           .tiles_worth_packing = choices.among({16., 1.})}},
      .fold_budget_bytes = choices.among({0, 128 << 20, 128 << 20, 20 << 10, 2 << 10}),
      .tile_samples = choices.among({false, true, true}),
      .winograd = false,  // which rounds
      .recompute = choices.one_in(3)};
  force_dot(options.target, choices.among({-1, 0, 1}));
  options.target.has_uneven_cores = choices.one_in(4);
  options.target.costs.fewest_strips = choices.among({16., 2.});
  return options;
}

std::string to_text(const CompileOptions& options) {
  std::string text = cat(options.target.vectors_name());
  for_each_setting(options,
                   [&](const char* name, auto value) { text += cat(' ', name, ' ', value); });
  return text;
}

CompileOptions parse_options(const std::string& text) {
  CompileOptions options{.winograd = false};
  std::istringstream words(text);
  std::string word;
  words >> word;
  for (Vectors vectors : kAllVectors) {
    if (word == Target{.vectors = vectors}.vectors_name()) options.target.vectors = vectors;
  }
  for_each_setting(options, [&](const char* name, auto& value) {
    if (words >> word) require(word == name && words >> value, "expected ", name, " in ", text);
  });
  return options;
}

}  // namespace tremula
