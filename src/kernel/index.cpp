#include "kernel/index.h"

#include <algorithm>
#include <numeric>

namespace tremula {
namespace {

using Kind = Index::Atom::Kind;

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

}  // namespace

std::strong_ordering Index::Atom::operator<=>(const Atom& other) const {
  const auto order = std::tie(kind, id, extent) <=> std::tie(other.kind, other.id, other.extent);
  return order != 0 || dividend == other.dividend ? order : *dividend <=> *other.dividend;
}

std::strong_ordering Index::operator<=>(const Index& other) const {
  return std::tie(constant_, terms_) <=> std::tie(other.constant_, other.terms_);
}

bool Index::Atom::is_loop() const {
  if (kind != Kind::Quotient) return kind != Kind::Data;
  return std::ranges::all_of(dividend->terms(), [](const Term& term) {
    return term.atom.kind != Kind::Axis && term.atom.is_loop();
  });
}

Index Index::of(Kind kind, int id, int64_t extent) {
  Index index;
  if (extent > 1) index.terms_.push_back({{kind, id, extent}});
  return index;
}

Index Index::restored(std::vector<Term> terms, int64_t constant) {
  Index index(constant);
  index.terms_ = std::move(terms);
  return index;
}

Index Index::operator+(const Index& other) const {
  Index sum = *this;
  sum.constant_ += other.constant_;
  for (const Term& term : other.terms_) {
    auto at = std::ranges::lower_bound(sum.terms_, term.atom, {}, &Term::atom);
    if (at == sum.terms_.end() || at->atom != term.atom) {
      sum.terms_.insert(at, term);
    } else if ((at->coefficient += term.coefficient) == 0) {
      sum.terms_.erase(at);
    }
  }
  return sum;
}

Index Index::operator*(int64_t factor) const {
  if (factor == 0) return {};
  Index scaled = *this;
  scaled.constant_ *= factor;
  for (Term& term : scaled.terms_) term.coefficient *= factor;
  return scaled;
}

std::pair<Index, Index> Index::split(int64_t factor) const {
  Index whole = floor_div(constant_, factor);
  Index rest = constant_ - whole.constant_ * factor;
  for (const Term& term : terms_) {
    if (term.coefficient % factor == 0) {
      whole.terms_.push_back({term.atom, term.coefficient / factor});
    } else {
      rest.terms_.push_back(term);
    }
  }
  return {whole, rest};
}

Index Index::operator/(int64_t divisor) const {
  if (divisor == 1) return *this;
  const auto [whole, rest] = split(divisor);
  if (const int64_t low = floor_div(rest.lowest(), divisor);
      low == floor_div(rest.highest(), divisor)) {
    return whole + low;
  }
  // (g * x + y) / (g * n) is x / n when 0 <= y < g.
  for (const Term& term : rest.terms_) {
    const int64_t common = std::gcd(term.coefficient, divisor);
    if (common == 1) continue;
    const auto [coarse, fine] = rest.split(common);
    if (fine.lowest() >= 0 && fine.highest() < common) return whole + coarse / (divisor / common);
  }
  Index quotient;
  quotient.terms_.push_back({{Kind::Quotient, 0, divisor, std::make_shared<Index>(rest)}});
  return whole + quotient;
}

int64_t Index::bound(bool upper) const {
  int64_t total = constant_;
  for (const auto& [atom, coefficient] : terms_) {
    const bool high = upper == (coefficient > 0);
    if (atom.dividend) {
      total += coefficient * floor_div(atom.dividend->bound(high), atom.extent);
    } else if (high) {
      total += coefficient * (atom.extent - 1);
    }
  }
  return total;
}

int64_t Index::coefficient(int axis) const {
  for (const Term& term : terms_) {
    if (term.atom.kind == Kind::Axis && term.atom.id == axis) return term.coefficient;
  }
  return 0;
}

Index Index::substitute(const std::function<Index(const Atom&)>& replace) const {
  Index result = constant_;
  for (const auto& [atom, coefficient] : terms_) {
    const Index value =
        atom.dividend ? atom.dividend->substitute(replace) / atom.extent : replace(atom);
    result = result + value * coefficient;
  }
  return result;
}

void Index::for_each_level(const std::function<void(const Index&, int64_t)>& visit,
                           int64_t divisor) const {
  for (const Term& term : terms_) {
    if (term.atom.dividend) term.atom.dividend->for_each_level(visit, term.atom.extent);
  }
  visit(*this, divisor);
}

std::string Index::text() const {
  std::string text = std::to_string(constant_);
  for (const auto& [atom, coefficient] : terms_) {
    text += "+" + std::to_string(coefficient) + "*";
    text += atom.dividend ? "(" + atom.dividend->text() + ")/"
                          : "ice"[static_cast<int>(atom.kind)] + std::to_string(atom.id) + "<";
    text += std::to_string(atom.extent);
  }
  return text;
}

Index dot(const Indices& indices, const std::vector<int64_t>& strides) {
  Index sum;
  for (size_t i = 0; i < indices.size(); ++i) sum = sum + indices[i] * strides[i];
  return sum;
}

}  // namespace tremula
