#include "random_program.h"

#include "ir/rewriter.h"
#include "random_ops.h"

namespace tremula {
namespace {

/// Arranges the ops in blocks, with loops, variables and effects.
class Generator : RandomOps {
 public:
  Generator(Program& program, Choices& choices, Palette palette)
      : RandomOps(program, choices, palette), program_(program) {}

  void fill() {
    // A few kinds of op meet each other far more often than they would among all.
    kinds_.resize(c_.among({2, 4, 8, 26}));
    program_.main.results = in_block(true, [&] {
      pool_.push_back(fresh(shape(), dtype()));
      grow(tiny_ ? 20 : 7);
      Values results = tiny_ ? pool_ : Values{pool_.back()};
      c_.repeat(1, [&] { results.push_back(any()); });
      for (Value& result : results) result = portable_ ? b_.convert(result, DType::F32) : result;
      return results;
    });
    remove_dead_nodes(program_);
  }

 private:
  /// Runs `body` with a variable that this block reads and writes, if it may have one.
  Values in_block(bool may_write, const std::function<Values()>& body) {
    const Values outer = pool_;
    Dims variables;
    auto add_variable = [&] {
      const Type type{portable_ ? DType::F32 : dtype(), shape()};
      variables.push_back(b_.declare({.name = cat("v", program_.variables.size()),
                                      .type = type,
                                      .is_bound = !portable_ && type.elements() % 3 == 0}));
      Value value = b_.read(variables.back());
      pool_.push_back(portable_ ? exact_.note(value, ExactValues::kSmall) : value);
    };
    if (may_write) c_.repeat(1, add_variable);
    Values changed(variables.size());  // in place, though the body reads them
    for (size_t v = 0; v < variables.size() && !portable_; ++v) {
      if (c_.one_in(4)) pool_.push_back(changed[v] = update(b_.read(variables[v])));
    }
    Values results = body();
    for (size_t v = 0; v < variables.size(); ++v) {
      const int64_t variable = variables[v];
      const Type type = b_.variable(variable).type;
      Value next = changed[v] ? changed[v] : shaped(type.shape, type.dtype);
      if (!portable_ && type.rank() > 0 && c_.one_in(3)) {  // which is committed in place
        Value indices = shaped(type.shape, index_type());
        next = b_.add(Op::Scatter, type, {b_.read(variable), indices, next},
                      {.reducer = Reducer::Replace, .axes = {axis_of(next)}});
      }
      b_.write(variable, portable_ ? exact_.within(next, type.dtype, ExactValues::kSmall) : next);
    }
    pool_ = outer;
    return results;
  }

  void grow(int64_t usual) {
    c_.repeat(usual, [&] {
      if (c_.one_in(3)) move_on();
      Value made = derive(any());
      if (made->rank() == 0) made = b_.reshape(made, {1});
      if (portable_) made = exact_.within(made, DType::F32, {100, true});
      if (made->type.elements() <= most_elements()) pool_.push_back(made);
    });
  }

  /// To another IPU, past a checkpoint, or into the backward pass.
  void move_on() {
    Origin next = b_.origin ? *b_.origin : Origin{};
    next.stage = next.ipu = static_cast<int>(c_.between(0, 2));
    next.backward |= c_.one_in(4);
    next.region += !next.backward && c_.one_in(2);
    b_.origin = std::make_shared<Origin>(next);
  }

  Value derive(Value x) {
    const int64_t kind = kinds_[c_.between(0, std::ssize(kinds_) - 1)];
    switch (kind) {
      case 0: return b_.transpose(x, c_.shuffled(sequence(x->rank())));
      case 1: return reshape(x);
      case 2: return slice(x);
      case 3: return pad(x);
      case 4: return pool(x);
      case 5: return concat(x);
      case 6: return index(x);
      case 7:
      case 8: return reduce(x);
      case 9:
      case 10: return multiply(x);
      case 11: return convolve(x);
      case 12: return along_axis(x);
      case 13: return sparse_product(x);
      case 14: return exact_.convert(x, dtype());
      case 15: return portable_ ? x : effect(x);
      case 16: return depth_ < 2 ? leaving_loop(x) : x;
      case 17:
      case 18:
      case 19: return depth_ < 3 ? loop(x) : x;
      default: return kind > 22 && !portable_ ? any_function(x) : arithmetic(x);
    }
  }

