// Along one axis, a convolution and both its gradients are the same sum,
//
//     image[p + t] * filter[t] * feature[p],
//
// with one of the three as the result. Winograd's minimal filtering evaluates each tile of m
// positions and r taps at m + r - 1 points, and needs one product for each point instead of m * r.
// The transforms are contractions with small matrices, so no kernel has to know of this.
// They mix a tile's elements, so a `repair` keeps a NaN or an overflow from spoiling the tile.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/passes.h"
#include "passes/windows.h"

namespace tremula {
namespace {

// The last point is infinity. With more of them, rounding errors grow quickly.
constexpr std::array kFinitePoints = {0.0, 1.0, -1.0, 0.5, -2.0};
constexpr int64_t kMaxPoints = kFinitePoints.size() + 1;

enum Side : uint8_t { Image, Filter, Feature };

/// One axis of a convolution, with the tensor (0 to 2) on each of its three sides.
struct Slide {
  Subscript window;
  std::array<int, 3> tensors;
  int64_t pixels;
  int64_t taps;
  int64_t positions;
  double share_inside;
  int64_t tile = 0;  // positions; 0 leaves the axis as it is

  int64_t points() const { return tile + taps - 1; }
  int64_t tiles() const { return ceil_div(positions, tile); }
  /// How many of the side's elements make one tile.
  int64_t width(Side side) const { return std::array{points(), taps, tile}[side]; }
};

/// The coefficients of the polynomial whose roots are the first `count` points but one.
std::vector<double> polynomial_without(int64_t count, int64_t left_out) {
  std::vector<double> coefficients(count + 1);
  coefficients[0] = 1;
  for (int64_t root = 0; root < count; ++root) {
    for (int64_t k = count; k >= 0 && root != left_out; --k)
      coefficients[k] = (k ? coefficients[k - 1] : 0) - kFinitePoints[root] * coefficients[k];
  }
  return coefficients;
}

/// From a tile's elements to its points.
Tensor transform_matrix(const Slide& slide, Side side) {
  const int64_t finite = slide.points() - 1;
  const int64_t width = slide.width(side);
  Tensor matrix({DType::F32, {slide.points(), width}});
  for_each_index(matrix.type().shape, [&](const Dims& index) {
    const int64_t point = index[0];
    const int64_t k = side == Filter && slide.window.dilation < 0 ? width - 1 - index[1] : index[1];
    double entry = point < finite ? std::pow(kFinitePoints[point], k) : k == width - 1;
    if (side == Image) entry = polynomial_without(finite, point)[k];
    for (int64_t other = 0; side == Filter && point < finite && other < finite; ++other) {
      if (other != point) entry /= kFinitePoints[point] - kFinitePoints[other];
    }
    matrix.set(index, Scalar::of(entry, DType::F32));
  });
  return matrix;
}

std::vector<Slide> slides_of(const Node& contraction) {
  const std::vector<Subscripts>& subscripts = contraction.attrs.subscripts;
  const Dims extents = label_extents(contraction);
  std::vector<Slide> slides;
  for (int image = 0; image < 2; ++image) {
    for (size_t a = 0; a < subscripts[image].size(); ++a) {
      const Subscript& s = subscripts[image][a];
      if (!s.is_window() || s.stride != 1 || std::abs(s.dilation) != 1) continue;
      auto only_tensor_with = [&](int64_t label) {
        int found = -1;
        int64_t uses = 0;
        for (int t = 0; t < 3; ++t) {
          if (t != image && std::ranges::count(subscripts[t], Subscript{label})) found = t;
          for (const Subscript& use : subscripts[t]) uses += use.label == label || use.tap == label;
        }
        return uses == 2 ? found : -1;
      };
      const int filter = only_tensor_with(s.tap);
      const int feature = only_tensor_with(s.label);
      if (filter < 0 || feature < 0 || filter == feature) continue;
      const int64_t pixels = contraction.operands[image]->shape()[a];
      if (const double share = share_inside(s, extents, pixels); share > 0)
        slides.push_back(
            {s, {image, filter, feature}, pixels, extents[s.tap], extents[s.label], share});
    }
  }
  return slides;
}

struct Work {
  std::array<double, 3> elements;  // of both operands and the result
  double terms;
  std::array<bool, 3> is_fixed;  // transformed once, but read from far away in each run
};

/// Sets each slide's tile for the fewest cycles, and returns those.
double choose_tiles(std::span<Slide> slides, const Work& work, const Target& target) {
  const double terms_per_cycle = 0.85 * target.costs.per_cycle * target.lanes();
  if (slides.empty()) return work.terms / terms_per_cycle;
  Slide& slide = slides.front();
  slide.tile = 0;
  double least = choose_tiles(slides.subspan(1), work, target);
  std::vector best(slides.begin(), slides.end());
  for (slide.tile = 2; slide.taps > 1 && slide.points() <= kMaxPoints; ++slide.tile) {
    const auto points = static_cast<double>(slide.points());
    const double all_points = points * static_cast<double>(slide.tiles());
    const std::array growth = {all_points / slide.pixels, points / slide.taps,
                               all_points / slide.positions};
    Work next = work;
    next.terms *= growth[Feature] / (slide.taps * slide.share_inside);
    double cycles = 3 * target.costs.kernel_start;
    for (Side side : {Image, Filter, Feature}) {
      next.elements[slide.tensors[side]] *= growth[side];
      if (work.is_fixed[slide.tensors[side]]) {
        cycles += 8 * target.costs.far_byte *
                  (next.elements[slide.tensors[side]] - work.elements[slide.tensors[side]]);
        continue;
      }
      cycles += next.elements[slide.tensors[side]] *
                (target.costs.element_trip + slide.width(side) / terms_per_cycle);
    }
    cycles += choose_tiles(slides.subspan(1), next, target);
    if (cycles >= least) continue;
    least = cycles;
    best.assign(slides.begin(), slides.end());
  }
  std::ranges::copy(best, slides.begin());
  return least;
}

Subscripts first_labels(int64_t count) {
  Subscripts subscripts;
  for (int64_t label = 0; label < count; ++label) subscripts.push_back({label});
  return subscripts;
}

template <class T>
std::vector<T> prepended(T first, std::vector<T> rest) {
  rest.insert(rest.begin(), first);
  return rest;
}

class WinogradRewriter : public Rewriter {
 public:
  WinogradRewriter(const Program& source, const Target& target)
      : Rewriter(source), target_(target), fixed_(fixed_variables(source)) {}

