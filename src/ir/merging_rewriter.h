#pragma once

#include "ir/rewriter.h"

namespace tremula {

/// A rewriter whose builder gives back an equal node that is already in scope in place of a new
/// one.
class MergingRewriter : public Rewriter {
 public:
  explicit MergingRewriter(const Program& source);

 protected:
  std::vector<Value> rewrite_block(const Block& block) override;
};

}  // namespace tremula
