#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "ir/limits.h"
#include "ir/ops.h"
#include "ir/text.h"
#include "ir/verifier.h"

namespace tremula {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Program parse() {
    Program program;
    try {
      while (accept("input")) get(program.inputs.emplace_back());
      while (accept("variable")) {
        Variable& variable = program.variables.emplace_back();
        get(variable.name);
        get(variable.type);
        if (accept("role=")) get(variable.role);
        variable.is_bound = accept("bound");
      }
      parse_block(program.main, 0);
      require(peek() == '\0', "unexpected text after the program");
    } catch (const InternalError& error) {
      const auto line = std::ranges::count(text_.substr(0, at_), '\n') + 1;
      throw InternalError(cat("IR text, line ", line, ": ", error.what()));
    }
    verify(program);
    return program;
  }

 private:
  char peek() {
    while (at_ < text_.size() && std::isspace(static_cast<unsigned char>(text_[at_]))) ++at_;
    return at_ < text_.size() ? text_[at_] : '\0';
  }

  bool accept(std::string_view token) {
    peek();
    if (!text_.substr(at_).starts_with(token)) return false;
    at_ += token.size();
    return true;
  }

  void expect(std::string_view token) { require(accept(token), "expected '", token, "'"); }

  std::string_view word() {
    peek();
    const size_t start = at_;
    at_ = std::min(text_.find_first_of(" \t\r\n,=()[]{}", at_), text_.size());
    return text_.substr(start, at_ - start);
  }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  void get(Number& number) {
    const std::string_view digits = word();
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
    require(error == std::errc{} && end == digits.end(), "'", digits, "' is not a number");
  }

  void get(Reducer& reducer) { reducer = reducer_named(word()); }

  void get(VariableRole& role) {
    const auto* found = std::ranges::find(kRoleNames, word());
    require(found != kRoleNames.end(), "unknown role");
    role = static_cast<VariableRole>(found - kRoleNames.begin());
  }

  void get(Yield& yield) {
    const auto* found = std::ranges::find(kYieldNames, word());
    require(found != kYieldNames.end(), "unknown kind of yield");
    yield = static_cast<Yield>(found - kYieldNames.begin());
  }

  void get(Type& type) {
    type.dtype = dtype_named(word());
    get(type.shape);
    check_limits(type);
    require(std::ranges::all_of(type.shape, [](int64_t n) { return n > 0; }),
            "an extent is not positive");
  }

  void get(std::string& text) {
    expect("\"");
    for (; at_ < text_.size() && text_[at_] != '"'; ++at_) {
      if (text_[at_] == '\\' && at_ + 1 < text_.size()) ++at_;
      text += text_[at_];
    }
    expect("\"");
  }

  void get(Value& value) {
    const std::string_view name = word();
    require(values_.contains(name), "'", name, "' is not defined");
    value = values_.at(name);
  }

  void get(Subscript& subscript) {
    if (peek() != '(') return get(subscript.label);
    Dims fields;
    get(fields, "(", ")");
    if (fields.size() == 2) return void(subscript = {.label = fields[0], .indices = fields[1]});
    require(fields.size() == 5,
            "a window is (label,tap,stride,dilation,padding), and a lookup is (label,operand)");
    subscript = {fields[0], fields[1], fields[2], fields[3], fields[4]};
  }

  template <class Item>
  void get(std::vector<Item>& items, const char* open = "[", const char* close = "]") {
    expect(open);
    while (!accept(close)) {
      if (!items.empty()) expect(",");
      get(items.emplace_back());
    }
  }

  Scalar scalar(DType dtype) {
    Scalar value;
    is_float(dtype) ? get(value.real) : get(value.integer);
    return fit(value, dtype);
  }

  void parse_literal(Node& node) {
    require(node.type.elements() < std::ssize(text_), "the literal is cut short");
    auto tensor = std::make_shared<Tensor>(node.type);
    for (int64_t i = 0, count = node.type.elements(); i < count; ++i) {
      expect(i ? "," : "[");
      tensor->set(i, scalar(node.dtype()));
    }
    expect("]");
    node.attrs.literal = tensor;
  }

  /// False when no attribute follows.
  bool parse_attribute(Node& node, Origin& origin) {
    const size_t start = at_;
    auto into = [&](auto& record) {
      return [&](const char* name, auto member) {
        if (peek() == *name && accept(std::string(name) + '=')) get(record.*member);
      };
    };
    for_each_attribute(into(node.attrs));
    for_each_origin_field(into(origin));
    if (accept("scalar=")) node.attrs.scalar = scalar(node.dtype());
    if (accept("literal=")) parse_literal(node);
    return text_.substr(start, at_ - start).find('=') != std::string_view::npos;
  }

  void parse_block(Block& block, int depth) {
    while (!accept("yield")) {
      require(peek() == '%', "expected a node or 'yield'");
      const std::string_view result = word();
      expect("=");
      Node& node = *block.nodes.emplace_back(std::make_unique<Node>());
      const std::string_view name = word();
      const std::optional<Fn> fn = fn_named(name);
      const std::optional<Op> op = fn ? Op::Elementwise : op_named(name);
      if (!op) throw InternalError(cat("unknown op '", name, "'"));
      node.op = *op;
      node.attrs.fn = fn.value_or(Fn::Copy);
      get(node.type);
      get(node.operands, "(", ")");
      Origin origin;
      while (parse_attribute(node, origin)) {
      }
      if (origin != Origin{}) node.origin = std::make_shared<Origin>(origin);
      const bool has_body = accept("{");
      check_limits(node, ++count_, depth + has_body);
      if (has_body) {
        node.body = std::make_unique<Block>();
        parse_block(*node.body, depth + 1);
        expect("}");
        check_limits(node, count_, depth);
      }
      verify(node);
      values_[result] = &node;
    }
    get(block.results, "(", ")");
  }

  std::string_view text_;
  size_t at_ = 0;
  int64_t count_ = 0;  // of nodes
  std::map<std::string_view, Value> values_;
};

}  // namespace

Program parse(std::string_view text) { return Parser(text).parse(); }

}  // namespace tremula
