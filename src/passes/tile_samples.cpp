// Follows the sample axis from a block's inputs. The contractions that keep it, and all that
// follows from them sample by sample, move into a parallel loop over tiles of samples, so that a
// core takes a tile through the whole forward and backward pass in its own cache. Sums over the
// samples become one partial sum for each core.

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "ir/ops.h"
#include "ir/remarks.h"
#include "ir/rewriter.h"
#include "passes/passes.h"
#include "passes/recurrences.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;

// Sums keep the order of their terms, so only a whole worker's iterations can go to a faster core.
constexpr int kWorkersForUnevenCore = 3;

enum class Position : uint8_t {
  Before,  // needs no contraction; cheap parts are repeated in the loop
  Inside,
  Summed,  // inside, as a partial sum
  After,
};

struct Tiling {
  int64_t samples = 0;
  std::unordered_map<Value, int> sample_axis;
  std::unordered_map<Value, Position> positions;
  std::unordered_map<Value, int64_t> labels;
  std::unordered_map<Value, Recurrence> recurrences;
  int contractions = 0;
  double terms = 0;  // of those
  int64_t weight_bytes = 0;
  int64_t activation_bytes = 0;
  bool possible = true;

  Position position(Value node) const {
    auto found = positions.find(node);
    return found == positions.end() ? Position::Before : found->second;
  }
};

bool divides_all(const Node& node, const AxisMap& map, int64_t label, int64_t pieces) {
  auto divides = [&](const Dims& labels, const Dims& shape) {
    const int axis = position_of(labels, label);
    return axis < 0 || shape[axis] % pieces == 0;
  };
  return label != AxisMap::kOpaque && divides(map.result, node.shape()) &&
         std::ranges::equal(map.operands, node.operands, divides, {}, &Node::shape);
}

/// The label of the sample axis in the node's operands, if they agree on one.
int64_t sample_label(const Tiling& tiling, const Node& node, const AxisMap& map) {
  std::optional<int64_t> agreed;
  for (size_t k = 0; k < node.operands.size(); ++k) {
    auto axis = tiling.sample_axis.find(node.operands[k]);
    if (axis == tiling.sample_axis.end()) continue;
    const int64_t label = map.operands[k][axis->second];
    agreed = agreed.value_or(label) == label ? label : AxisMap::kOpaque;
  }
  const int64_t label = agreed.value_or(AxisMap::kOpaque);
  return divides_all(node, map, label, tiling.samples) ? label : AxisMap::kOpaque;
}

/// A large gradient is cheaper as one contraction after the loop than updated by every tile.
bool worth_summing_inside(const Node& node, int64_t tiles) {
  if (node.op != Op::Contract && (node.op != Op::Reduce || node.attrs.reducer != Reducer::Sum)) {
    return false;
  }
  Value second = node.operands[node.op == Op::Contract];
  return node.type.bytes() * tiles <= node.operands[0]->type.bytes() + second->type.bytes();
}

void position_node(Tiling& tiling, Value node, int64_t most_tiles) {
  auto follows = [&](Position position) {
    return std::ranges::any_of(node->operands,
                               [&](Value x) { return tiling.position(x) == position; });
  };
  const bool needs_the_end = follows(Position::Summed) || follows(Position::After);
  const Position latest = needs_the_end               ? Position::After
                          : follows(Position::Inside) ? Position::Inside
                                                      : Position::Before;
  const AxisMap map = axis_map(*node);
  const int64_t label = tiling.labels[node] = sample_label(tiling, *node, map);
  const int axis = label == AxisMap::kOpaque ? -1 : position_of(map.result, label);
  const bool contracts = node->op == Op::Contract;

  if (axis >= 0 && !needs_the_end) {
    tiling.sample_axis[node] = axis;
    tiling.positions[node] = contracts ? Position::Inside : latest;
    if (!contracts) return;
    ++tiling.contractions;
    tiling.terms += terms_of(*node);
    tiling.activation_bytes += 2 * node->type.bytes();
    for (size_t k = 0; k < 2; ++k) {
      if (!contains(map.operands[k], label)) tiling.weight_bytes += node->operands[k]->type.bytes();
    }
  } else if (latest == Position::Inside && label != AxisMap::kOpaque &&
             worth_summing_inside(*node, most_tiles)) {
    tiling.positions[node] = Position::Summed;
    tiling.contractions += contracts;
    tiling.terms += contracts ? terms_of(*node) : 0;
  } else if (latest != Position::Before) {
    tiling.positions[node] = Position::After;
    if (!contracts || !needs_the_end || !tiling.possible) return;
    remark(node, "no sample tiles: it needs a result of all samples, as after BatchNorm");
    tiling.possible = false;
  }
}

