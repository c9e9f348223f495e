#pragma once

#include "lower/fusion.h"

namespace tremula {

/// The writes to variables and carries at the end of a block. Each comes after all that reads the
/// old value and, if it can, joins the kernel that makes the new one.
class Commits {
 public:
  Commits(Fusion& fusion, const Storage& storage) : fusion_(fusion), storage_(storage) {}

  /// `spare` makes a buffer for the new value, in case it has to wait somewhere. With
  /// `after_effects`, it also comes after all that can fail.
  void add(Member member, const std::function<Place()>& spare, bool after_effects);
  /// When the block has no more to add.
  void place();

 private:
  bool reads_only_own_element(const Unit& unit, const Member& member);

  Fusion& fusion_;
  const Storage& storage_;
  std::vector<std::pair<Member, bool>> pending_;
  /// By unit. A weight and its optimizer's state are committed by the same one.
  std::unordered_map<int, Kernel> kernels_;
};

}  // namespace tremula