 private:
  struct Contraction {
    std::vector<Value> operands;
    std::vector<Subscripts> subscripts;
    Dims shape;
  };

  Value rewrite(Value node) override {
    // The transforms widen halves, which would leave nothing for a dot instruction.
    auto suits = [&](Value v) {
      return arithmetic_type(v->dtype()) == DType::F32 && v->type.elements() > 0 &&
             (v->dtype() != DType::BF16 || target_.dot < 0);
    };
    if (node->op != Op::Contract || !std::ranges::all_of(node->operands, suits)) return clone(node);
    Contraction c{mapped(node->operands), without_lone_windows(*node), node->shape()};
    move_windows_to_operands(c.subscripts);
    Value direct = contract(c);
    std::vector<Slide> slides = slides_of(*direct);
    auto size = [](Value value) { return static_cast<double>(value->type.elements()); };
    auto is_fixed = [&](Value x) {
      return view_source(x)->op == Op::Read && fixed_[view_source(x)->attrs.id];
    };
    Work work{{size(c.operands[0]), size(c.operands[1]), size(direct)},
              1,
              {is_fixed(c.operands[0]), is_fixed(c.operands[1]), false}};
    for (int64_t extent : label_extents(*direct)) work.terms *= std::max<int64_t>(extent, 1);
    for (const Slide& slide : slides) work.terms *= slide.share_inside;
    choose_tiles(slides, work, target_);
    std::erase_if(slides, [](const Slide& slide) { return slide.tile == 0; });
    if (slides.empty()) return clone(node);
    // The repair comes before the overhang is cut off, so that it joins the last transform's
    // kernel.
    Value repaired = b_.repair(c.operands[0], c.operands[1], c.subscripts, at_points(c, slides));
    return without_overhang(repaired, c.shape);
  }