/// False unless it is a recurrence over the same samples.
bool position_loop(Tiling& tiling, Value loop) {
  auto has_samples = [&](Value x) { return tiling.sample_axis.contains(x); };
  auto may_cut = [&](Value x, int axis) {
    return has_samples(x) ? tiling.sample_axis.at(x) == axis
                          : x->shape()[axis] % tiling.samples == 0;
  };
  const Values inputs = inputs_of(loop);
  auto is_ready = [&](Value x) {
    return tiling.position(x) == Position::Before || tiling.position(x) == Position::Inside;
  };
  if (std::ranges::none_of(inputs, has_samples) || !std::ranges::all_of(inputs, is_ready))
    return false;
  auto found = Recurrence::find(*loop, {has_samples, may_cut});
  if (!found) return false;
  tiling.recurrences.emplace(loop, std::move(*found));
  tiling.positions[loop] = Position::Inside;
  walk(*loop->body, [&](Value node) {
    if (node->op == Op::Contract) tiling.terms += terms_of(*node);
  });
  tiling.contractions += 2;
  for (Value x : inputs) tiling.weight_bytes += has_samples(x) ? 0 : x->type.bytes();
  for (const Type& type : result_types(*loop)) tiling.activation_bytes += type.bytes();
  return true;
}

Tiling analyse(const Block& block, const Target& target) {
  Tiling tiling;
  Values inputs;
  for (const auto& node : block.nodes) {
    if ((node->op == Op::Input || node->op == Op::Piece) && node->rank() > 0)
      inputs.push_back(node.get());
  }
  if (inputs.empty()) return {.possible = false};
  tiling.samples =
      std::ranges::max(inputs, {}, [](Value v) { return v->type.bytes(); })->shape()[0];
  for (Value input : inputs) {
    if (input->shape()[0] % tiling.samples == 0) tiling.sample_axis[input] = 0;
  }
  bool called_host = false;
  bool had_effect = false;
  for (const auto& node : block.nodes) {
    const bool is_first_effect = has_effect(node.get()) && !std::exchange(had_effect, true);
    // Such a call only brings data, as random masks, so it can stay before the tiles.
    if (is_first_effect && node->op == Op::HostCall && node->operands.empty()) continue;
    called_host |= node->op == Op::HostCall;
    if (node->op == Op::Loop) {
      if (position_loop(tiling, node.get())) continue;
      remark(node.get(), "no sample tiles around a loop that does not keep its samples apart");
      return {.possible = false};
    }
    if (node->op == Op::Result && tiling.recurrences.contains(node->operands[0])) {
      tiling.positions[node.get()] = Position::Inside;
      tiling.sample_axis[node.get()] =
          tiling.recurrences.at(node->operands[0]).axis_of(node->attrs.id);
    } else if (called_host && has_effect(node.get())) {
      tiling.positions[node.get()] = Position::After;  // which keeps their order
    } else if (!tiling.sample_axis.contains(node.get())) {
      position_node(tiling, node.get(), ceil_div(tiling.samples, target.lanes()));
    }
  }
  return tiling;
}

/// Equal tiles of samples. Those that are left over go through the same ops after the loop.
struct Tiles {
  int64_t count = 0;
  int64_t size = 0;
};

