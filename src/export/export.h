#pragma once

#include <filesystem>

#include "compiler/executable.h"
#include "export/safetensors.h"
#include "export/sizes.h"

namespace tremula {

/// An export's whole call, compiled over its variables. Callers take turns.
class Export {
 public:
  /// Throws UserError if the file is missing or damaged, or its call needs Python.
  explicit Export(const std::filesystem::path& path, CompileOptions options = {});
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;

  /// For a writer: throws UserError, with just the reason, if the file could not be read back.
  /// It skips the tensors' elements, and compiles nothing.
  static void check(const std::filesystem::path& path);

  const std::vector<NamedType>& inputs() const { return inputs_; }
  const std::vector<NamedType>& outputs() const { return outputs_; }
  const std::vector<NamedType>& variables() const { return variables_; }
  /// Throws UserError if there is none of this name.
  const NamedType& variable(const std::string& name) const;

  bool has_varying_sizes() const { return version_ == kVaryingSizesVersion; }
  /// Throws UserError unless a call may have inputs of these shapes.
  void check_shapes(std::span<const Dims> shapes) const;

  /// All data is dense and row-major, and has the element type that is described. Each output has
  /// room for its largest shape. Gives the outputs' shapes.
  std::vector<Dims> run(std::span<void* const> inputs, std::span<const Dims> shapes,
                        std::span<void* const> outputs, const Callbacks& callbacks = {});
  void read(const std::string& name, void* data) const;
  void write(const std::string& name, const void* data);

  /// The file as it was loaded, but with the variables' current values.
  void save(const std::filesystem::path& path) const;

 private:
  /// One number in a vector of the optimizer's settings.
  struct Setting {
    Variable vector;
    int64_t element = 0;
  };

  /// The call for some of the sizes. If those vary, the program's last input has the ones that vary
  /// in its ranges, and its last result has the extents of all outputs.
  struct Call {
    std::shared_ptr<const Program> program;
    std::vector<Extent> ranges;  // by size
    std::unique_ptr<Executable> executable;
  };

  Export() = default;

  void load(const std::filesystem::path& path, bool with_tensors);
  void add_call(const std::string& member, std::vector<Extent> ranges = {});
  void describe_fixed(const nlohmann::json& described);
  void describe_varying(const nlohmann::json& described);
  void check_interface(const Call& call) const;
  void describe_settings(const nlohmann::json& described);
  void find_variables();
  std::vector<Dims> run_varying(std::span<void* const> inputs, std::span<const Dims> shapes,
                                std::span<void* const> outputs, const Callbacks& callbacks);
  std::vector<double> values_of(const Variable& vector) const;
  std::string current_contents(const std::string& member) const;

  std::shared_ptr<State> state_ = std::make_shared<State>();
  int version_ = 0;
  std::vector<Call> calls_;  // the first that holds the sizes runs
  InputSizes sizes_;
  std::vector<std::vector<std::byte>> padded_inputs_;  // programs read up to their bounds
  std::map<std::string, TensorFile> tensor_files_;     // by member
  std::map<std::string, std::string> other_members_;   // kept, so that Python can resume
  std::map<std::string, Type> stored_;
  std::map<std::string, Setting> settings_;
  std::vector<NamedType> inputs_;
  std::vector<NamedType> outputs_;
  std::vector<NamedType> variables_;    // by name
  std::vector<std::string> constants_;  // for each output: the tensor that it is, or nothing
  bool recompute_ = false;
};

}  // namespace tremula