  Value effect(Value x) {
    if (!c_.one_in(2)) {
      Value low = b_.apply(Fn::And, {b_.convert(x, DType::I32), b_.full({DType::I32}, 7)});
      b_.add(Op::Check, {}, {low}, {.limit = c_.among({8, 8, 8, 7}), .message = "failed"});
      return x;
    }
    const std::vector results(c_.between(0, 1), Type{dtype(), x->shape()});
    const Values given =
        b_.add_with_results(Op::HostCall, {x}, {.id = calls_++, .results = results});
    return given.empty() ? x : exact_.note(given[0], ExactValues::kSmall);
  }

  Value condition(Value x) {
    return b_.apply(Fn::Lt, {first_of(x, DType::F32), b_.full({DType::F32}, 1)});
  }

  Values in_loop(const std::function<Values()>& body) {
    ++depth_;
    Values results = in_block(c_.one_in(4), body);
    --depth_;
    return results;
  }

  /// A conditional, or a while loop.
  Value leaving_loop(Value x) {
    if (!c_.one_in(2)) {
      return b_.when(condition(x), {},
                     [&] { return in_loop([&] { return grow(2), Values{pool_.back()}; }); })[0];
    }
    return b_.loop(c_.between(2, 5), {x}, {}, [&](Value, const Values& carries) {
      return in_loop([&] {
        pool_.push_back(carries[0]);
        grow(1);
        b_.add(Op::Exit, {}, {condition(pool_.back())});
        grow(1);
        return Values{shaped(x->shape(), x->dtype())};
      });
    })[0];
  }

  /// In each of the forms that the passes treat in their own way. `carry` started within kSmall.
  Value next_carry(Value carry) {
    const DType type = carry->dtype();
    switch (c_.between(0, 4)) {
      case 0: return carry;
      case 4: return update(carry);
      case 1:
        if (type == DType::Bool) return carry;
        return b_.apply(Fn::Add, {carry, exact_.within(shaped(carry->shape(), type), type, {7})});
      default: return shaped(carry->shape(), type);
    }
  }

  Value loop(Value x) {
    int64_t iterations = c_.between(2, 8);
    while (x->shape()[0] % iterations) --iterations;
    if (iterations == 1) {
      if (x->type.elements() > most_elements() / 3) return x;
      iterations = c_.between(2, 3);
      Values parts = {x};
      while (std::ssize(parts) < iterations) parts.push_back(shaped(x->shape(), x->dtype()));
      x = b_.concat(parts, 0);
    }
    Values carried;
    while (carried.size() < 3 && c_.one_in(2)) {
      Value initial = any();
      carried.push_back(exact_.within(initial, initial->dtype(), ExactValues::kSmall));
    }
    const Yield yield = c_.among({Yield::Stack, Yield::Sum, Yield::Last});
    const int64_t in_flight = !depth_ && wild(4) ? c_.between(1, 3) : 0;
    auto body = [&](Value counter, Values carries) {
      return in_loop([&] {
        if (c_.one_in(4)) pool_.push_back(b_.reshape(counter, {1}));
        for (Value carry : carries) {
          if (c_.one_in(2)) pool_.push_back(carry);
        }
        pool_.push_back(b_.piece(x, counter));
        grow(3);
        for (Value& carry : carries) carry = next_carry(carry);
        carries.push_back(yield == Yield::Sum ? joinable(pool_.back(), Reducer::Sum, iterations)
                                              : pool_.back());
        return carries;
      });
    };
    const Values results = b_.loop(iterations, carried, {yield}, body, 0, in_flight);
    pool_.insert(pool_.end(), results.begin(), results.end() - 1);
    return results.back();
  }

  Program& program_;
  Dims kinds_ = c_.shuffled(sequence(26));  // the cases of `derive` that this program uses
  int64_t calls_ = 0;
};

}  // namespace

Program random_program(Choices& choices, Palette palette) {
  Program program;
  Generator(program, choices, palette).fill();
  return program;
}

Program random_program(unsigned seed, Palette palette) {
  Choices choices(seed);
  return random_program(choices, palette);
}

}  // namespace tremula
