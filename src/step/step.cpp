#include "step/step.h"

#include <algorithm>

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
    for (const auto& node : micro_batch.main.nodes) {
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

  Values rewrite_block(const Block& block) override {
    return &block == &source_.main ? call() : Rewriter::rewrite_block(block);
  }

  Value rewrite(Value node) override {
    const int64_t id = node->attrs.id;
    const int buffer = position_of(buffers_, id);
    if (node->op == Op::Input) return b_.reshape(current_.inputs[id], node->shape());
    if (node->op == Op::Write) return next_buffers_[buffer] = mapped(node->operands[0]);
    if (node->op != Op::Read) return clone(node);
    if (buffer >= 0) return b_.reshape(current_buffers_[buffer], node->shape());
    const std::string& name = source_.variables[id].name;
    if (name == kRandomKey) return b_.derive_key(micro_batch_key_, current_.number);
    return name == kReplica ? replica_ : clone(node);
  }

  Value integer(int64_t n) { return b_.scalar(DType::I64, {.integer = n}); }

  Span part(const Span& whole, Value counter, int64_t count) {
    Span span{{}, b_.apply(Fn::Add, {b_.apply(Fn::Mul, {whole.number, integer(count)}), counter})};
    for (Value input : whole.inputs) span.inputs.push_back(b_.piece(input, counter));
    return span;
  }

  std::vector<Yield> yields(Yield of_outputs, bool with_gradients) const {
    std::vector kinds(output_count_, of_outputs);
    if (with_gradients) kinds.insert(kinds.end(), spec_.weights.size(), Yield::Sum);
    return kinds;
  }

  Yield output_yield() const {
    if (spec_.outputs == Outputs::Sum) return Yield::Sum;
    return spec_.outputs == Outputs::Final ? Yield::Last : Yield::Stack;
  }

  Values call() {
    Span all{{}, integer(0)};
    for (Type type : source_.inputs) {
      if (type.rank() == 0) type.shape = {1};
      type.shape[0] *= pieces_;
      all.inputs.push_back(b_.input(type));
    }
    const int64_t calls = b_.declare("random/calls", {DType::I64, {}});
    Value key = b_.derive_key(b_.read(b_.declare("random/seed", {DType::I64, {}})), b_.read(calls));
    b_.write(calls, b_.apply(Fn::Add, {b_.read(calls), integer(1)}));
    micro_batch_key_ = b_.derive_key(key, integer(0));
    update_key_ = b_.derive_key(key, integer(1));

    const int64_t period = spec_.outputs == Outputs::EveryN ? spec_.period : 1;
    const int64_t periods = spec_.iterations / period;
    Values outputs =
        b_.loop(periods, {}, yields(output_yield(), false), [&](Value i, const Values&) {
          const Span span = part(all, i, periods);
          return b_.loop(period, {}, yields(Yield::Last, false),
                         [&](Value j, const Values&) { return iteration(part(span, j, period)); });
        });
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
    const Values all = b_.loop(spec_.accumulation, buffers, yields(output_yield(), true),
                               [&](Value i, const Values& carried) {
                                 return replicas(part(span, i, spec_.accumulation), carried);
                               });
    for (size_t i = 0; i < buffers_.size(); ++i) b_.write(buffers_[i], all[i]);
    const auto outputs = all.begin() + std::ssize(buffers_);
    const auto gradients = outputs + output_count_;
    if (!spec_.weights.empty()) {
      const auto summed = static_cast<double>(spec_.accumulation * spec_.replicas);
      b_.origin = nullptr;
      add_update(b_, spec_.optimizer, spec_.weights, {gradients, all.end()},
                 spec_.mean_gradients ? 1 / summed : 1, b_.derive_key(update_key_, span.number));
    }
    return {outputs, gradients};
  }

  /// Gives the new buffers, the outputs and the gradients.
  Values replicas(const Span& span, const Values& buffers) {
    std::vector<Yield> kinds = yields(Yield::Stack, true);
    kinds.insert(kinds.begin(), buffers.size(), Yield::Stack);
    return b_.loop(spec_.replicas, {}, kinds, [&](Value i, const Values&) {
      current_ = part(span, i, spec_.replicas);
      replica_ = i;
      current_buffers_.clear();
      for (Value buffer : buffers) current_buffers_.push_back(b_.piece(buffer, i));
      next_buffers_ = current_buffers_;
      Values results = Rewriter::rewrite_block(source_.main);
      for (size_t k = 0; k < buffers.size(); ++k) {
        next_buffers_[k] = b_.reshape(next_buffers_[k], current_buffers_[k]->shape());
      }
      for (int64_t k = 0; k < std::ssize(results); ++k) {
        results[k] = k < output_count_ ? stackable(results[k]) : unrounded(results[k]);
      }
      return joined(next_buffers_, results);
    });
  }

  Value stackable(Value output) {
    if (output->rank() == 0) output = b_.reshape(output, {1});
    if (spec_.outputs != Outputs::Sum) return output;
    const DType dtype = output->dtype();
    return b_.convert(output, dtype == DType::Bool ? DType::I64 : arithmetic_type(dtype));
  }

  /// A half gradient as it was before its last rounding, since it is about to be summed.
  Value unrounded(Value gradient) {
    b_.origin = gradient->origin;
    if (!is_half(gradient->dtype())) return gradient;
    Value source = gradient->operands.empty() ? nullptr : gradient->operands[0];
    if (gradient->op == Op::Reshape) return b_.reshape(unrounded(source), gradient->shape());
    if (gradient->op == Op::Transpose) return b_.transpose(unrounded(source), gradient->attrs.axes);
    const bool rounds = gradient->is(Fn::Convert) || gradient->is(Fn::RoundStochastic);
    return b_.convert(rounds ? source : gradient, DType::F32);
  }

  const StepSpec& spec_;
  int64_t output_count_;
  int64_t pieces_;
  Dims buffers_;  // the variables that the micro-batch writes
  Value micro_batch_key_ = nullptr;
  Value update_key_ = nullptr;
  Value replica_ = nullptr;
  Span current_{};
  Values current_buffers_;
  Values next_buffers_;
};

}  // namespace

Program build_step(const Program& micro_batch, const StepSpec& spec) {
  return StepBuilder(micro_batch, spec).run();
}

}  // namespace tremula
