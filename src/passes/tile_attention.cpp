// Attention becomes loops over heads and over tiles of queries, so that only one tile's scores
// exist at a time, in a core's cache. The backward pass gets its own loops, which compute the
// scores again from the rows' saved statistics. Where a constant mask hides keys, as a causal one
// does, the queries are first cut into bands, and each band leaves out the keys that none of its
// queries sees.

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <unordered_set>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/attention.h"
#include "passes/passes.h"
#include "passes/value_ranges.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;
using Part = Attention::Part;

constexpr int64_t kMostBands = 8;  // each has its own kernels
constexpr int64_t kLeastRows = 4;  // in vectors; each tile reads all keys and values
constexpr double kMinBalance = 0.8;

struct Band {
  int64_t first_query, queries, rows;  // `rows` of the queries make a tile
  int64_t first_key, keys;
};

/// The labels of the queries and the keys, in a product that makes or takes scores.
std::pair<int64_t, int64_t> labels_of(const Attention& attention, Value product) {
  const int tensor = attention.has(product, Part::Product) ? attention.scores_in(product) : 2;
  const Subscripts& subscripts = product->attrs.subscripts[tensor];
  const int64_t first = subscripts.end()[-2].label;
  const int64_t second = subscripts.back().label;
  if (tensor < 2 && attention.has(product->operands[tensor], Part::Transposed))
    return {second, first};
  return {first, second};
}

/// Of a product's tensor, once its leading axes are one; or -1.
int axis_of(Value product, int tensor, int64_t label) {
  const Subscripts& subscripts = product->attrs.subscripts[tensor];
  return subscripts.back().label == label ? 2 : subscripts.end()[-2].label == label ? 1 : -1;
}

class BandChooser {
 public:
  BandChooser(const Attention& attention, const Values& results, const Target& target,
              ValueRanges& ranges)
      : attention_(attention), results_(results), target_(target), ranges_(ranges) {}

  std::vector<Band> run() {
    const int64_t least = std::min<int64_t>(kLeastRows * target_.lanes(), target_.l1_bytes / 512);
    const int64_t queries = attention_.queries;
    int64_t length = round_up(ceil_div(queries, kMostBands), least);
    if (length >= queries || band(0, length).keys == attention_.keys) length = queries;
    std::vector<Band> bands;
    for (int64_t first = 0; first < queries; first += length) {
      Band whole = band(first, std::min(length, queries - first));
      const auto room =
          static_cast<int64_t>(target_.costs.score_bytes * target_.l2_bytes) / (4 * whole.keys);
      if (whole.queries > 2 * room) {
        whole.rows = std::max(room / least, int64_t{1}) * least;
        while (whole.queries % whole.rows >= least) whole.rows -= least;
      }
      Band rest = whole;
      rest.queries = rest.rows = whole.queries % whole.rows;
      rest.first_query += whole.queries -= rest.queries;
      std::ranges::copy_if(std::array{whole, rest}, std::back_inserter(bands), &Band::queries);
    }
    return bands;
  }

 private:
  Band band(int64_t first, int64_t queries) {
    const int64_t step = target_.lanes();
    const int64_t keys = attention_.keys;
    const auto steps = std::views::iota(int64_t{1}, ceil_div(keys, step));
    auto count_while = [&](auto holds) {
      return std::ranges::partition_point(steps, holds) - steps.begin();
    };
    auto is_hidden = [&](int64_t begin, int64_t end) {
      return adds_nothing({first, first + queries}, {begin, end});
    };
    int64_t end = step * (1 + count_while([&](int64_t n) { return !is_hidden(n * step, keys); }));
    if (end >= keys || !is_hidden(end, keys)) end = keys;
    int64_t begin =
        step * count_while([&](int64_t n) { return n * step < end && is_hidden(0, n * step); });
    if (begin && !is_hidden(0, begin)) begin = 0;
    return {first, queries, queries, begin, end - begin};
  }

  bool adds_nothing(std::pair<int64_t, int64_t> queries, std::pair<int64_t, int64_t> keys) {
    return std::ranges::all_of(results_, [&](Value node) {
      if (node->op != Op::Reduce && node->op != Op::Contract) return true;
      Value scores = node->operands[node->op == Op::Contract ? attention_.scores_in(node) : 0];
      ValueRanges::Box box = ValueRanges::whole(scores->shape());
      box.end()[-2] = queries;
      box.back() = keys;
      if (attention_.has(scores, Part::Transposed)) std::swap(box.back(), box.end()[-2]);
      return is_float(node->dtype()) &&
             ranges_.of(scores, box).is(identity(node->attrs.reducer, node->dtype()).real);
    });
  }

