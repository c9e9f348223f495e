#include "step/step.h"

#include <algorithm>
#include <array>

#include "ir/error.h"
#include "ir/rewriter.h"

namespace tremula {
namespace {

using Outputs = StepSpec::Outputs;
using Values = std::vector<Value>;

Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class StepBuilder : public Rewriter {
 public:
  StepBuilder(const Program& micro_batch, const StepSpec& spec)
      : Rewriter(micro_batch),
        spec_(spec),
        output_count_(std::ssize(micro_batch.main.results) - std::ssize(spec.weights)),
        pieces_(spec.iterations * spec.accumulation * spec.replicas) {
    require(
        pieces_ > 0 && output_count_ >= 0 && spec.period > 0 && spec.iterations % spec.period == 0,
        "the step's counts do not fit together");
    result_.inputs.clear();
    for (Variable& variable : result_.variables) {
      if (spec.model.contains(variable.name)) variable.role = VariableRole::Model;
    }
    for (const auto& node : micro_batch.main.nodes) {
      has_collectives_ |= node->op == Op::AllGather;
      if (node->op != Op::Write) continue;
      buffers_.push_back(node->attrs.id);
      Dims& shape = result_.variables[node->attrs.id].type.shape;
      if (spec.replicas > 1) shape = prepend(spec.replicas, shape);
    }
  }

 private:
  /// What a run of consecutive micro-batches works on.
  struct Span {
    Values inputs;
    Value number;  // its place among the runs of its length
  };

  /// What one replica's micro-batch works on.
  struct Replica {
    Span span;
    Value number;
    Values buffers;
    Values next_buffers;
  };

  Values rewrite_block(const Block& block) override {
    return &block == &source_.main ? call() : Rewriter::rewrite_block(block);
  }

  Value rewrite(Value node) override {
    const int64_t id = node->attrs.id;
    const int buffer = position_of(buffers_, id);
    require(node->op != Op::AllGather, "a collective cannot be inside a loop", located(*node));
    if (node->op == Op::Input) return b_.reshape(current_.span.inputs[id], node->shape());
    if (node->op == Op::Write) return current_.next_buffers[buffer] = mapped(node->operands[0]);
    if (node->op != Op::Read) return clone(node);
    if (buffer >= 0) return b_.reshape(current_.buffers[buffer], node->shape());
    const std::string& name = source_.variables[id].name;
    if (name == kRandomKey) return b_.derive_key(micro_batch_key_, current_.span.number);
    return name == kReplica ? current_.number : clone(node);
  }

  bool trains() const { return !spec_.weights.empty(); }
  Value integer(int64_t n) { return b_.scalar(DType::I64, {.integer = n}); }

  Span part(const Span& whole, Value counter, int64_t count) {
    Span span{{}, b_.apply(Fn::Add, {b_.apply(Fn::Mul, {whole.number, integer(count)}), counter})};
    for (Value input : whole.inputs) span.inputs.push_back(b_.piece(input, counter));
    return span;
  }

  Outputs mode(int64_t output) const {
    const auto found = spec_.exceptions.find(output);
    return found == spec_.exceptions.end() ? spec_.outputs : found->second;
  }

  /// What a loop makes of the first `count` outputs.
  std::vector<Yield> output_yields(int64_t count, Yield of_every_n = Yield::Stack) const {
    std::vector<Yield> kinds;
    for (int64_t i = 0; i < count; ++i) {
      kinds.push_back(
          std::array{Yield::Stack, Yield::Last, Yield::Sum, of_every_n}[static_cast<int>(mode(i))]);
    }
    return kinds;
  }

  std::vector<Yield> with_gradients(std::vector<Yield> kinds) const {
    kinds.insert(kinds.end(), spec_.weights.size(), Yield::Sum);
    return kinds;
  }

  Values call() {
    Span all{{}, integer(0)};
    for (Type type : source_.inputs) {
      if (type.rank() == 0) type.shape = {1};
      type.shape[0] *= pieces_;
      all.inputs.push_back(b_.input(type));
    }
    const int64_t calls = b_.declare("random/calls", {DType::I64, {}}, VariableRole::Random);
    Value seed = b_.read(b_.declare("random/seed", {DType::I64, {}}, VariableRole::Random));
    Value key = b_.derive_key(seed, b_.read(calls));
    b_.write(calls, b_.apply(Fn::Add, {b_.read(calls), integer(1)}));
    micro_batch_key_ = b_.derive_key(key, integer(0));
    update_key_ = b_.derive_key(key, integer(1));

    const int64_t period = spec_.outputs == Outputs::EveryN ? spec_.period : 1;
    const int64_t periods = spec_.iterations / period;
    const int64_t count = output_count_ + std::ssize(spec_.watched);
    auto one_period = [&](Value i, const Values&) {
      const Span span = part(all, i, periods);
      return b_.loop(period, {}, output_yields(count, Yield::Last),
                     [&](Value j, const Values&) { return iteration(part(span, j, period)); });
    };
    Values outputs =
        b_.loop(periods, {}, output_yields(count), one_period, 0, trains() ? 0 : spec_.in_flight);
    for (int64_t i = 0; i < output_count_; ++i) {
      const Type& original = source_.main.results[i]->type;
      outputs[i] = b_.convert(outputs[i], original.dtype);
      if (outputs[i]->type.elements() == original.elements())
        outputs[i] = b_.reshape(outputs[i], original.shape);
    }
    return outputs;
  }

  Values iteration(const Span& span) {
    Values buffers;
    for (int64_t variable : buffers_) buffers.push_back(b_.read(variable));
    const Values all = b_.loop(
        spec_.accumulation, buffers, with_gradients(output_yields(output_count_)),
        [&](Value i, const Values& carried) {
          Span own = part(span, i, spec_.accumulation);
          // Processes draw the random numbers that further replicas would.
          own.number =
              b_.apply(Fn::Add, {b_.apply(Fn::Mul, {own.number, integer(spec_.job.processes)}),
                                 integer(spec_.job.process)});
          return has_collectives_ ? replicas_in_lockstep(own, carried) : replicas(own, carried);
        },
        0, trains() ? spec_.in_flight : 0);
    for (size_t i = 0; i < buffers_.size(); ++i) b_.write(buffers_[i], all[i]);
    const auto outputs = all.begin() + std::ssize(buffers_);
    const auto gradients = outputs + output_count_;
    if (trains()) {
      const auto summed =
          static_cast<double>(spec_.accumulation * spec_.replicas * spec_.job.processes);
      b_.origin = nullptr;
      add_update(b_, spec_.optimizer, spec_.weights, summed_over_job({gradients, all.end()}),
                 summed, spec_.mean_gradients ? 1 / summed : 1,
                 b_.derive_key(update_key_, span.number));
    }
    Values results(outputs, gradients);
    for (int64_t variable : spec_.watched)
      results.push_back(stackable(updated(variable), std::ssize(results)));
    return results;
  }

  Values summed_over_job(Values gradients) {
    const JobSpec& job = spec_.job;
    for (int64_t k = 0; k < std::ssize(job.buckets); ++k) {
      Values own;
      for (int64_t weight : job.buckets[k]) own.push_back(gradients.at(weight));
      b_.add_with_results(Op::HostCall, own, {.id = job.first_function + 2 * k});
    }
    for (int64_t k = 0; k < std::ssize(job.buckets); ++k) {
      Attrs attrs{.id = job.first_function + 2 * k + 1};
      for (int64_t weight : job.buckets[k]) attrs.results.push_back(gradients[weight]->type);
      const Values sums = b_.add_with_results(Op::HostCall, {}, attrs);
      for (size_t i = 0; i < sums.size(); ++i) {
        Value& gradient = gradients[job.buckets[k][i]];
        b_.origin = gradient->origin;  // for the update, which takes its origin from here
        gradient = b_.like(*sums[i], sums[i]->operands, sums[i]->shape());
      }
      b_.origin = nullptr;
    }
    return gradients;
  }

  Value updated(int64_t variable) {
    for (const auto& node : b_.block().nodes) {
      if (node->op == Op::Write && node->attrs.id == variable) return node->operands[0];
    }
    return b_.read(variable);
  }

  Values replicas(const Span& span, const Values& buffers) {
    const auto kinds = with_gradients(std::vector(buffers.size() + output_count_, Yield::Stack));
    return b_.loop(spec_.replicas, {}, kinds, [&](Value i, const Values&) {
      current_ = {part(span, i, spec_.replicas), i};
      for (Value buffer : buffers) current_.buffers.push_back(b_.piece(buffer, i));
      current_.next_buffers = current_.buffers;
      return finish_replica(Rewriter::rewrite_block(source_.main));
    });
  }

  /// Replicas that meet in collectives cannot take turns, so each node is repeated for each.
  Values replicas_in_lockstep(const Span& span, const Values& buffers) {
    const int64_t count = spec_.replicas;
    std::vector<Replica> replicas(count);
    std::vector<decltype(map_)> maps(count);
    std::vector<decltype(results_)> results(count);
    for (int64_t r = 0; r < count; ++r) {
      auto share = [&](Value x) {
        return count == 1 ? x
                          : b_.slice_axis(x, 0, r * x->shape()[0] / count, x->shape()[0] / count);
      };
      Replica& replica = replicas[r];
      replica.number = integer(r);
      replica.span.number =
          b_.apply(Fn::Add, {b_.apply(Fn::Mul, {span.number, integer(count)}), integer(r)});
      for (Value input : span.inputs) replica.span.inputs.push_back(share(input));
      for (Value buffer : buffers) replica.buffers.push_back(share(buffer));
      replica.next_buffers = replica.buffers;
    }
    auto for_each_replica = [&](const std::function<void()>& act) {
      for (int64_t r = 0; r < count; ++r) {
        auto exchange = [&] {
          std::swap(current_, replicas[r]);
          std::swap(map_, maps[r]);
          std::swap(results_, results[r]);
        };
        exchange();
        act();
        exchange();
      }
    };
    for (const auto& node : source_.main.nodes) {
      if (node->op != Op::AllGather) {
        for_each_replica([&] { visit(node.get()); });
        continue;
      }
      Values parts;
      Value x = node->operands[0];
      for (auto& map : maps) parts.push_back(b_.reshape(map.at(x), prepend(1, x->shape())));
      Value gathered = b_.concat(parts, 0);
      require(gathered->type == node->type, "an all_gather is for another number of replicas");
      for (auto& map : maps) map[node.get()] = gathered;
    }
    Values all;
    for_each_replica([&] {
      const Values own = finish_replica(mapped(source_.main.results));
      if (all.empty()) return void(all = own);
      for (size_t k = 0; k < own.size(); ++k) {
        const bool stacks = k < buffers.size() + output_count_;
        all[k] = stacks ? b_.concat({all[k], own[k]}, 0) : b_.apply(Fn::Add, {all[k], own[k]});
      }
    });
    return all;
  }

  /// Gives the new buffers, the outputs and the gradients.
  Values finish_replica(Values results) {
    Values next = current_.next_buffers;
    for (size_t k = 0; k < next.size(); ++k)
      next[k] = b_.reshape(next[k], current_.buffers[k]->shape());
    for (int64_t k = 0; k < std::ssize(results); ++k) {
      results[k] = k < output_count_ ? stackable(results[k], k) : unrounded(results[k]);
    }
    return joined(next, results);
  }

  Value stackable(Value output, int64_t number) {
    if (output->rank() == 0) output = b_.reshape(output, {1});
    if (mode(number) != Outputs::Sum) return output;
    const DType dtype = output->dtype();
    return b_.convert(output, dtype == DType::Bool ? DType::I64 : arithmetic_type(dtype));
  }

  /// Looks through `select(is_infinite, x, min(max(x, -kMaxHalf), kMaxHalf))`, which would keep the
  /// micro-batches' products from folding into one. The update limits their sum instead.
  static Value before_saturation(Value value) {
    if (!value->is(Fn::Select)) return value;
    Value x = value->operands[1];
    Value upper = value->operands[2];
    if (!upper->is(Fn::Min) || !is_splat(upper->operands[1], kMaxHalf)) return value;
    Value lower = upper->operands[0];
    const bool saturates =
        lower->is(Fn::Max) && lower->operands[0] == x && is_splat(lower->operands[1], -kMaxHalf);
    return saturates ? x : value;
  }

  /// A half gradient as it was before its last rounding, since it is about to be summed.
  Value unrounded(Value gradient) {
    b_.origin = gradient->origin;
    if (!is_half(gradient->dtype())) return gradient;
    Value source = gradient->operands.empty() ? nullptr : gradient->operands[0];
    if (gradient->op == Op::Reshape) return b_.reshape(unrounded(source), gradient->shape());
    if (gradient->op == Op::Transpose) return b_.transpose(unrounded(source), gradient->attrs.axes);
    const bool rounds = gradient->is(Fn::Convert) || gradient->is(Fn::RoundStochastic);
    return b_.convert(rounds ? before_saturation(source) : gradient, DType::F32);
  }

  const StepSpec& spec_;
  int64_t output_count_;
  int64_t pieces_;
  bool has_collectives_ = false;
  Dims buffers_;  // the variables that the micro-batch writes
  Value micro_batch_key_ = nullptr;
  Value update_key_ = nullptr;
  Replica current_{};
};

}  // namespace

Program build_step(const Program& micro_batch, const StepSpec& spec) {
  return StepBuilder(micro_batch, spec).run();
}

}  // namespace tremula
