#pragma once

#include <optional>

#include "ir/functions.h"
#include "kernel/index.h"

namespace tremula {

struct Kernel;

/// One scalar of a kernel's computation, a function of the kernel's axes.
struct Expr {
  enum class Kind : uint8_t {
    Constant,
    Load,      // buffer[index], or anything if the optional argument is false
    Position,  // the value of index
    Inside,    // 0 <= index < limit
    Apply,     // fn(arguments)
    Reduce,    // over all reduced axes; ArgMax has the position as a second argument
    Repair,    // its argument if that is finite, else the sum of `repair` at the point `index`
  };
  Kind kind = Kind::Constant;
  DType dtype = DType::F32;
  std::vector<int> arguments;  // earlier expressions
  Index index;
  int buffer = 0;
  bool is_fixed = false;  // the buffer is the same in every run, so it may be packed once
  int64_t limit = 0;
  Fn fn = Fn::Copy;
  Reducer reducer = Reducer::Sum;
  Scalar constant;
  /// It has one kept axis and no stores, and ends with its sum.
  std::shared_ptr<const Kernel> repair;

  std::string text() const;
};

struct Store {
  int buffer = 0;
  Index index;
  int value = 0;
  Reducer joining = Reducer::Replace;  // with what is there
};

/// Where `buffer[index]`, the i32 operand of Fn::Valid, is negative, a product's terms are padding
/// and may be left out. It has no say in the kernel's axes or its schedule.
struct TermMask {
  int buffer = 0;
  Index index;

  bool operator==(const TermMask&) const = default;
};

/// A set of axes, as bits.
using AxisSet = uint64_t;
inline bool has(AxisSet set, int axis) { return axis >= 0 && ((set >> axis) & 1); }

/// What a kernel computes, apart from how it loops: at each point of its kept axes, all the stores.
/// Elementwise chains, reductions, pooling, matmuls and convolutions all have this one form.
struct Kernel {
  enum class AxisKind : uint8_t {
    Parallel,
    Reduced,
    Ordered,  // stores along it may collide, as in a scatter
  };
  struct Axis {
    int64_t extent = 1;
    AxisKind kind = AxisKind::Parallel;
  };

  std::vector<Axis> axes;
  std::vector<Expr> exprs;
  std::vector<int> guards;  // a term of the reductions counts only where all of these are true
  std::vector<Store> stores;
  std::vector<TermMask> masks;

  int rank() const { return static_cast<int>(axes.size()); }
  AxisSet with_role(AxisKind kind) const;
  /// Equal for kernels that can share their code.
  std::string text() const;
};

/// How a kernel's expressions depend on its axes.
class Dependencies {
 public:
  explicit Dependencies(const Kernel& kernel);

  AxisSet of(int expr) const { return axes_[expr]; }
  AxisSet of(const Index& index) const;
  AxisSet of(const Index::Atom& atom) const;
  /// How far the index moves when the axis advances by one, if that is constant.
  std::optional<int64_t> stride(const Index& index, int axis) const;

 private:
  std::vector<AxisSet> axes_;
};

/// Marks the expressions that `roots` need. It looks into reductions only if asked.
std::vector<bool> needed_by(const Kernel& kernel, const std::vector<int>& roots,
                            bool through_reductions);

/// Splits axes to get rid of quotients, merges those that move together, and drops what is unused.
/// `minor_axis` is kept long enough to fill `lanes`.
void normalize(Kernel& kernel, int minor_axis, int lanes);

}  // namespace tremula
