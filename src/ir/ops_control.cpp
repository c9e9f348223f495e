// Sources, loops and effects. What depends on a node's surroundings is checked by the verifier.

#include <algorithm>
#include <array>

#include "ir/ops.h"

namespace tremula {
namespace {

bool always(const Node&) { return true; }

// constant: `literal`, or else the 0-d `scalar`.

bool valid_constant(const Node& node) {
  return node.attrs.literal ? node.attrs.literal->type() == node.type : node.rank() == 0;
}

void evaluate_constant(const Node& node, Operands, Tensor& out) {
  if (node.attrs.literal) {
    out = *node.attrs.literal;
  } else {
    out.set(0, node.attrs.scalar);
  }
}

// iota: 0, 1, 2, ...

bool valid_iota(const Node& node) {
  return node.rank() == 1 && (node.dtype() == DType::I32 || node.dtype() == DType::I64);
}

void evaluate_iota(const Node& node, Operands, Tensor& out) {
  for (int64_t i = 0; i < node.shape()[0]; ++i) out.set(i, {.integer = i});
}

// loop(initial carries): runs its body `limit` times. In the body, `counter` counts the iterations
// and `carry` is the value that the last iteration yielded. With `workers`, the iterations are
// independent and are dealt out in that many contiguous shares. With `in_flight`, it is staged:
// each node runs on the cores of its origin's IPU.

bool valid_counter(const Node& node) {
  return node.type == Type{DType::I64, {}} && node.attrs.limit > 0;
}

bool valid_loop(const Node& node) {
  const Attrs& attrs = node.attrs;
  if (!node.body || attrs.limit < 1 || attrs.workers < 0 || attrs.in_flight < 0 ||
      (attrs.workers && attrs.in_flight) || attrs.workers > attrs.limit ||
      attrs.yields.size() != node.body->results.size() ||
      attrs.yields.size() < node.operands.size() || (attrs.workers && has_effect(&node))) {
    return false;
  }
  for (size_t i = 0; i < attrs.yields.size(); ++i) {
    const Yield yield = attrs.yields[i];
    const Type& type = node.body->results[i]->type;
    if ((yield == Yield::Carry) != (i < node.operands.size()) ||
        (yield == Yield::Carry && type != node.operands[i]->type) ||
        (yield == Yield::Stack && type.rank() == 0) ||
        (yield == Yield::Sum && (type.dtype == DType::Bool || is_half(type.dtype))) ||
        (attrs.workers && yield != Yield::Stack && yield != Yield::Sum)) {
      return false;
    }
  }
  return true;
}

// result: one of the values that a loop or host call gives.

bool valid_result(const Node& node) {
  const std::vector<Type> types = result_types(*node.operands[0]);
  return node.attrs.id >= 0 && node.attrs.id < std::ssize(types) &&
         types[node.attrs.id] == node.type;
}

// check: fails with `message`, in which {} stands for the culprit, unless all of 0 <= x < limit.

bool valid_check(const Node& node) { return !is_float(node.operands[0]->dtype()); }

void evaluate_check(const Node& node, Operands in, Tensor&) {
  for (int64_t i = 0, count = in[0]->type().elements(); i < count; ++i) {
    const int64_t value = in[0]->get(i).integer;
    if (value < 0 || value >= node.attrs.limit) {
      throw check_failure(node.attrs.message, location_of(node), value);
    }
  }
}

// exit: if its operand is true, ends the loop around it, with the carries as this iteration got
// them. So a loop is also a while loop and, with one iteration, a conditional.

bool valid_exit(const Node& node) { return node.operands[0]->type == Type{DType::Bool, {}}; }

// all_gather: each replica's operand, on a new axis 0. The step builder turns it into other ops.

bool valid_all_gather(const Node& node) {
  Value x = node.operands[0];
  return node.rank() > 0 && node.type == Type{x->dtype(), prepend(node.shape()[0], x->shape())};
}

constexpr std::array kControlOps = {
    OpDef{Op::Exit, "exit", OpKind::Effect, 1, valid_exit},
    OpDef{Op::AllGather, "all_gather", OpKind::Compute, 1, valid_all_gather},
    OpDef{Op::Input, "input", OpKind::Source, 0, always},
    OpDef{Op::Constant, "constant", OpKind::Source, 0, valid_constant, nullptr, evaluate_constant},
    OpDef{Op::Iota, "iota", OpKind::Source, 0, valid_iota, nullptr, evaluate_iota},
    OpDef{Op::Read, "read", OpKind::Source, 0, always},
    OpDef{Op::Write, "write", OpKind::Effect, 1, always},
    OpDef{Op::Loop, "loop", OpKind::Loop, -1, valid_loop},
    OpDef{Op::Counter, "counter", OpKind::Source, 0, valid_counter},
    OpDef{Op::Carry, "carry", OpKind::Source, 0, always},
    OpDef{Op::Result, "result", OpKind::Source, 1, valid_result},
    OpDef{Op::Check, "check", OpKind::Effect, 1, valid_check, nullptr, evaluate_check},
    OpDef{Op::HostCall, "host_call", OpKind::Effect, -1, always},
};

}  // namespace

std::span<const OpDef> control_ops() { return kControlOps; }

UserError check_failure(const std::string& message, const std::string& where, int64_t value) {
  std::string text = message;
  if (const size_t at = text.find("{}"); at != std::string::npos) {
    text.replace(at, 2, std::to_string(value));
  }
  return UserError{text, where};
}

}  // namespace tremula
