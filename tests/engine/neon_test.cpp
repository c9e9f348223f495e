// Code for Arm, generated on any machine.

#include <gtest/gtest.h>
#include <llvm-c/Target.h>
#include <llvm/Object/ObjectFile.h>
#include <llvm/Support/Endian.h>

#include "codegen/object_code.h"
#include "fuzz/random_program.h"
#include "support.h"

namespace tremula {
namespace {

const Target kNeon{.vectors = Target::Vectors::Neon, .threads = 2};

std::vector<uint32_t> arm_instructions(const Program& program) {
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
  const Plan plan = make_plan(program, {.target = kNeon});
  const llvm::orc::JITTargetMachineBuilder machine(llvm::Triple("aarch64-linux-gnu"));
  std::vector<uint32_t> instructions;
  for (const std::string& bytes : compile_objects(plan, kNeon, machine, nullptr)) {
    const auto object = checked(llvm::object::ObjectFile::createObjectFile({bytes, ""}));
    EXPECT_EQ(object->getArch(), llvm::Triple::aarch64);
    for (const auto& section : object->sections()) {
      const llvm::StringRef code = section.isText() ? checked(section.getContents()) : "";
      for (size_t at = 0; at < code.size(); at += sizeof(uint32_t))
        instructions.push_back(llvm::support::endian::read32le(code.substr(at).data()));
    }
  }
  return instructions;
}

TEST(Neon, AMatrixProductFillsTheRegistersWithMultiplyAdds) {
  Program program;
  Builder b(program);
  program.main.results = {b.contract(b.input({DType::F32, {96, 64}}),
                                     b.input({DType::F32, {64, 96}}),
                                     {{{0}, {1}}, {{1}, {2}}, {{0}, {2}}}, {96, 96})};
  auto is_fmla_4s = [](uint32_t word) {  // by vector, or by element
    return (word & 0xFFE0FC00) == 0x4E20CC00 || (word & 0xFFC0F400) == 0x4F801000;
  };
  EXPECT_GE(std::ranges::count_if(arm_instructions(program), is_fmla_4s), 16);
}

TEST(Neon, RandomProgramsCompile) {
  for (unsigned seed = 0; seed < 40; ++seed)
    EXPECT_FALSE(arm_instructions(random_program(seed)).empty()) << "program " << seed;
}

}  // namespace
}  // namespace tremula
