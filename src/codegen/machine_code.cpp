#include "codegen/machine_code.h"

#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/TargetParser/Host.h>

#include "codegen/arithmetic.h"
#include "codegen/object_cache.h"
#include "codegen/object_code.h"
#include "ir/error.h"

namespace tremula {
namespace {

namespace orc = llvm::orc;

orc::JITTargetMachineBuilder describe(const Target& target) {
  static const bool ready =
      !llvm::InitializeNativeTarget() && !llvm::InitializeNativeTargetAsmPrinter();
  require(ready, "LLVM was built without this machine's architecture");
  orc::JITTargetMachineBuilder machine = checked(orc::JITTargetMachineBuilder::detectHost());
  if (target.vectors == Target::Vectors::Avx2 &&
      llvm::sys::getHostCPUFeatures().lookup("avx512f")) {
    machine.setCPU("x86-64-v3").setFeatures("");
  }
  // Only the sums of products ask for fused multiply-adds, so a repeated expression repeats
  // exactly.
  machine.getOptions().AllowFPOpFusion = llvm::FPOpFusion::Standard;
  machine.setRelocationModel(llvm::Reloc::PIC_).setCodeModel(llvm::CodeModel::Small);
  return machine;
}

void define_references(orc::LLJIT& jit) {
  orc::SymbolMap symbols;
  for (int number = 0; number < kFnCount; ++number) {
    const auto fn = static_cast<Fn>(number);
    if (!definition(fn).real) continue;
    symbols[jit.mangleAndIntern(reference_symbol(fn))] = {
        orc::ExecutorAddr::fromPtr(definition(fn).real), llvm::JITSymbolFlags::Exported};
  }
  check(jit.getMainJITDylib().define(orc::absoluteSymbols(std::move(symbols))));
}

}  // namespace

struct MachineCode::Jit {
  std::unique_ptr<orc::LLJIT> session;
};

MachineCode::MachineCode(const Plan& plan, const Target& target, const CacheOptions& cache,
                         const Progress& progress) {
  const orc::JITTargetMachineBuilder description = describe(target);
  std::vector<std::string> objects;
  if (cache.directory.empty() || plan.kernels.size() < cache.min_kernels) {
    objects = compile_objects(plan, target, description, progress);
  } else {
    std::string text =
        cat(cache.build, description.getCPU(), description.getFeatures().getString());
    for (const auto& [kernel, schedule] : plan.kernels) text += schedule.text() + kernel.text();
    const ObjectCache entry(cache.directory,
                            cat(text, target.l1_bytes, ' ', target.l2_bytes, ' ', target.threads));
    auto found = entry.load();
    objects = found ? std::move(*found) : compile_objects(plan, target, description, progress);
    if (!found) entry.store(objects);
  }

  jit_ = std::make_unique<Jit>(checked(orc::LLJITBuilder()
                                           .setJITTargetMachineBuilder(description)
                                           .setPlatformSetUp(orc::setUpInactivePlatform)
                                           .create()));
  orc::LLJIT& session = *jit_->session;
  define_references(session);
  for (const std::string& object : objects)
    check(session.addObjectFile(llvm::MemoryBuffer::getMemBufferCopy(object)));
  for (size_t k = 0; k < plan.kernels.size(); ++k)
    kernels_.push_back(checked(session.lookup(kernel_symbol(k))).toPtr<KernelCode>());
}

MachineCode::~MachineCode() = default;

}  // namespace tremula
