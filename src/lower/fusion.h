#pragma once

#include <map>
#include <set>

#include "lower/group.h"

namespace tremula {

/// The work of one block, gathered into kernels and put in order.
///
/// A stored value joins the kernel that makes one of its operands when it needs just the matching
/// element: so bias, activation and optimizer become a contraction's epilogue. Failing that, it
/// joins a kernel that reads the same tensor.
class Fusion {
 public:
  /// A kernel's group, or else a ready step.
  struct Unit {
    Group group;
    Step step;
    std::set<int> reads;   // buffers
    std::set<int> before;  // units
    std::set<int> after;
    int number = 0;
    int leg = 0;  // in a staged loop
    int cost = 0;
  };

  Fusion(const Storage& storage, const std::vector<Buffer>& buffers)
      : storage_(storage), buffers_(buffers) {}

  /// Of what is added next. It joins no kernel of an earlier leg.
  int leg = 0;

  void add(Member member);
  void add_step(Step step, const std::set<int>& reads, const std::vector<int>& writes,
                bool has_effect);
  /// Overwrites a variable or carry, after all that reads its old value and all that can fail.
  /// `spare` makes a buffer for the new value, in case it has to wait somewhere.
  void commit(Member member, const std::function<Place()>& spare, bool after_effects);
  /// Places the commits, and gives all units in an order in which they can run. Call it once.
  std::vector<Unit> in_order();

 private:
  struct Leaves {
    std::set<int> buffers;
    std::set<int> streams;  // those of the member's full size
    int cost = 0;           // instructions between the member and them
  };

  Leaves leaves_of(const Member& member) const;
  std::set<int> writers_of(const std::set<int>& buffers) const;
  void place_commits();
  int64_t memory_gain(int unit, const std::vector<bool>& done) const;
  bool reaches(int from, const std::set<int>& targets) const;
  void order(int first, int second);
  int open_unit(Member member, const Leaves& leaves);
  bool can_join(int unit, const Member& member, const Leaves& leaves) const;
  void join(int unit, Member member, const Leaves& leaves);
  std::optional<int> producer_to_join(Member& member, const Leaves& leaves) const;
  std::optional<int> sibling_to_join(Member& member, const Leaves& leaves) const;
  bool reads_only_own_element(int unit, const Member& member) const;

  const Storage& storage_;
  const std::vector<Buffer>& buffers_;
  std::vector<Unit> units_;
  std::map<int, std::set<int>> writers_;  // by buffer
  std::map<int, std::set<int>> readers_;
  std::vector<std::pair<Member, bool>> late_commits_;
  int last_effect_ = -1;
};

}  // namespace tremula