  const Attention& attention_;
  const Values& results_;
  const Target& target_;
  ValueRanges& ranges_;
};

/// Builds the loops for some of an attention's rows and products. In them, scores have the shape
/// [heads, queries, keys], and rows [heads, queries].
class LoopBuilder {
 public:
  using Outside = std::function<Value(Value)>;

  LoopBuilder(Builder& b, const Attention& attention, const Values& results, Outside outside)
      : b_(b),
        attention_(attention),
        results_(results),
        inside_(results.begin(), results.end()),
        outside_(std::move(outside)) {}

  Values run(const std::vector<Band>& bands, int64_t heads_per_turn, int threads) {
    const int64_t turns = attention_.heads / heads_per_turn;
    const bool shares_heads = threads > 1 && balance(turns, threads) >= kMinBalance;
    auto body = [&](Value counter, const Values&) {
      head_ = counter;
      std::vector<Values> pieces(results_.size());
      for (const Band& band : bands) {
        const Values parts = run_band(band, shares_heads ? 1 : threads);
        for (size_t i = 0; i < parts.size(); ++i) pieces[i].push_back(parts[i]);
      }
      Values joined;
      for (size_t i = 0; i < pieces.size(); ++i)
        joined.push_back(join(results_[i], pieces[i], bands));
      return joined;
    };
    Values all = b_.loop(turns, {}, {}, body, shares_heads ? std::min<int64_t>(threads, turns) : 0);
    for (size_t i = 0; i < all.size(); ++i) all[i] = b_.reshape(all[i], results_[i]->shape());
    return all;
  }

 private:
  /// Or -1, if it sums over them.
  int query_axis(Value result) const {
    return result->op == Op::Contract ? axis_of(result, 2, labels_of(attention_, result).first) : 1;
  }

  Value join(Value result, const Values& pieces, const std::vector<Band>& bands) {
    b_.origin = result->origin;
    if (query_axis(result) >= 0) return b_.concat(pieces, query_axis(result));
    const int axis = axis_of(result, 2, labels_of(attention_, result).second);
    Value sum = nullptr;
    for (size_t i = 0; i < pieces.size(); ++i) {
      Dims offsets(3);
      Dims shape = pieces[i]->shape();
      offsets[axis] = bands[i].first_key;
      shape[axis] = attention_.keys;
      Value padded = b_.pad(pieces[i], offsets, {1, 1, 1}, shape);
      sum = sum ? b_.apply(Fn::Add, {sum, padded}) : padded;
    }
    return sum;
  }

  Values run_band(const Band& band, int threads) {
    band_ = band;
    tiles_.clear();
    factors_.clear();
    // What all tiles read stands outside their loop, and so does any copy of it.
    std::unordered_set<Value> seen;
    for (Values pending = results_; !pending.empty();) {
      Value node = pending.back();
      pending.pop_back();
      if (!is_inside(node) || !seen.insert(node).second) continue;
      for (int k = 0; k < std::ssize(node->operands); ++k) {
        Value operand = node->operands[k];
        const bool is_own = node->op != Op::Contract || (attention_.has(node, Part::Product) &&
                                                         k == attention_.scores_in(node));
        if (is_own) pending.push_back(operand);
        if (!is_own) factors_[{node, k}] = factor_for_band(node, k);
      }
    }
    const int64_t turns = band.queries / band.rows;
    const int64_t workers = threads > 1 && balance(turns, threads) >= kMinBalance
                                ? std::min<int64_t>(threads, turns)
                                : 0;
    std::vector<Yield> yields;
    for (Value result : results_)
      yields.push_back(query_axis(result) < 0 ? Yield::Sum : Yield::Stack);
    auto body = [&](Value counter, const Values&) {
      tile_ = counter;
      Values tiles;
      for (Value result : results_)
        tiles.push_back(b_.move_axis(tile(result), std::max(query_axis(result), 0), 0));
      return tiles;
    };
    Values parts = b_.loop(turns, {}, yields, body, workers);
    for (size_t i = 0; i < parts.size(); ++i) {
      const int axis = query_axis(results_[i]);
      if (axis >= 0) parts[i] = b_.move_axis(parts[i], 0, axis);
      if (axis < 0 && workers) parts[i] = b_.reduce(parts[i], {0});
    }
    return parts;
  }

  bool is_inside(Value node) const {
    return inside_.contains(node) || attention_.has(node, Part::Scores) ||
           attention_.has(node, Part::Transposed);
  }

