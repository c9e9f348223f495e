// XLA's custom calls for cuDNN's attention, with the operands, layouts and settings that JAX gives
// them.

#include <array>
#include <iomanip>

#include "ir/error.h"
#include "stablehlo/writer.h"

namespace tremula::stablehlo {
namespace {

/// Which axes a product sums over, and which hold its heads. Samples are on axis 0.
std::string product_setting(std::string_view name, std::array<int, 2> summed, int left_heads) {
  return cat('"', name, R"(_dot_dimension_numbers": {"lhs_contracting_dimensions": [)", summed[0],
             R"(], "rhs_contracting_dimensions": [)", summed[1],
             R"(], "lhs_batch_dimensions": [0, )", left_heads,
             R"(], "rhs_batch_dimensions": [0, 2]}, )");
}

std::string attention_settings(const Node& node, bool is_backward) {
  const Dims& query = node.operands[0]->shape();
  const std::string products =
      is_backward ? product_setting("bmm1_grad_gemm1", {2, 1}, 1) +
                        product_setting("bmm1_grad_gemm2", {3, 1}, 1) +
                        product_setting("bmm2_grad_gemm1", {2, 1}, 1) +
                        product_setting("bmm2_grad_gemm2", {3, 3}, 2)
                  : product_setting("bmm1", {3, 3}, 2) + product_setting("bmm2", {3, 1}, 1);
  const std::string scores = cat(
      R"({"element_type": ")", node.operands[0]->dtype() == DType::F16 ? "F16" : "BF16",
      R"(", "dimensions": [)", listed({query[0], query[2], query[1], node.operands[1]->shape()[1]}),
      R"(], "layout": {"minor_to_major": [3, 2, 1, 0]}, )",
      R"("is_dynamic_dimension": [false, false, false, false]})");
  return cat(
      R"({"cudnn_fmha_backend_config": {"algorithm": {"math_type": "TENSOR_OP_MATH", )",
      R"("tuning_knobs": {"17": 1, "24": 0}, "is_cudnn_frontend": true, "workspace_size": 0}, )",
      products, R"("fmha_scale": )", std::setprecision(17), node.attrs.scalar.real,
      R"(, "intermediate_tensor_shape": )", scores,
      R"(, "is_flash_attention": true, "mask_type": ")", node.attrs.message,
      R"(", "max_seg_per_batch": 1}})");
}

}  // namespace

Ssas write_fused_attention(Writer& w, const Node& node, const Ssas& operands) {
  std::vector<Type> types = node.attrs.results;
  const bool is_backward = types.size() == 3;
  const bool has_bias = operands.size() == (is_backward ? 7 : 4);
  types.push_back({DType::U8, {0}});  // the workspace, which XLA sizes
  std::vector<Dims> operand_layouts;
  std::vector<Dims> result_layouts;
  for (const Ssa& x : operands) operand_layouts.push_back(row_major(x.type));
  for (Type& type : types) {
    // Results name their heads before their positions, but lie in memory as the operands do.
    result_layouts.push_back(type.rank() == 4 ? Dims{3, 1, 2, 0} : row_major(type));
    if (type.rank() == 4) std::swap(type.shape[1], type.shape[2]);
  }
  Ssas results =
      w.several("custom_call", operands, types,
                cat("call_target_name = \"__cudnn$fmha", has_bias ? "ScaleBias" : "", "Softmax",
                    is_backward ? "Backward" : "", "\", api_version = 2 : i32, backend_config = ",
                    escaped(attention_settings(node, is_backward)), ", operand_layouts = ",
                    layouts(operand_layouts), ", result_layouts = ", layouts(result_layouts)));
  results.pop_back();
  for (Ssa& x : results) {
    if (x.type.rank() == 4) x = w.transpose(x, {0, 2, 1, 3});
  }
  return results;
}

}  // namespace tremula::stablehlo
