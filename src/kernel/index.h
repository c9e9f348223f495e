#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace tremula {

/// An integer expression: a constant plus multiples of atoms, in a canonical form. There is no
/// remainder: `x % n` is `x - n * (x / n)`, so that splitting an index and joining it again
/// cancels.
class Index {
 public:
  struct Atom {
    enum class Kind : uint8_t {
      Axis,      // a loop of the kernel
      Counter,   // a loop of the program
      Data,      // an expression of the kernel, clamped into range
      Quotient,  // dividend / divisor, rounded down
    };
    Kind kind = Kind::Axis;
    int id = 0;
    int64_t extent = 1;  // the divisor of a quotient
    std::shared_ptr<const Index> dividend;

    /// An axis, or what follows from the program's counters alone.
    bool is_loop() const;
    std::strong_ordering operator<=>(const Atom& other) const;
    bool operator==(const Atom& other) const { return (*this <=> other) == 0; }
  };

  struct Term {
    Atom atom;
    int64_t coefficient = 1;

    std::strong_ordering operator<=>(const Term&) const = default;
  };

  Index(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  /// A value from 0 to extent - 1.
  static Index of(Atom::Kind kind, int id, int64_t extent);
  static Index axis(int id, int64_t extent) { return of(Atom::Kind::Axis, id, extent); }
  /// From what `terms` and `constant` gave.
  static Index restored(std::vector<Term> terms, int64_t constant);

  Index operator+(const Index& other) const;
  Index operator-(const Index& other) const { return *this + other * -1; }
  Index operator*(int64_t factor) const;
  Index operator/(int64_t divisor) const;
  Index operator%(int64_t divisor) const { return *this - *this / divisor * divisor; }
  std::strong_ordering operator<=>(const Index& other) const;
  bool operator==(const Index& other) const { return (*this <=> other) == 0; }

  int64_t constant() const { return constant_; }
  const std::vector<Term>& terms() const { return terms_; }
  /// Bounds that always hold, though they may not be reached.
  int64_t lowest() const { return bound(false); }
  int64_t highest() const { return bound(true); }
  /// Of the axis itself; it may also occur in quotients.
  int64_t coefficient(int axis) const;

  /// Replaces each atom that is not a quotient, and simplifies.
  Index substitute(const std::function<Index(const Atom&)>& replace) const;
  /// Visits this index and each dividend in it, with the divisor (1 for this one).
  void for_each_level(const std::function<void(const Index&, int64_t divisor)>& visit,
                      int64_t divisor = 1) const;
  std::string text() const;

 private:
  int64_t bound(bool upper) const;
  /// This is `whole * factor + rest`, with the constant of `rest` from 0 to factor - 1.
  std::pair<Index, Index> split(int64_t factor) const;

  std::vector<Term> terms_;  // sorted by atom
  int64_t constant_;
};

using Indices = std::vector<Index>;

/// The sum of indices[i] * strides[i].
Index dot(const Indices& indices, const std::vector<int64_t>& strides);

}  // namespace tremula
