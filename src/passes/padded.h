#pragma once

#include "passes/positions.h"

namespace tremula {

struct PaddedAxis {
  Positions positions;
  /// The value is the same all along it, padding included, so any positions may be called valid.
  bool is_uniform = false;
  bool has_zero_padding = false;

  bool is_bounded() const { return !positions.is_static(); }
};

/// A tensor of static shape that stands for one whose sizes vary.
struct Padded {
  Value value = nullptr;
  std::vector<PaddedAxis> axes;
  /// The node of the old program that made these elements, and of which this is a view.
  Value producer = nullptr;

  /// With static axes.
  static Padded whole(Value value);
  Dims bounded_axes() const;
  bool is_zero_in_padding(int64_t axis) const {
    return axes[axis].has_zero_padding || is_splat(value, 0);
  }
};

/// Adds the nodes that fill padding, or that move valid elements to other positions.
class PaddingBuilder : public PositionBuilder {
 public:
  explicit PaddingBuilder(Builder& builder) : PositionBuilder(builder), b_(builder) {}

  /// With `fill` in the padding of these axes.
  Padded filled(Padded x, const Dims& axes, Scalar fill) {
    return masked(std::move(x), axes, fill, false);
  }
  /// With zeros there, whose terms a product's kernel may leave out.
  Padded as_factor(Padded x, const Dims& axes) { return masked(std::move(x), axes, {}, true); }
  /// With these positions valid along the axis. There are as many as before.
  Padded moved(Padded x, int axis, const Positions& to);
  Padded compacted(const Padded& x, int axis);
  /// A reshape at the exact sizes. It moves elements only if it must.
  Padded regrouped(const Padded& x, const std::vector<Length>& lengths, const Dims& shape);

 private:
  Padded masked(Padded x, const Dims& axes, Scalar fill, bool is_factor);
  Value every_position(int64_t extent) { return b_.iota(position_type(extent), extent); }
  /// From `rows`, whose first axis has the positions `from`, to the prefixes `to` on as many axes.
  Value spread_rows(Value rows, const Positions& from, const std::vector<Positions>& to);

  Builder& b_;
};

}  // namespace tremula
