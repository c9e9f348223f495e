#include "codegen/machine_code.h"

#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/TargetParser/Host.h>

#include <bit>

#include "codegen/arithmetic.h"
#include "codegen/cache_entry.h"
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
    machine.setCPU("x86-64-v3").setFeatures("+avx2");
  }
  if (target.vectors == Target::Vectors::Portable && llvm::sys::getHostCPUFeatures().lookup("avx2"))
    machine.setCPU("x86-64-v2").setFeatures("");
  // Only the sums of products ask for fused multiply-adds, so a repeated expression repeats
  // exactly.
  machine.getOptions().AllowFPOpFusion = llvm::FPOpFusion::Standard;
  machine.setRelocationModel(llvm::Reloc::PIC_).setCodeModel(llvm::CodeModel::Small);
  return machine;
}

// LLVM calls these on x86 without F16C. A half travels in the low bits of a float's register.
float extend_half(float half) {
  const auto bits = static_cast<uint16_t>(std::bit_cast<uint32_t>(half));
  return static_cast<float>(load_scalar(&bits, DType::F16).real);
}

float truncate_to_half(float single) {
  uint16_t bits = 0;
  store_scalar(&bits, DType::F16, Scalar::of(single, DType::F16));
  return std::bit_cast<float>(uint32_t{bits});
}

void define_references(orc::LLJIT& jit) {
  orc::SymbolMap symbols;
  auto define = [&](const std::string& name, auto* function) {
    symbols[jit.mangleAndIntern(name)] = {orc::ExecutorAddr::fromPtr(function),
                                          llvm::JITSymbolFlags::Exported};
  };
  for (int number = 0; number < kFnCount; ++number) {
    const auto fn = static_cast<Fn>(number);
    if (definition(fn).real) define(reference_symbol(fn), definition(fn).real);
  }
  define("__extendhfsf2", extend_half);
  define("__truncsfhf2", truncate_to_half);
  check(jit.getMainJITDylib().define(orc::absoluteSymbols(std::move(symbols))));
}

struct Session {
  std::unique_ptr<orc::LLJIT> jit;
  std::vector<KernelCode> kernels;
};

std::shared_ptr<Session> load(const std::vector<std::string>& objects, size_t kernel_count,
                              const orc::JITTargetMachineBuilder& description) {
  auto loaded = std::make_shared<Session>(checked(orc::LLJITBuilder()
                                                      .setJITTargetMachineBuilder(description)
                                                      .setPlatformSetUp(orc::setUpInactivePlatform)
                                                      .create()));
  orc::LLJIT& session = *loaded->jit;
  define_references(session);
  for (const std::string& object : objects)
    check(session.addObjectFile(llvm::MemoryBuffer::getMemBufferCopy(object)));
  for (size_t k = 0; k < kernel_count; ++k)
    loaded->kernels.push_back(checked(session.lookup(kernel_symbol(k))).toPtr<KernelCode>());
  return loaded;
}

}  // namespace

MachineCode::MachineCode(const Plan& plan, const Target& target, const std::string& cache_directory,
                         KernelLibrary* library, const Progress& progress) {
  const orc::JITTargetMachineBuilder description = describe(target);
  KernelLibrary own;
  auto& known = (library ? *library : own).kernels;
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  Plan missing;
  std::vector<std::string> keys;  // of the missing ones
  for (const Plan::ScheduledKernel& wanted : plan.kernels) {
    std::string key = cat(description.getCPU(), ' ', wanted.schedule.text(), wanted.kernel.text());
    if (kernels_.emplace_back(known[key].lock())) continue;
    missing.kernels.push_back(wanted);
    keys.push_back(std::move(key));
  }
  if (keys.empty()) return;

  const std::string features = description.getFeatures().getString();
  std::vector<std::string_view> key(keys.begin(), keys.end());
  key.push_back(features);
  const CacheEntry entry(cache_directory, "kernels", key);
  auto found = entry.load();
  const std::vector<std::string> objects =
      found ? std::move(*found) : compile_objects(missing, target, description, progress);
  if (!found) entry.store(objects);
  const std::shared_ptr<Session> loaded = load(objects, keys.size(), description);
  size_t next = 0;
  for (LoadedKernel& kernel : kernels_) {
    if (kernel) continue;
    known[keys[next]] = kernel = LoadedKernel(loaded, &loaded->kernels[next]);
    ++next;
  }
}

std::vector<KernelCode> MachineCode::kernels() const {
  std::vector<KernelCode> code;
  code.reserve(kernels_.size());
  for (const LoadedKernel& kernel : kernels_) code.push_back(*kernel);
  return code;
}

}  // namespace tremula