  Value for_band(Value x, Dims shape, int query_axis, int key_axis) {
    x = b_.piece(b_.reshape(x, prepend(attention_.heads, std::move(shape))), head_);
    if (query_axis >= 0) x = b_.slice_axis(x, query_axis, band_.first_query, band_.queries);
    return key_axis < 0 ? x : b_.slice_axis(x, key_axis, band_.first_key, band_.keys);
  }

  Value for_tile(Value x, int query_axis) {
    return query_axis < 0
               ? x
               : b_.move_axis(b_.piece(b_.move_axis(x, query_axis, 0), tile_), 0, query_axis);
  }

  Value factor_for_band(Value product, int k) {
    const auto [query, key] = labels_of(attention_, product);
    const Dims& shape = product->operands[k]->shape();
    return for_band(outside_(product->operands[k]), {shape.end() - 2, shape.end()},
                    axis_of(product, k, query), axis_of(product, k, key));
  }

  Value tile(Value node) {
    if (Value known = tiles_[{node}]) return known;
    Value result = node->op == Op::Contract ? product(node) : tile_of_other(node);
    return tiles_[{node}] = result;
  }

  Value tile_of_other(Value node) {
    const bool is_rows = attention_.has(node, Part::Rows) && node->op != Op::Reduce;
    Values operands;
    for (Value operand : node->operands) {
      if (is_inside(operand)) {
        operands.push_back(tile(operand));
      } else if (is_rows || node->op == Op::Broadcast) {
        operands.push_back(for_tile(for_band(outside_(operand), {attention_.queries}, 1, -1), 1));
      } else {
        operands.push_back(brought_in({operand}));
      }
    }
    b_.origin = node->origin;
    Value x = operands[0];
    switch (node->op) {
      case Op::Reshape: return x;
      case Op::Transpose: return b_.transpose(x, {0, 2, 1});
      case Op::Broadcast: return b_.broadcast(x, {x->shape()[0], band_.rows, band_.keys}, {0, 1});
      case Op::Reduce: return b_.reduce(x, {2}, node->attrs.reducer);
      default: return b_.apply(node->attrs.fn, operands, node->dtype());
    }
  }

  /// The tile of a mask, a bias or noise. `path` has views, and last the value that they show. What
  /// is as large as a head's scores is computed in the loop, so that it never exists whole.
  Value brought_in(const Values& path) {
    if (Value known = tiles_[path]) return known;
    Value node = path.back();
    Values deeper = path;
    const bool is_large = node->type.elements() >= attention_.queries * attention_.keys;
    if (is_view(node) && node->op != Op::Piece) {
      deeper.push_back(node->operands[0]);
      return brought_in(deeper);
    }
    Value result = nullptr;
    if (node->op == Op::Elementwise && is_large && tiles_.size() < kMostRepeated) {
      Values operands;
      for (Value operand : node->operands) {
        deeper.back() = operand;
        operands.push_back(brought_in(deeper));
      }
      result = b_.apply(node->attrs.fn, operands, node->dtype());
    } else {
      Value whole = outside_(node);
      for (auto view = path.rbegin() + 1; view != path.rend(); ++view)
        whole = b_.add((*view)->op, {whole->dtype(), (*view)->shape()}, {whole}, (*view)->attrs);
      result = for_tile(for_band(whole, {attention_.queries, attention_.keys}, 1, 2), 1);
    }
    return tiles_[path] = result;
  }

  Value product(Value node) {
    const auto [query, key] = labels_of(attention_, node);
    const int64_t head = std::ssize(label_extents(*node));
    std::vector<Subscripts> subscripts;
    for (const Subscripts& old : node->attrs.subscripts)
      subscripts.push_back({{head}, old.end()[-2], old.back()});
    Values operands;
    for (int k = 0; k < 2; ++k) {
      auto factor = factors_.find({node, k});
      operands.push_back(factor == factors_.end()
                             ? tile(node->operands[k])
                             : for_tile(factor->second, axis_of(node, k, query)));
    }
    Dims shape = {operands[0]->shape()[0], node->shape().end()[-2], node->shape().back()};
    if (const int axis = axis_of(node, 2, query); axis >= 0) shape[axis] = band_.rows;
    if (const int axis = axis_of(node, 2, key); axis >= 0) shape[axis] = band_.keys;
    b_.origin = node->origin;
    if (!attention_.has(node, Part::Product) || query_axis(node) < 0)
      return b_.contract(operands[0], operands[1], subscripts, shape);

    // Dividing by a row's sum is less work after the product.
    Value& scores = operands[attention_.scores_in(node)];
    Value rows =
        scores->is(Fn::Mul) && scores->dtype() == node->dtype() ? scores->operands[1] : nullptr;
    if (rows && (rows->op != Op::Broadcast || rows->attrs.axes != Dims{0, 1})) rows = nullptr;
    if (rows) scores = scores->operands[0];
    Value sums = b_.contract(operands[0], operands[1], subscripts, shape);
    return rows ? b_.apply(Fn::Mul,
                           {sums, b_.broadcast(rows->operands[0], shape, {0, query_axis(node)})})
                : sums;
  }