Tiles choose_tiles(const Tiling& tiling, const Target& target) {
  // Weights are counted once forward and once backward, so these take half of the cache.
  if (!tiling.possible || tiling.activation_bytes == 0) return {};
  if (tiling.weight_bytes > target.l2_bytes) {
    remark(nullptr, "no sample tiles: ", tiling.weight_bytes, " bytes of weights exceed the cache");
    return {};
  }
  if (tiling.contractions == 1) {
    remark(nullptr, "no sample tiles: a single product has nothing to keep in the cache");
    return {};
  }
  const double least_efficiency =
      target.sharing_efficiency(1 + tiling.terms / tiling.contractions / target.lanes());
  Tiles best;
  double best_score = 0;
  auto consider = [&](int64_t tiles, int64_t size) {
    // The cores share the kernels of the rest, which are smaller still.
    const int64_t rest = round_up(tiling.samples - tiles * size, target.lanes());
    const int64_t slots = round_up(tiles, target.threads) * round_up(size, target.lanes());
    const double efficiency =
        tiling.samples / (slots + rest / (least_efficiency * least_efficiency));
    const double overflow = (tiling.activation_bytes + 0.5 * tiling.weight_bytes * tiles) /
                            static_cast<double>(target.l2_bytes * tiles);
    // Each doubling past the cache costs about a tenth.
    const double score = efficiency * std::pow(std::max(overflow, 1.0), -0.15);
    if (efficiency < least_efficiency || score <= best_score) return;
    best = {tiles, size};
    best_score = score;
  };
  for (int64_t tiles = 2; tiles <= tiling.samples; ++tiles) {
    if (tiling.samples % tiles == 0) consider(tiles, tiling.samples / tiles);
  }
  best_score *= 1.2;  // a rest needs kernels of its own
  for (int64_t size = target.lanes(); 2 * size <= tiling.samples; size += target.lanes()) {
    const int64_t tiles = tiling.samples / size;
    consider(tiles, size);
    if (tiles > target.threads) consider(tiles / target.threads * target.threads, size);
  }
  if (!best.count)
    remark(nullptr, "no sample tiles: ", tiling.samples, " samples fill too few lanes or cores");
  return best;
}

class SampleTiler : public Rewriter {
 public:
  SampleTiler(const Program& source, const Target& target) : Rewriter(source), target_(target) {
    find_tiles(source.main);
  }

  bool has_work() const { return !tiled_.empty(); }

 private:
  struct Run {
    int64_t first_sample = 0;
    Tiles tiles;
    Value counter = nullptr;  // unless there is just one
  };

  void find_tiles(const Block& block) {
    Tiling tiling = analyse(block, target_);
    if (const Tiles tiles = choose_tiles(tiling, target_); tiles.count > 0) {
      tiled_[&block] = {std::move(tiling), tiles};
      return;
    }
    for (const auto& node : block.nodes) {
      if (node->body) find_tiles(*node->body);
    }
  }

  Values rewrite_block(const Block& block) override {
    const auto found = tiled_.find(&block);
    if (found == tiled_.end()) return Rewriter::rewrite_block(block);
    tiling_ = std::move(found->second.first);
    const Tiles tiles = found->second.second;

    for (const auto& node : block.nodes) {
      if (tiling_.position(node.get()) == Position::Before) visit(node.get());
    }
    add_tiles(block, tiles, leaving(block));
    for (const auto& node : block.nodes) {
      const Position position = tiling_.position(node.get());
      const bool view_of_stack =
          position == Position::Inside && is_view(node.get()) && map_.contains(node->operands[0]);
      if (position == Position::After || view_of_stack) visit(node.get());
    }
    return mapped(block.results);
  }

  /// The values of the loop that are needed after it.
  Values leaving(const Block& block) const {
    Values used = block.results;
    for (const auto& node : block.nodes) {
      if (tiling_.position(node.get()) != Position::After) continue;
      used.insert(used.end(), node->operands.begin(), node->operands.end());
    }
    Values values;
    for (Value use : used) {
      while (tiling_.position(use) == Position::Inside && is_view(use)) use = use->operands[0];
      const Position position = tiling_.position(use);
      if ((position == Position::Inside || position == Position::Summed) &&
          std::ranges::count(values, use) == 0) {
        values.push_back(use);
      }
    }
    return values;
  }

  bool is_summed(Value old) const { return tiling_.position(old) == Position::Summed; }

