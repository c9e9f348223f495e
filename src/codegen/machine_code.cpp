#include "codegen/machine_code.h"

#include <llvm/ExecutionEngine/Orc/CompileUtils.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/TargetParser/Host.h>

#include <atomic>
#include <future>

#include "codegen/arithmetic.h"
#include "codegen/loop_nest.h"
#include "codegen/object_cache.h"
#include "ir/error.h"

namespace tremula {
namespace {

namespace orc = llvm::orc;

// Enough to spread the cost of setting up LLVM's passes, few enough to share among threads.
constexpr size_t kKernelsPerModule = 4;
// The kernels are vectorised and unrolled already. This only tidies up and hoists.
constexpr const char* kPipeline =
    "function(early-cse,instsimplify,simplifycfg,loop-mssa(licm),early-cse,dce)";

void check(llvm::Error error) {
  if (error) throw InternalError("LLVM: " + llvm::toString(std::move(error)));
}

template <class T>
T checked(llvm::Expected<T> result) {
  check(result.takeError());
  return std::move(*result);
}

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

void optimize(llvm::Module& module, llvm::TargetMachine& machine) {
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager calls;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(calls);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, calls, modules);
  llvm::ModulePassManager passes;
  check(builder.parsePassPipeline(passes, kPipeline));
  passes.run(module, modules);
}

/// LLVM 19's x86 back end turns `select(<1, 0, ...>, a / b, 0)` into a division of two such
/// selects, which leaves 0 / 0 in the other lanes. It cannot, if the mask comes from memory.
void hide_constant_masks(llvm::Function& function) {
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    auto* select = llvm::dyn_cast<llvm::SelectInst>(&instruction);
    auto* mask = select ? llvm::dyn_cast<llvm::Constant>(select->getCondition()) : nullptr;
    if (!mask || !mask->getType()->isVectorTy()) continue;
    llvm::IRBuilder<> entry(&*function.getEntryBlock().getFirstInsertionPt());
    auto* wide =
        llvm::cast<llvm::Constant>(entry.CreateSExt(mask, mask->getType()->getWithNewBitWidth(32)));
    auto* hidden = new llvm::GlobalVariable(*function.getParent(), wide->getType(), false,
                                            llvm::GlobalValue::PrivateLinkage, wide);
    select->setCondition(entry.CreateIsNeg(entry.CreateLoad(wide->getType(), hidden)));
  }
}

std::string symbol(size_t kernel) { return cat("kernel_", kernel); }

std::unique_ptr<llvm::MemoryBuffer> compile_module(const Plan& plan, size_t first,
                                                   llvm::TargetMachine& machine) {
  llvm::LLVMContext context;
  llvm::Module module("kernels", context);
  module.setDataLayout(machine.createDataLayout());
  module.setTargetTriple(machine.getTargetTriple().str());
  for (size_t k = first; k < std::min(first + kKernelsPerModule, plan.kernels.size()); ++k) {
    const auto& [kernel, schedule] = plan.kernels[k];
    llvm::Function* function = emit_kernel(module, symbol(k), kernel, schedule);
    function->addFnAttr("prefer-vector-width", "512");
    std::string faults;
    llvm::raw_string_ostream stream(faults);
    if (llvm::verifyFunction(*function, &stream))
      throw InternalError(cat(faults, schedule.text(), kernel.text()));
  }
  optimize(module, machine);
  for (llvm::Function& function : module) hide_constant_masks(function);
  return checked(orc::SimpleCompiler(machine)(module));
}

std::vector<std::string> compile_all(const Plan& plan, const Target& target,
                                     const orc::JITTargetMachineBuilder& description,
                                     const MachineCode::Progress& progress) {
  std::vector<std::string> objects((plan.kernels.size() + kKernelsPerModule - 1) /
                                   kKernelsPerModule);
  std::atomic<size_t> next = 0;
  auto work = [&](const MachineCode::Progress& report) {
    try {
      const auto machine = checked(orc::JITTargetMachineBuilder(description).createTargetMachine());
      for (size_t m = next++; m < objects.size(); m = next++) {
        objects[m] = compile_module(plan, m * kKernelsPerModule, *machine)->getBuffer().str();
        if (report) report(static_cast<double>(m + 1) / static_cast<double>(objects.size()));
      }
    } catch (...) {
      next = objects.size();
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < std::min<size_t>(target.threads, objects.size()); ++i) {
    helpers.push_back(std::async(std::launch::async, work, nullptr));
  }
  work(progress);
  for (auto& helper : helpers) helper.get();

  return objects;
}

void define_references(orc::LLJIT& jit) {
  orc::SymbolMap symbols;
  for (int number = 0; number <= static_cast<int>(Fn::RoundStochastic); ++number) {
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
    objects = compile_all(plan, target, description, progress);
  } else {
    std::string text =
        cat(cache.build, description.getCPU(), description.getFeatures().getString());
    for (const auto& [kernel, schedule] : plan.kernels) text += schedule.text() + kernel.text();
    const ObjectCache entry(cache.directory,
                            cat(text, target.l1_bytes, ' ', target.l2_bytes, ' ', target.threads));
    auto found = entry.load();
    objects = found ? std::move(*found) : compile_all(plan, target, description, progress);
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
    kernels_.push_back(checked(session.lookup(symbol(k))).toPtr<KernelCode>());
}

MachineCode::~MachineCode() = default;

}  // namespace tremula
