#include "compiler/pipeline.h"

#include <algorithm>

#include "ir/remarks.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "lower/lower.h"
#include "passes/passes.h"

namespace tremula {
namespace {

void verify_after(std::string_view pass, const Program& program) try {
  verify(program);
} catch (const InternalError& error) {
  throw InternalError(cat("after ", pass, ": ", error.what()));
}

int loop_depth(const Block& block) {
  int depth = 0;
  for (const auto& node : block.nodes) {
    if (node->body) depth = std::max(depth, 1 + loop_depth(*node->body));
  }
  return depth;
}

bool is_staged(const Program& program) {
  bool staged = false;
  walk(program.main, [&](Value node) { staged |= node->attrs.in_flight > 0; });
  return staged;
}

constexpr std::array kPasses = {
    Pass{"mask_padding", [](auto& p, auto&) { return mask_padding(p); }},
    Pass{"fold", [](auto& p, auto& o) { return std::optional(fold(p, o)); }},
    Pass{"crop", [](auto& p, auto&) { return crop(p); }},
    Pass{"update_rows", [](auto& p, auto&) { return update_rows(p); }},
    Pass{"tile_samples",
         [](auto& p, auto& o) {
           return o.tile_samples && !is_staged(p) ? tile_samples(p, o.target) : std::nullopt;
         }},
    Pass{"split_strides", [](auto& p, auto& o) { return split_strides(p, o.target); }},
    Pass{"winograd",
         [](auto& p, auto& o) { return o.winograd ? apply_winograd(p, o.target) : std::nullopt; }},
    Pass{"pad_convolutions", [](auto& p, auto& o) { return pad_convolutions(p, o.target); }},
    Pass{"simplify", [](auto& p, auto&) { return std::optional(simplify(p)); }},
    Pass{"recompute", [](auto& p, auto& o) { return recompute(p, o.recompute); }},
    Pass{
        "tile_attention",
        [](auto& p, auto& o) { return is_staged(p) ? std::nullopt : tile_attention(p, o.target); }},
    Pass{"split_reductions", [](auto& p, auto& o) { return split_reductions(p, o.target); }},
    Pass{"send_early", [](auto& p, auto&) { return send_early(p); }},
    Pass{"choose_layouts",
         [](auto& p, auto& o) { return std::optional(choose_layouts(p, o.target)); }},
};

/// Hands each stage's result and remarks to the options' `dump`, if there is one.
class Dumper {
 public:
  explicit Dumper(const CompileOptions& options) : options_(options) {
    if (options.dump) remarks_.emplace();
  }

  void operator()(std::string_view stage, const auto& make_text) {
    if (remarks_) options_.dump(stage, make_text(), remarks_->take());
  }

 private:
  const CompileOptions& options_;
  std::optional<Remarks> remarks_;
};

}  // namespace

std::span<const Pass> all_passes() { return kPasses; }

Program tidy(const Program& program) {
  const std::optional<Program> masked = mask_padding(program);
  Program current = simplify(masked ? *masked : program);
  while (true) {
    std::optional<Program> next = untangle_loops(current);
    if (!next) next = defer_work(current);
    if (!next) return current;
    verify_after("tidying", *next);
    current = simplify(*next);
  }
}

Program fold(const Program& program, const CompileOptions& options) {
  const std::optional<Program> widened = widen_sums(program);
  Program current = tidy(widened ? *widened : program);
  for (int level = loop_depth(current.main); level > 0; --level) {
    options.report("optimize");
    current = simplify(fold_batches(current, options.fold_budget_bytes));
    verify_after("fold_batches", current);
  }
  return current;
}

Program optimize(const Program& program, const CompileOptions& options) {
  Dumper dump(options);
  dump("input", [&] { return to_text(program); });
  std::optional<Program> current;
  std::string_view last_change;
  for (const Pass& pass : kPasses) {
    options.report("optimize");
    // Folding ends by simplifying, so only what came after it can need more of that.
    const bool is_needless = pass.name == "simplify" && last_change == "fold";
    if (auto next = is_needless ? std::nullopt : pass.run(current ? *current : program, options)) {
      current = std::move(next);
      verify_after(pass.name, *current);
      last_change = pass.name;
    }
    dump(pass.name, [&] { return to_text(current ? *current : program); });
  }
  return std::move(*current);
}

Plan make_plan(const Program& program, const CompileOptions& options, const Streaming& streaming) {
  return plan_optimized(optimize(program, options), options, streaming);
}

Plan plan_optimized(const Program& optimized, const CompileOptions& options,
                    const Streaming& streaming) {
  options.report("plan");
  Dumper dump(options);
  Plan plan = lower(optimized, options.target);
  if (options.prologue && streaming.is_off()) hoist_prologue(plan);
  schedule_kernels(plan, options.target, options.schedules);
  keep_derived_buffers(plan);
  place_buffers(plan, streaming);
  check_memory(plan);
  plan_pauses(plan);
  plan_sections(plan, options.target);
  dump("plan", [&] { return plan.text(); });
  return plan;
}

}  // namespace tremula
