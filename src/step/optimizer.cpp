#include "step/optimizer.h"

#include <limits>
#include <unordered_map>

#include "ir/error.h"

namespace tremula {
namespace {

using Kind = OptimizerSpec::Kind;

// Automatic loss scaling halves the scale at an overflow and doubles it after this many clean
// updates, up to the largest power of two in float16.
constexpr int kGrowthInterval = 200;
constexpr double kMaxLossScale = 32768;

/// Lets the formulas read as formulas. Scalars are f64, and take the type of a tensor they meet.
struct Term {
  Builder* b;
  Value value;
  bool is_setting = false;

  Term constant(double number) const { return {b, b->full({DType::F64, {}}, number), true}; }
  Term map(Fn fn) const { return {b, b->apply(fn, {value}), is_setting}; }
  Term sum() const { return {b, b->reduce(value, sequence(value->rank()))}; }
  Term setting() const { return {b, b->convert(value, DType::F64), true}; }

  Term with(Fn fn, const Term& other) const {
    const DType dtype = (is_setting ? other.value : value)->dtype();
    return {b, b->apply(fn, {b->convert(value, dtype), b->convert(other.value, dtype)}),
            is_setting && other.is_setting};
  }

  Term choose(const Term& yes, const Term& no) const {
    const DType dtype = (yes.is_setting ? no.value : yes.value)->dtype();
    return {
        b, b->apply(Fn::Select, {value, b->convert(yes.value, dtype), b->convert(no.value, dtype)}),
        yes.is_setting && no.is_setting};
  }
};

Term operator+(const Term& x, const Term& y) { return x.with(Fn::Add, y); }
Term operator-(const Term& x, const Term& y) { return x.with(Fn::Sub, y); }
Term operator*(const Term& x, const Term& y) { return x.with(Fn::Mul, y); }
Term operator/(const Term& x, const Term& y) { return x.with(Fn::Div, y); }
Term sqrt(const Term& x) { return x.map(Fn::Sqrt); }
Term squared_norm(const Term& x) { return (x * x).sum().setting(); }

class Update {
 public:
  Update(Builder& builder, const OptimizerSpec& spec, Value key)
      : b_(builder),
        spec_(spec),
        key_(key),
        one_(Term{&b_, nullptr}.constant(1)),
        zero_(one_.constant(0)) {
    for (size_t g = 0; g < spec.groups.size(); ++g) {
      hypers_.push_back(b_.read(b_.declare(
          cat("hyper/", g), {DType::F64, {std::ssize(kHyperNames)}}, VariableRole::Setting)));
    }
  }

  void add(const std::vector<Weight>& weights, const std::vector<Value>& sums, double micro_batches,
           double factor) {
    const int64_t loss_scale = b_.declare(std::string(kLossScale), {DType::F32, {}});
    const Term scale = read(loss_scale).setting();
    std::vector<Term> gradients;
    gradients.reserve(sums.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      Term sum{&b_, sums[i]};
      // Under a fixed scale, no micro-batch adds more than the weight's type can hold.
      if (!spec_.automatic_loss_scaling)
        sum = saturated(sum, b_.variable(weights[i].variable).type.dtype, micro_batches);
      gradients.push_back(unscaled(sum, one_.constant(factor), scale));
    }
    if (spec_.clip_gradients || spec_.automatic_loss_scaling) {
      Term total = zero_;
      for (const Term& gradient : gradients) total = total + squared_norm(gradient);
      if (spec_.automatic_loss_scaling) adapt(loss_scale, scale, total);
      if (spec_.clip_gradients) clip(gradients, sqrt(total));
    }
    if (spec_.traced) return add_traced(weights, gradients);
    std::unordered_map<std::string, Term> steps;
    for (const Weight& weight : weights) {
      if (!steps.contains(weight.counter)) steps.emplace(weight.counter, count_step(weight));
    }
    for (size_t i = 0; i < weights.size(); ++i) {
      weight_ = weights[i];
      step_ = steps.at(weight_.counter);
      b_.origin = sums[i]->origin;
      store(weight_.variable, updated(read(weight_.variable), clamped(gradients[i])));
    }
  }

 private:
  Term count_step(const Weight& weight) {
    const int64_t counter = b_.declare(weight.counter, {DType::F64, {}}, VariableRole::Optimizer);
    const Term step = read(counter).setting() + one_;
    store(counter, step);
    return step;
  }