  static constexpr size_t kMostRepeated = 200;  // nodes

  Builder& b_;
  const Attention& attention_;
  const Values& results_;
  std::unordered_set<Value> inside_;
  Outside outside_;
  Band band_{};
  Value head_ = nullptr;  // the loops' counters
  Value tile_ = nullptr;
  std::map<Values, Value> tiles_;
  std::map<std::pair<Value, int>, Value> factors_;  // by product and operand
};

class AttentionTiler : public Rewriter {
 public:
  AttentionTiler(const Program& source, const Target& target)
      : Rewriter(source), target_(target), threads_(target.threads) {}

 private:
  /// Parts of one attention that will share loops, and the other nodes that wait for those.
  struct Phase {
    const Attention* attention = nullptr;
    Values results;
    Values waiting;
    std::unordered_map<Value, bool> is_waiting;  // false for the results
  };

  Value rewrite(Value node) override {
    const int threads = threads_;
    if (node->attrs.workers || node->attrs.in_flight) threads_ = 1;
    Value result = clone(node);
    threads_ = threads;
    return result;
  }

  Values rewrite_block(const Block& block) override {
    const std::vector<Attention> attentions =
        find_attentions(block, target_.l2_bytes * threads_ / 16);
    std::unordered_map<Value, const Attention*> owners;
    for (const Attention& attention : attentions) {
      for (const auto& [node, part] : attention.parts) owners[node] = &attention;
    }
    Phase phase;
    for (const auto& owned : block.nodes) {
      Value node = owned.get();
      auto follows = [&](auto is_late) {
        return std::ranges::any_of(
            node->operands, [&](Value x) { return phase.is_waiting.contains(x) && is_late(x); });
      };
      if (auto owner = owners.find(node); owner != owners.end()) {
        // A product's result leaves the loop before anything uses it.
        auto is_late = [&](Value x) {
          return phase.is_waiting.at(x) || x->op == Op::Contract || node->op == Op::Contract;
        };
        if (owner->second != phase.attention || follows(is_late)) finish(phase);
        phase.attention = owner->second;
        if (phase.attention->has(node, Part::Rows) || phase.attention->has(node, Part::Product)) {
          phase.results.push_back(node);
          phase.is_waiting[node] = false;
        }
      } else if (!phase.results.empty() &&
                 (!has_value(node) || follows([](Value) { return true; }))) {
        phase.waiting.push_back(node);
        phase.is_waiting[node] = true;
      } else {
        visit(node);
      }
    }
    finish(phase);
    return mapped(block.results);
  }

  void finish(Phase& phase) {
    if (!phase.results.empty()) {
      const Attention& attention = *phase.attention;
      const std::vector<Band> bands = BandChooser(attention, phase.results, target_, ranges_).run();
      b_.origin = phase.results.front()->origin;
      LoopBuilder builder(b_, attention, phase.results, [&](Value old) { return mapped(old); });
      const Values results = builder.run(bands, heads_per_turn(attention), threads_);
      for (size_t i = 0; i < results.size(); ++i) map_[phase.results[i]] = results[i];
    }
    for (Value node : phase.waiting) visit(node);
    phase = {};
  }

  /// Short sequences come several at a time, or the kernels would be too small.
  int64_t heads_per_turn(const Attention& attention) const {
    int64_t heads = target_.l1_bytes / (4 * attention.queries * attention.keys);
    while (heads > 1 &&
           (attention.heads % heads || balance(attention.heads / heads, threads_) < kMinBalance))
      --heads;
    return std::max<int64_t>(heads, 1);
  }

  const Target& target_;
  int threads_;
  ValueRanges ranges_;
};

}  // namespace

Program tile_attention(const Program& program, const Target& target) {
  Program tiled = AttentionTiler(program, target).run();
  // Most rows are needed only inside their loops.
  while (std::optional<Program> leaner = untangle_loops(tiled)) tiled = std::move(*leaner);
  return tiled;
}

}  // namespace tremula
