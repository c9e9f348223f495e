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
#include "passes/attention_loops.h"
#include "passes/passes.h"
#include "passes/value_ranges.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;
using Part = Attention::Part;

constexpr int64_t kMostBands = 8;   // each has its own kernels
constexpr int64_t kLeastRows = 64;  // each tile reads all keys and values
constexpr int64_t kMostRows = 4;    // times the least, where keys can be cut instead
constexpr double kMinBalance = 0.8;

class BandChooser {
 public:
  BandChooser(const AttentionPhase& phase, int64_t query_step, const Target& target,
              ValueRanges& ranges)
      : attention_(phase.attention),
        query_step_(query_step),
        results_(phase.results),
        can_cut_keys_(phase.can_cut_keys()),
        is_forward_(phase.softmax()),
        target_(target),
        ranges_(ranges) {}

  std::vector<Band> run() {
    const int64_t least = std::min(kLeastRows, target_.l1_bytes / 512);
    const int64_t queries = attention_.queries / query_step_;
    int64_t length = round_up(ceil_div(queries, kMostBands), least);
    if (length >= queries || band(0, length).keys == attention_.keys) length = queries;
    std::vector<Band> bands;
    for (int64_t first = 0; first < queries; first += length) {
      Band whole = band(first, std::min(length, queries - first));
      const auto scores = static_cast<int64_t>(target_.costs.score_bytes * target_.l2_bytes) / 4;
      if (whole.queries * whole.keys > 2 * scores) {
        if (can_cut_keys_)
          whole.columns = columns_for(
              whole.keys,
              scores / std::min(whole.queries, (is_forward_ ? 1 : 2) * kMostRows * least));
        whole.rows =
            std::min(std::max(scores / whole.columns / least, int64_t{1}) * least, whole.queries);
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
  /// A divisor of the keys that is near what is wanted and wastes few lanes, or else all of them.
  int64_t columns_for(int64_t keys, int64_t wanted) const {
    for (int64_t columns = std::min(wanted, keys); 3 * columns >= wanted && columns > 0;
         --columns) {
      if (keys % columns == 0 && balance(columns, target_.lanes()) >= 0.95) return columns;
    }
    return keys;
  }

  Band band(int64_t first, int64_t queries) {
    const int64_t step = target_.lanes();
    const int64_t keys = attention_.keys;
    const auto steps = std::views::iota(int64_t{1}, ceil_div(keys, step));
    auto count_while = [&](auto holds) {
      return std::ranges::partition_point(steps, holds) - steps.begin();
    };
    auto is_hidden = [&](int64_t begin, int64_t end) {
      return adds_nothing({first * query_step_, (first + queries) * query_step_}, {begin, end});
    };
    int64_t end = step * (1 + count_while([&](int64_t n) { return !is_hidden(n * step, keys); }));
    if (end >= keys || !is_hidden(end, keys)) end = keys;
    int64_t begin =
        step * count_while([&](int64_t n) { return n * step < end && is_hidden(0, n * step); });
    if (begin && !is_hidden(0, begin)) begin = 0;
    return {first, queries, queries, begin, end - begin, end - begin};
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
  int64_t query_step_;
  const Values& results_;
  bool can_cut_keys_;
  bool is_forward_;  // which keeps a partial result for each tile of keys
  const Target& target_;
  ValueRanges& ranges_;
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
      const AttentionPhase work{attention, phase.results};
      const Shares shares = choose_shares(attention);
      const std::vector<Band> bands = BandChooser(work, shares.query_step, target_, ranges_).run();
      b_.origin = phase.results.front()->origin;
      const Values results =
          add_attention_loops(b_, work, bands, shares, [&](Value old) { return mapped(old); });
      for (size_t i = 0; i < results.size(); ++i) map_[phase.results[i]] = results[i];
    }
    for (Value node : phase.waiting) visit(node);
    phase = {};
  }

  Shares choose_shares(const Attention& attention) const {
    Shares shares{
        .heads_per_iteration = heads_per_iteration(attention),
        .threads = threads_,
        .least_balance = target_.sharing_efficiency(target_.costs.score_bytes * target_.l2_bytes)};
    double best = balance(attention.heads / shares.heads_per_iteration, threads_);
    const int64_t most = attention.queries / std::min(kLeastRows, target_.l1_bytes / 512);
    for (int64_t step = 2; step <= most && best < kMinBalance; ++step) {
      const double busy = balance(attention.heads * step, threads_);
      if (attention.queries % step || busy <= best) continue;
      best = busy;
      shares.heads_per_iteration = 1;
      shares.query_step = step;
    }
    return shares;
  }

  /// Short sequences come several at a time, or the kernels would be too small.
  int64_t heads_per_iteration(const Attention& attention) const {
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

std::optional<Program> tile_attention(const Program& program, const Target& target) {
  bool has_softmax = false;
  walk(program.main, [&](Value node) {
    has_softmax |= node->op == Op::Reduce && node->attrs.reducer == Reducer::Max &&
                   node->operands[0]->type.elements() >= target.l2_bytes / 16;
  });
  if (!has_softmax) return std::nullopt;
  const Program prepared = simplify_attention(program);
  Program tiled = AttentionTiler(prepared, target).run();
  // Most rows are needed only inside their loops.
  while (std::optional<Program> leaner = untangle_loops(tiled)) tiled = std::move(*leaner);
  return tiled;
}

}  // namespace tremula