  void add_traced(const std::vector<Weight>& weights, const std::vector<Term>& gradients) {
    const Program& update = *spec_.traced;
    require(update.inputs.size() == weights.size(), "the update is for other weights");
    std::unordered_map<Value, Value> copies;
    for (const auto& node : update.main.nodes) {
      require(!node->body && node->op != Op::HostCall, "an update cannot loop or call the host");
      std::vector<Value> operands;
      for (Value operand : node->operands) operands.push_back(copies.at(operand));
      const int64_t id = node->attrs.id;
      Value& copy = copies[node.get()];
      if (node->op == Op::Input) {
        weight_ = weights[id];
        b_.origin = gradients[id].value->origin;
        copy = b_.convert(saturated(clamped(gradients[id]), node->dtype()).value, node->dtype());
      } else if (node->op == Op::Read) {
        copy = b_.read(b_.declare(update.variables[id]));
      } else if (node->op == Op::Write) {
        Value widened = b_.convert(operands[0], arithmetic_type(operands[0]->dtype()));
        store(b_.declare(update.variables[id]), {&b_, widened});
      } else {
        copy = b_.like(*node, operands, node->shape());
      }
    }
  }

  Term read(int64_t variable) {
    Value stored = b_.read(variable);
    return {&b_, b_.convert(stored, arithmetic_type(stored->dtype()))};
  }

  void store(int64_t variable, Term term) {
    if (finite_) term = Term{&b_, finite_}.choose(term, read(variable));
    const DType dtype = b_.variable(variable).type.dtype;
    if (b_.variable(variable).role == VariableRole::Optimizer) term = saturated(term, dtype);
    if (!spec_.stochastic_rounding || !is_half(dtype)) {
      return b_.write(variable, b_.convert(term.value, dtype));
    }
    Value key = b_.derive_key(key_, b_.scalar(DType::I64, {.integer = variable}));
    b_.write(variable, b_.apply(Fn::RoundStochastic,
                                {term.value, b_.random_bits(key, term.value->shape())}, dtype));
  }

  /// An IPU's float16 stops at its largest number, and programs with a fixed loss scale rely on it.
  Term saturated(const Term& x, DType dtype, double times = 1) {
    if (dtype != DType::F16) return x;
    const double most = times * kMaxHalf;
    return x.with(Fn::Min, one_.constant(most)).with(Fn::Max, one_.constant(-most));
  }

  Term hyper(Hyper which) {
    Value entry = b_.slice_axis(hypers_.at(weight_.group), 0, static_cast<int>(which), 1);
    return {&b_, b_.reshape(entry, {}), true};
  }

  Term unscaled(const Term& sum, const Term& factor, const Term& scale) {
    if (!is_half(spec_.accumulator_type)) return sum * (factor / scale);
    Term total = sum * factor;
    if (!spec_.automatic_loss_scaling) total = saturated(total, spec_.accumulator_type);
    Value accumulated = b_.convert(total.value, spec_.accumulator_type);
    return Term{&b_, b_.convert(accumulated, sum.value->dtype())} * (one_ / scale);
  }

  void clip(std::vector<Term>& gradients, const Term& norm) {
    const Term most = hyper(Hyper::MaxGradNorm);
    const Term shrink = most / most.with(Fn::Max, norm);
    for (Term& gradient : gradients) gradient = gradient * shrink;
  }

  Term clamped(const Term& gradient) {
    if (!spec_.clamp_gradients) return gradient;
    const Term most = hyper(Hyper::MaxGradValue);
    return gradient.with(Fn::Min, most).with(Fn::Max, zero_ - most);
  }

  /// An update with an overflow in it is skipped.
  void adapt(int64_t variable, const Term& scale, const Term& total) {
    const Term finite = total.with(Fn::Lt, one_.constant(std::numeric_limits<double>::infinity()));
    const int64_t streak =
        b_.declare("optimizer/clean_updates", {DType::F64, {}}, VariableRole::Optimizer);
    const Term clean = finite.choose(read(streak).setting() + one_, zero_);
    const Term waiting = clean.with(Fn::Lt, one_.constant(kGrowthInterval));
    const Term grown =
        (scale + scale).with(Fn::Min, scale.with(Fn::Max, one_.constant(kMaxLossScale)));
    store(streak, waiting.choose(clean, zero_));
    store(variable, finite.choose(waiting.choose(scale, grown), scale * one_.constant(0.5)));
    finite_ = finite.value;
  }

  int64_t slot(std::string_view name, DType dtype) {
    const Variable weight = b_.variable(weight_.variable);
    if (weight.type.dtype == DType::F64) dtype = DType::F64;
    return b_.declare(cat("optimizer/", name, "/", weight.name), {dtype, weight.type.shape},
                      VariableRole::Optimizer);
  }

