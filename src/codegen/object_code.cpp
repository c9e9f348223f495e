#include "codegen/object_code.h"

#include <llvm/ExecutionEngine/Orc/CompileUtils.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Support/CommandLine.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include "codegen/loop_nest.h"
#include "codegen/strength_reduction.h"
#include "target/topology.h"

namespace tremula {
namespace {

namespace orc = llvm::orc;

// The effort of a module, in about tenths of a millisecond. The least spreads the cost of setting
// up LLVM's passes, and the most keeps Ctrl-C from waiting.
constexpr int64_t kLeastEffort = 100;
constexpr int64_t kMostEffort = 2000;
// The kernels are vectorised and unrolled already. This only tidies up and hoists.
constexpr const char* kPipeline = "early-cse,instsimplify,simplifycfg,loop-mssa(licm)";
constexpr const char* kCleanup = "early-cse,dce";

/// Only its global options can take these passes out of LLVM's back end. No other library sees
/// them, since LLVM is linked privately.
void skip_slow_passes() {
  // `reduce_strength` replaces the first. The second gains nothing on a core that reorders.
  for (const char* name : {"disable-lsr", "disable-post-ra"}) {
    llvm::cl::Option* option = llvm::cl::getRegisteredOptions().lookup(name);
    require(option && !option->addOccurrence(0, name, "true"), "LLVM has no option ", name);
  }
}

struct StrengthReduction : llvm::PassInfoMixin<StrengthReduction> {
  static llvm::PreservedAnalyses run(llvm::Function& function,
                                     llvm::FunctionAnalysisManager& analyses) {
    reduce_strength(analyses.getResult<llvm::LoopAnalysis>(function));
    return llvm::PreservedAnalyses::allInSet<llvm::CFGAnalyses>();
  }
};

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
  llvm::FunctionPassManager passes;
  check(builder.parsePassPipeline(passes, kPipeline));
  passes.addPass(StrengthReduction());
  check(builder.parsePassPipeline(passes, kCleanup));
  llvm::createModuleToFunctionPassAdaptor(std::move(passes)).run(module, modules);
}

/// LLVM 19 turns `select(<1, 0, ...>, a / b, 0)` into a division of two such selects, which leaves
/// 0 / 0 in the other lanes. On x86 it also loads the half of a vector that `and(mask, <1, 1, 0,
/// 0>)` rules out. It can do neither, if the constant comes from memory.
void hide_constant_masks(llvm::Function& function) {
  for (llvm::Instruction& instruction : llvm::instructions(function)) {
    const unsigned opcode = instruction.getOpcode();
    if (opcode != llvm::Instruction::Select && opcode != llvm::Instruction::And) continue;
    for (llvm::Use& operand : instruction.operands()) {
      auto* mask = llvm::dyn_cast<llvm::Constant>(operand);
      if (!mask || !mask->getType()->isVectorTy() || !mask->getType()->isIntOrIntVectorTy(1))
        continue;
      llvm::IRBuilder<> entry(&*function.getEntryBlock().getFirstInsertionPt());
      auto* wide = llvm::cast<llvm::Constant>(
          entry.CreateSExt(mask, mask->getType()->getWithNewBitWidth(32)));
      auto* hidden = new llvm::GlobalVariable(*function.getParent(), wide->getType(), false,
                                              llvm::GlobalValue::PrivateLinkage, wide);
      operand.set(entry.CreateIsNeg(entry.CreateLoad(wide->getType(), hidden)));
    }
  }
}

/// A rough estimate of the time that LLVM takes for it.
int64_t effort_of(const Plan::ScheduledKernel& scheduled) {
  const auto& [kernel, schedule] = scheduled;
  const bool is_tiled = schedule.stores_by_block || schedule.transposed_axis >= 0;
  return (is_tiled ? 80 : 15) + std::ssize(kernel.exprs);
}

/// The numbers of each module's kernels. The modules shrink, so that the threads finish together.
std::vector<std::vector<size_t>> cut_into_modules(const Plan& plan, int threads) {
  std::vector<std::pair<int64_t, size_t>> efforts;
  int64_t left = 0;
  for (size_t k = 0; k < plan.kernels.size(); ++k)
    left += efforts.emplace_back(effort_of(plan.kernels[k]), k).first;
  std::ranges::sort(efforts, std::greater<>());
  std::vector<std::vector<size_t>> modules;
  int64_t room = 0;
  for (const auto& [effort, k] : efforts) {
    if (room <= 0) {
      modules.emplace_back();
      room = std::clamp(left / (2 * threads - 1), kLeastEffort, kMostEffort);
    }
    modules.back().push_back(k);
    room -= effort;
    left -= effort;
  }
  return modules;
}

std::unique_ptr<llvm::MemoryBuffer> compile_module(const Plan& plan,
                                                   std::span<const size_t> numbers,
                                                   llvm::TargetMachine& machine) {
  llvm::LLVMContext context;
  context.setDiscardValueNames(true);
  llvm::Module module("kernels", context);
  module.setDataLayout(machine.createDataLayout());
  module.setTargetTriple(machine.getTargetTriple().str());
  for (size_t k : numbers) {
    const auto& [kernel, schedule] = plan.kernels[k];
    llvm::Function* function =
        emit_kernel(module, kernel_symbol(k), kernel, schedule, machine.getTargetFeatureString());
    function->addFnAttr("prefer-vector-width", "512");
    std::string faults;
    llvm::raw_string_ostream stream(faults);
    if (llvm::verifyFunction(*function, &stream))
      throw InternalError(cat(faults, schedule.text(), kernel.text()));
  }
  optimize(module, machine);
  std::ranges::for_each(module, hide_constant_masks);
  return checked(orc::SimpleCompiler(machine)(module));
}

}  // namespace

std::string kernel_symbol(size_t kernel) { return cat("kernel_", kernel); }

std::vector<std::string> compile_objects(const Plan& plan, const Target& target,
                                         const orc::JITTargetMachineBuilder& description,
                                         const std::function<void(double)>& progress) {
  static std::once_flag is_configured;
  std::call_once(is_configured, skip_slow_passes);
  const std::vector<std::vector<size_t>> modules = cut_into_modules(plan, target.threads);
  std::vector<std::string> objects(modules.size());
  std::atomic<size_t> next = 0;
  auto work = [&](const std::function<void(double)>& report) {
    try {
      const auto machine = checked(orc::JITTargetMachineBuilder(description).createTargetMachine());
      for (size_t m = next++; m < objects.size(); m = next++) {
        objects[m] = compile_module(plan, modules[m], *machine)->getBuffer().str();
        if (report) report(static_cast<double>(m + 1) / static_cast<double>(objects.size()));
      }
    } catch (...) {
      next = objects.size();
      throw;
    }
  };
  const size_t threads = std::min(
      {static_cast<size_t>(target.threads), objects.size(), Topology::host().processors().size()});
  std::vector<std::future<void>> results;
  std::vector<std::jthread> helpers;
  std::vector<std::thread::native_handle_type> handles;
  // Each outlives `bind`, which must not name a thread that has ended.
  std::promise<void> are_bound;
  const std::shared_future<void> start = are_bound.get_future();
  for (size_t i = 1; i < threads; ++i) {
    std::packaged_task<void()> task([&work, start] {
      start.wait();
      work(nullptr);
    });
    results.push_back(task.get_future());
    handles.push_back(helpers.emplace_back(std::move(task)).native_handle());
  }
  Topology::host().bind(handles);
  are_bound.set_value();
  work(progress);
  for (auto& result : results) result.get();
  return objects;
}

}  // namespace tremula
