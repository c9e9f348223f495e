// A contraction is a dot_general or a convolution, with its axes moved and merged to fit.

#include <algorithm>
#include <array>
#include <optional>

#include "ir/fused_attention.h"
#include "ir/ops.h"
#include "stablehlo/writer.h"

namespace tremula::stablehlo {
namespace {

/// By default, a GPU rounds float32 factors to TF32.
std::string precision(Rounding rounding) {
  const std::string each =
      cat("#stablehlo<precision ", rounding == Rounding::None ? "HIGHEST" : "DEFAULT", '>');
  return cat("precision_config = [", each, ", ", each, ']');
}

Dims labels_of(const Subscripts& subscripts) {
  Dims labels;
  for (const Subscript& s : subscripts) labels.push_back(s.is_window() ? -1 : s.label);
  return labels;
}

Dims joined(const std::vector<Dims>& parts) {
  Dims all;
  for (const Dims& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

/// One axis along which a convolution slides.
struct Slide {
  std::array<int, 3> axes;  // in the image, the kernel and the result
  int64_t stride = 1;
  int64_t image_dilation = 1;
  int64_t kernel_dilation = 1;
  int64_t padding = 0;
  bool is_reversed = false;
};

/// A contraction's labels, by which of the image, the kernel and the result have them.
struct Form {
  Form(const Node& node, int image) : extents(label_extents(node)) {
    const auto& all = node.attrs.subscripts;
    const std::array subscripts = {all[image], all[1 - image], all[2]};
    for (int t = 0; t < 3; ++t) labels[t] = labels_of(subscripts[t]);
    for (int t = 0; t < 3; ++t) {
      for (int a = 0; a < std::ssize(subscripts[t]); ++a) {
        if (subscripts[t][a].is_window()) add_slide(subscripts[t][a], t, a);
      }
    }
    for (int64_t label = 0; label < std::ssize(extents); ++label) {
      if (!contains(sliding, label)) by_tensors[tensors_with(label)].push_back(label);
    }
  }

  /// As bits.
  int tensors_with(int64_t label) const {
    return contains(labels[0], label) + 2 * contains(labels[1], label) +
           4 * contains(labels[2], label);
  }

  void add_slide(Subscript s, int tensor, int axis) {
    if (tensors_with(s.label) == 2) {  // as in the gradient of the weights
      std::swap(s.label, s.tap);
      std::swap(s.stride, s.dilation);
    }
    const int facing = 2 - tensor;
    is_convolution &= tensor != 1 && tensors_with(s.tap) == 2 &&
                      tensors_with(s.label) == 1 << facing && s.stride > 0 && s.dilation > 0 &&
                      !contains(sliding, s.label) && !contains(sliding, s.tap);
    sliding.insert(sliding.end(), {s.label, s.tap});
    Slide slide{.kernel_dilation = s.dilation, .padding = s.padding};
    slide.axes[1] = position_of(labels[1], s.tap);
    slide.axes[facing] = position_of(labels[facing], s.label);
    slide.axes[tensor] = axis;
    (tensor == 0 ? slide.stride : slide.image_dilation) = s.stride;
    slide.is_reversed = tensor == 2;
    if (slide.is_reversed) slide.padding = (extents[s.tap] - 1) * s.dilation - s.padding;
    slides.push_back(slide);
  }

  const Dims& summed() const { return by_tensors[3]; }
  const Dims& samples() const { return by_tensors[5]; }
  const Dims& features() const { return by_tensors[6]; }
  const Dims& groups() const { return by_tensors[7]; }

  Dims extents_of(const Dims& some) const {
    Dims sizes;
    for (int64_t label : some) sizes.push_back(extents[label]);
    return sizes;
  }

  Dims axes_of(int tensor, const Dims& some) const {
    Dims axes;
    for (int64_t label : some) axes.push_back(position_of(labels[tensor], label));
    return axes;
  }

  Dims extents;
  std::array<Dims, 3> labels;
  std::array<Dims, 8> by_tensors;
  Dims sliding;
  std::vector<Slide> slides;
  bool is_convolution = true;
};

/// Gives `x`, whose axis i is the node's axis `axes[i]`, the node's shape.
Ssa in_order(Writer& w, const Node& node, const Ssa& x, const Dims& axes) {
  Dims rising = axes;
  std::ranges::sort(rising);
  Dims shape;
  Dims order;
  for (int64_t axis : axes) shape.push_back(node.shape()[axis]);
  for (int64_t axis : rising) order.push_back(position_of(axes, axis));
  return w.broadcast(w.transpose(w.reshape(x, shape), order), node.shape(), rising);
}

Ssa dot(Writer& w, const Node& node, Ssas factors, Rounding rounding) {
  Form form(node, 0);
  const bool has_own_sums = !form.by_tensors[1].empty() || !form.by_tensors[2].empty();
  if (has_own_sums) rounding = Rounding::None;
  for (int t = 0; t < 2; ++t) {
    if (has_own_sums || factors[0].type.dtype != factors[1].type.dtype)
      factors[t] = w.convert(factors[t], node.dtype());
    const Dims& own = form.by_tensors[1 << t];
    if (own.empty()) continue;
    factors[t] = w.reduce(factors[t], form.axes_of(t, own), Reducer::Sum);
    std::erase_if(form.labels[t], [&](int64_t label) { return contains(own, label); });
  }
  Dims labels = form.groups();
  for (int64_t label : joined({form.labels[0], form.labels[1]})) {
    if (contains(form.samples(), label) || contains(form.features(), label))
      labels.push_back(label);
  }
  auto of = [&](int t, const Dims& some) { return cat('[', listed(form.axes_of(t, some)), ']'); };
  const Ssa product = w.op(
      "dot_general", factors, {node.dtype(), form.extents_of(labels)},
      cat("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ", of(0, form.groups()),
          ", rhs_batching_dimensions = ", of(1, form.groups()),
          ", lhs_contracting_dimensions = ", of(0, form.summed()),
          ", rhs_contracting_dimensions = ", of(1, form.summed()), ">, ", precision(rounding)));
  return in_order(w, node, product, form.axes_of(2, labels));
}

Ssa convolution(Writer& w, const Node& node, const Form& form, const Ssa& image, const Ssa& kernel,
                Rounding rounding) {
  std::array<Dims, 3> spatial;
  Dims strides;
  Dims image_dilations;
  Dims kernel_dilations;
  Dims reversed;
  std::string padding;
  for (const Slide& slide : form.slides) {
    for (int t = 0; t < 3; ++t) spatial[t].push_back(slide.axes[t]);
    strides.push_back(slide.stride);
    image_dilations.push_back(slide.image_dilation);
    kernel_dilations.push_back(slide.kernel_dilation);
    if (slide.is_reversed) reversed.push_back(slide.axes[1]);
    const int64_t reach = (node.shape()[slide.axes[2]] - 1) * slide.stride +
                          (kernel.type.shape[slide.axes[1]] - 1) * slide.kernel_dilation;
    const int64_t last = (image.type.shape[slide.axes[0]] - 1) * slide.image_dilation;
    padding +=
        cat(padding.empty() ? "[" : ", [", slide.padding, ", ", reach - last - slide.padding, ']');
  }
  // Each tensor gets two axes, each merged from some labels, and then the spatial ones.
  const Dims grouped_features = joined({form.groups(), form.features()});
  const std::array<std::array<Dims, 2>, 3> fronts = {
      {{form.samples(), joined({form.groups(), form.summed()})},
       {grouped_features, form.summed()},
       {form.samples(), grouped_features}}};
  auto axes = [&](int t) {
    return joined({form.axes_of(t, joined({fronts[t][0], fronts[t][1]})), spatial[t]});
  };
  auto merged_shape = [&](int t, const Dims& shape) {
    Dims merged = {product(form.extents_of(fronts[t][0])), product(form.extents_of(fronts[t][1]))};
    for (int64_t axis : spatial[t]) merged.push_back(shape[axis]);
    return merged;
  };
  const DType dtype = rounding == Rounding::Result ? image.type.dtype : node.dtype();
  auto arranged = [&](int t, const Ssa& x) {
    return w.reshape(w.transpose(w.convert(x, dtype), axes(t)), merged_shape(t, x.type.shape));
  };
  const std::string places = listed(sequence(std::ssize(strides)));
  Ssa result = w.op(
      "convolution", {arranged(0, image), arranged(1, w.reverse(kernel, reversed))},
      {dtype, merged_shape(2, node.shape())},
      cat("dimension_numbers = #stablehlo.conv<[b, f, ", places, "]x[o, i, ", places, "]->[b, f, ",
          places, "]>, window_strides = ", array(strides), ", padding = dense<[", padding,
          "]> : tensor<", strides.size(), "x2xi64>, lhs_dilation = ", array(image_dilations),
          ", rhs_dilation = ", array(kernel_dilations),
          ", feature_group_count = ", product(form.extents_of(form.groups())),
          " : i64, batch_group_count = 1 : i64, ", precision(rounding)));
  result = w.convert(result, node.dtype());
  if (dtype == DType::F16) {
    result = w.apply("maximum", {result, w.full(result.type, {.real = -kFloat16Overflow})});
    result = w.apply("minimum", {result, w.full(result.type, {.real = kFloat16Overflow})});
  }
  return in_order(w, node, result, axes(2));
}

}  // namespace

int image_operand(const Node& contraction) {
  if (!is_float(contraction.dtype()) || contraction.operands.size() > 2) return -1;
  for (int image = 0; image < 2; ++image) {
    const Form form(contraction, image);
    if (form.is_convolution && !form.slides.empty() && form.slides.size() <= 3 &&
        form.by_tensors[1].empty() && form.by_tensors[2].empty()) {
      return image;
    }
  }
  return -1;
}

Ssa write_contraction(Writer& w, const Node& node, const Ssas& operands,
                      const Roundings& roundings) {
  const int image = image_operand(node);
  const Rounding rounding = roundings.of(node, image >= 0);
  if (image < 0) return dot(w, node, operands, rounding);
  return convolution(w, node, Form(node, image), operands[image], operands[1 - image], rounding);
}

}  // namespace tremula::stablehlo