  void add_tiles(const Block& block, Tiles tiles, const Values& leaving) {
    std::vector<Yield> yields;
    for (Value old : leaving) yields.push_back(is_summed(old) ? Yield::Sum : Yield::Stack);
    auto body = [&](Value counter, const Values&) {
      return on_tile(block, {0, tiles, counter}, leaving);
    };
    b_.origin = nullptr;
    const int workers = target_.threads * (target_.has_uneven_cores ? kWorkersForUnevenCore : 1);
    const Values results =
        b_.loop(tiles.count, {}, yields, body, std::min<int64_t>(workers, tiles.count));
    const int64_t done = tiles.count * tiles.size;
    const Values rest = done < tiling_.samples
                            ? on_tile(block, {done, {1, tiling_.samples - done}, nullptr}, leaving)
                            : Values{};
    for (size_t i = 0; i < leaving.size(); ++i) {
      Value old = leaving[i];
      b_.origin = old->origin;
      Value all = is_summed(old) ? b_.reduce(results[i], {0}) : results[i];
      if (!rest.empty())
        all = is_summed(old) ? b_.apply(Fn::Add, {all, rest[i]}) : b_.concat({all, rest[i]}, 0);
      map_[old] = is_summed(old) ? all : b_.move_axis(all, 0, tiling_.sample_axis.at(old));
    }
  }

  /// The values that leave, with their samples on the first axis.
  Values on_tile(const Block& block, const Run& run, const Values& leaving) {
    run_ = run;
    brought_in_.clear();
    for (const auto& owned : block.nodes) {
      Value node = owned.get();
      if (tiling_.position(node) != Position::Inside && !is_summed(node)) continue;
      if (node->op == Op::Loop) {
        results_[node] = tiling_.recurrences.at(node).resized(
            b_, {[&](Value old) { return mapped(old); },
                 [&](Value old, int axis) { return tile_of(old, axis); },
                 [&](int64_t extent) { return in_tile(extent); }});
      } else {
        inside_[node] = node->op == Op::Result
                            ? clone(node)
                            : cut(node, axis_map(*node), tiling_.labels.at(node));
      }
    }
    Values results;
    for (Value old : leaving) {
      results.push_back(is_summed(old)
                            ? inside_.at(old)
                            : b_.move_axis(inside_.at(old), tiling_.sample_axis.at(old), 0));
    }
    return results;
  }

  int64_t in_tile(int64_t extent) const { return extent / tiling_.samples * run_.tiles.size; }

  /// The node on one tile.
  Value cut(Value node, const AxisMap& map, int64_t label) {
    Values operands;
    for (size_t k = 0; k < node->operands.size(); ++k) {
      const int axis = position_of(map.operands[k], label);
      operands.push_back(axis < 0 ? mapped(node->operands[k]) : tile_of(node->operands[k], axis));
    }
    Dims shape = node->shape();
    if (const int axis = position_of(map.result, label); axis >= 0)
      shape[axis] = in_tile(shape[axis]);
    return b_.like(*node, operands, shape);
  }

  Value tile_of(Value old, int axis) {
    if (tiling_.position(old) == Position::Inside) return inside_.at(old);
    Value& tile = brought_in_[{old, axis}];
    if (tile) return tile;
    const AxisMap map = axis_map(*old);
    const bool cheap = is_view(old) || old->op == Op::Elementwise || old->op == Op::Gather;
    if (cheap && divides_all(*old, map, map.result[axis], tiling_.samples))
      return tile = cut(old, map, map.result[axis]);
    const int64_t extent = old->shape()[axis];
    Value rows = b_.slice_axis(b_.move_axis(mapped(old), axis, 0), 0,
                               extent / tiling_.samples * run_.first_sample,
                               in_tile(extent) * run_.tiles.count);
    return tile = b_.move_axis(run_.counter ? b_.piece(rows, run_.counter) : rows, 0, axis);
  }

  const Target& target_;
  std::unordered_map<const Block*, std::pair<Tiling, Tiles>> tiled_;
  Tiling tiling_;
  Run run_;
  std::unordered_map<Value, Value> inside_;
  std::map<std::pair<Value, int>, Value> brought_in_;
};

}  // namespace

std::optional<Program> tile_samples(const Program& program, const Target& target) {
  SampleTiler tiler(program, target);
  if (!tiler.has_work()) return std::nullopt;
  return tiler.run();
}

}  // namespace tremula