  /// state = decay * state + addend
  Term advance(std::string_view name, DType dtype, const Term& decay, const Term& addend) {
    const int64_t variable = slot(name, dtype);
    const Term next = decay * read(variable) + addend;
    store(variable, next);
    return next;
  }

  /// No decay adds nothing, even to an infinite weight.
  Term with_decay(const Term& x, const Term& w) {
    if (!spec_.groups[weight_.group].decays) return x;
    const Term decay = hyper(Hyper::WeightDecay);
    return decay.with(Fn::Eq, zero_).choose(x, x + decay * w);
  }

  Term updated(const Term& w, const Term& gradient) {
    const OptimizerSpec::Group& group = spec_.groups[weight_.group];
    const Term g = group.maximize ? gradient.map(Fn::Neg) : gradient;
    const Term rate = hyper(Hyper::LearningRate);
    switch (spec_.kind) {
      case Kind::SGD: return w - rate * sgd(with_decay(g, w));
      case Kind::RMSprop: return w - rmsprop(with_decay(g, w), rate);
      case Kind::Adam:
      case Kind::AdamW:
        if (!group.decoupled_decay) return w - rate * adam(with_decay(g, w));
        return w * (one_ - rate * hyper(Hyper::WeightDecay)) - rate * adam(g);
      case Kind::LAMB: break;
    }
    const Term direction = with_decay(adam(g), w);
    const Term size = sqrt(squared_norm(w)).with(Fn::Min, hyper(Hyper::MaxWeightNorm));
    const Term reach = sqrt(squared_norm(direction));
    const Term trust = size.with(Fn::Min, reach).with(Fn::Eq, zero_).choose(one_, size / reach);
    return w - (rate * trust) * direction;
  }

  Term sgd(const Term& g) {
    const OptimizerSpec::Group& group = spec_.groups[weight_.group];
    const Term kept = one_ - hyper(Hyper::Dampening);
    if (!group.momentum) return kept * g;
    const Term momentum = hyper(Hyper::Beta1);
    const Term scaling = hyper(Hyper::VelocityScaling);
    const Term velocity =
        advance("first", spec_.first_moment_type, momentum, (kept * scaling) * g) *
        (one_ / scaling);
    return group.nesterov ? g + momentum * velocity : velocity;
  }

  Term adam(const Term& g) {
    const Term beta1 = hyper(Hyper::Beta1);
    const Term beta2 = hyper(Hyper::Beta2);
    auto correction = [&](const Term& beta) {
      return one_ / (one_ - hyper(Hyper::BiasCorrection) * beta.with(Fn::Pow, step_));
    };
    const Term first = advance("first", spec_.first_moment_type, beta1, (one_ - beta1) * g);
    const Term second = advance("second", spec_.second_moment_type, beta2, (one_ - beta2) * g * g);
    return first * correction(beta1) / (sqrt(second * correction(beta2)) + hyper(Hyper::Epsilon));
  }

  Term rmsprop(const Term& g, const Term& rate) {
    const OptimizerSpec::Group& group = spec_.groups[weight_.group];
    const Term alpha = hyper(Hyper::Beta2);
    Term addend = (one_ - alpha) * g * g;
    // TensorFlow's mean square starts at one.
    if (spec_.tensorflow_variant) addend = addend + step_.with(Fn::Eq, one_).choose(alpha, zero_);
    Term variance = advance("second", spec_.second_moment_type, alpha, addend);
    if (group.centered) {
      const Term mean = advance("mean", spec_.second_moment_type, alpha, (one_ - alpha) * g);
      variance = variance - mean * mean;
    }
    auto with_momentum = [&](const Term& x) {
      return group.momentum ? advance("first", spec_.first_moment_type, hyper(Hyper::Beta1), x) : x;
    };
    const Term epsilon = hyper(Hyper::Epsilon);
    if (spec_.tensorflow_variant) return with_momentum(rate * g / sqrt(variance + epsilon));
    return rate * with_momentum(g / (sqrt(variance) + epsilon));
  }

  Builder& b_;
  const OptimizerSpec& spec_;
  Value key_;
  Term one_;
  Term zero_;
  Term step_ = one_;
  std::vector<Value> hypers_;
  Value finite_ = nullptr;
  Weight weight_;
};

}  // namespace

void add_update(Builder& builder, const OptimizerSpec& spec, const std::vector<Weight>& weights,
                const std::vector<Value>& gradients, double micro_batches, double factor,
                Value random_key) {
  Update(builder, spec, random_key).add(weights, gradients, micro_batches, factor);
}

}  // namespace tremula