  Value contract(const Contraction& c) {
    return b_.contract(c.operands[0], c.operands[1], c.subscripts, c.shape);
  }

  Value without_overhang(Value x, const Dims& shape) {
    return b_.slice(x, Dims(shape.size()), Dims(shape.size(), 1), shape);
  }

  /// The label of the positions comes to count tiles, and that of the taps, points. These go on a
  /// new first axis of all three tensors. The result has whole tiles along the first slide.
  Value at_points(Contraction c, std::span<const Slide> slides) {
    if (slides.empty()) return contract(c);
    const Slide& slide = slides.front();
    const Subscript position{slide.window.label};
    const Subscript tap{slide.window.tap};
    std::array<int64_t, 3> axes{};
    for (Side side : {Image, Filter, Feature}) {
      const int t = slide.tensors[side];
      Subscripts& subscripts = c.subscripts[t];
      const auto at = std::ranges::find(subscripts, std::array{slide.window, tap, position}[side]);
      axes[side] = at - subscripts.begin();
      *at = position;
      if (side == Filter) subscripts.erase(at);
      subscripts.insert(subscripts.begin(), tap);
      if (t < 2) c.operands[t] = to_points(c.operands[t], axes[side], slide, side);
    }
    const Side side = slide.tensors[Filter] == 2 ? Filter : Feature;
    const Dims shape = c.shape;
    c.shape = shape_at_points(shape, axes[side], slide, side);
    Value products = without_overhang(at_points(c, slides.subspan(1)), c.shape);
    return from_points(products, shape, axes[side], slide, side);
  }

  static Dims shape_at_points(Dims shape, int64_t axis, const Slide& slide, Side side) {
    shape[axis] = slide.tiles();
    if (side == Filter) shape.erase(shape.begin() + axis);
    return prepended(slide.points(), shape);
  }

  Value to_points(Value x, int64_t axis, const Slide& slide, Side side) {
    const Subscript point{x->rank()};
    const Subscript within{x->rank() + 1};
    Subscripts from = first_labels(x->rank());
    Subscripts to = from;
    from[axis] = {axis, within.label, slide.tile};
    if (side == Image)
      from[axis].padding = slide.window.padding + (slide.window.dilation < 0 ? slide.taps - 1 : 0);
    if (side == Filter) {
      from[axis] = within;
      to.erase(to.begin() + axis);
    }
    return b_.contract(x, b_.literal(transform_matrix(slide, side)),
                       {from, {point, within}, prepended(point, to)},
                       shape_at_points(x->shape(), axis, slide, side));
  }

  Value from_points(Value x, const Dims& shape, int64_t axis, const Slide& slide, Side side) {
    const Subscript point{std::ssize(shape)};
    const Subscript within{point.label + 1};
    Subscripts from = first_labels(point.label);
    Subscripts to = from;
    Dims tiled = shape;
    Dims covered = shape;
    if (side == Filter) {
      from.erase(from.begin() + axis);
      to[axis] = within;
    } else {
      to.insert(to.begin() + axis + 1, within);
      tiled[axis] = slide.tiles();
      tiled.insert(tiled.begin() + axis + 1, slide.tile);
      covered[axis] = slide.tiles() * slide.tile;
    }
    Value tiles = b_.contract(x, b_.literal(transform_matrix(slide, side)),
                              {prepended(point, from), {point, within}, to}, tiled);
    return b_.reshape(tiles, covered);
  }

  const Target& target_;
  std::vector<bool> fixed_;
};

}  // namespace

std::optional<Program> apply_winograd(const Program& program, const Target& target) {
  return rewrite_if_needed<WinogradRewriter>(program, target);
}

}  // namespace tremula
