// That the pass does its job. The fuzzer checks that it changes no result.

#include "codegen/strength_reduction.h"

#include <gtest/gtest.h>
#include <llvm/AsmParser/Parser.h>
#include <llvm/IR/Dominators.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/SourceMgr.h>

#include <map>

namespace tremula {
namespace {

TEST(StrengthReduction, ASumAdvancesOnePointerForEachStream) {
  llvm::LLVMContext context;
  llvm::SMDiagnostic error;
  const auto module = llvm::parseAssemblyString(R"(
    define float @sum(ptr %x, i64 %column) {
    entry:
      br label %top
    top:
      %row = phi i64 [0, %entry], [%next, %top]
      %sum = phi float [0.0, %entry], [%both, %top]
      %start = mul i64 %row, 100
      %left = add i64 %start, %column
      %right = add i64 %left, 1
      %p = getelementptr float, ptr %x, i64 %left
      %q = getelementptr float, ptr %x, i64 %right
      %a = load float, ptr %p
      %b = load float, ptr %q
      %one = fadd float %sum, %a
      %both = fadd float %one, %b
      %next = add i64 %row, 1
      %goes_on = icmp slt i64 %next, 50
      br i1 %goes_on, label %top, label %done
    done:
      ret float %both
    })",
                                                error, context);
  ASSERT_TRUE(module);
  llvm::Function& function = *module->getFunction("sum");
  const llvm::LoopInfo loops{llvm::DominatorTree(function)};
  reduce_strength(loops);
  EXPECT_FALSE(llvm::verifyFunction(function));
  std::map<std::string, int> counts;
  for (const llvm::Instruction& instruction : *(*loops.begin())->getHeader())
    ++counts[instruction.getOpcodeName()];
  EXPECT_EQ(counts["mul"] + counts["add"], 0);
  EXPECT_EQ(counts["phi"], 2);  // the sum and one pointer, which also ends the loop
}

}  // namespace
}  // namespace tremula
