#include "export/export.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "export/archive.h"
#include "ir/error.h"
#include "ir/text.h"

namespace tremula {
namespace {

void refuse_host_calls(const Program& program, const std::filesystem::path& path) {
  std::string calls;
  for (Value call : host_calls(program))
    calls += cat(calls.empty() ? "" : ", ", call->attrs.message, located(*call));
  if (calls.empty()) return;
  throw UserError(cat(path.string(), " calls Python for ", calls,
                      ". Use poptorch.load, or export a model that does without."));
}

}  // namespace

Export::Export(const std::filesystem::path& path, CompileOptions options) {
  auto damaged = [&](const std::exception& error) {
    return UserError(cat(path.string(), " is damaged, or is not an export from Tremula (",
                         error.what(), "). Export the model again."));
  };
  try {
    load(path, /*with_tensors=*/true);
  } catch (const InternalError& error) {
    throw damaged(error);
  } catch (const nlohmann::json::exception& error) {
    throw damaged(error);
  }
  refuse_host_calls(*program_, path);
  options.recompute = recompute_;
  executable_ = std::make_unique<Executable>(program_, state_, options);
}

void Export::check(const std::filesystem::path& path) {
  try {
    Export().load(path, /*with_tensors=*/false);
  } catch (const InternalError& error) {
    throw UserError(error.what());
  } catch (const nlohmann::json::exception& error) {
    throw UserError(error.what());
  }
}

void Export::load(const std::filesystem::path& path, bool with_tensors) {
  ArchiveReader reader(path);
  for (const auto& [member, checksum] : reader.checksums()) {
    if (!member.ends_with(".safetensors")) {
      other_members_[member] = reader.read(member);
      continue;
    }
    const std::string contents = with_tensors ? reader.read(member) : "";
    const TensorFile& file = tensor_files_.try_emplace(member, reader, member).first->second;
    for (const auto& [name, type, offset] : file.entries) {
      require(stored_.emplace(name, type).second, name, " is stored twice");
      if (with_tensors) state_->write({name, type}, &contents[offset]);
    }
  }
  require(other_members_.contains("call.txt") && other_members_.contains("call.json"),
          "it lacks its call");
  program_ = std::make_shared<Program>(parse(other_members_["call.txt"]));
  describe(other_members_["call.json"]);
  find_variables();
}

void Export::describe(const std::string& call) {
  const auto described = nlohmann::json::parse(call);
  const auto names = described.at("inputs").get<std::vector<std::string>>();
  require(names.size() == program_->inputs.size(), "its inputs are not the program's");
  for (size_t i = 0; i < names.size(); ++i) inputs_.push_back({names[i], program_->inputs[i]});

  const std::vector<Value>& results = program_->main.results;
  auto result = results.begin();
  for (const auto& output : described.at("outputs")) {
    const std::string& constant = constants_.emplace_back(output.value("constant", ""));
    require(constant.empty() ? result != results.end() : stored_.contains(constant),
            "its outputs are not the program's");
    const Type& type = constant.empty() ? (*result++)->type : stored_[constant];
    outputs_.push_back({output.at("name").get<std::string>(), type});
  }
  require(result == results.end(), "its outputs are not the program's");

  for (const auto& [name, setting] : described.at("settings").items()) {
    const auto vector = setting.at("variable").get<std::string>();
    const auto element = setting.at("element").get<int64_t>();
    require(stored_.contains(vector) && stored_[vector].dtype == DType::F64 && 0 <= element &&
                element < stored_[vector].elements() && !stored_.contains(name),
            "it lacks the setting ", name);
    settings_[name] = {{vector, stored_[vector]}, element};
  }
  recompute_ = described.at("recompute").get<bool>();
}

void Export::find_variables() {
  std::map<std::string, Type> shown = stored_;
  for (const Variable& variable : program_->variables) {
    const auto stored = stored_.find(variable.name);  // one that nothing uses may be absent
    require(!variable.is_bound && (stored == stored_.end() || stored->second == variable.type),
            "the variable ", variable.name, " is not the program's");
  }
  // Python takes other settings from its own optimizer, so a change to one would be lost.
  std::erase_if(shown, [](const auto& each) { return each.first.starts_with("hyper/"); });
  for (const std::string& constant : constants_) shown.erase(constant);
  for (const auto& [name, setting] : settings_) shown[name] = {DType::F64, {}};
  for (const auto& [name, type] : shown) variables_.push_back({name, type});
}

const NamedType& Export::variable(const std::string& name) const {
  const auto found = std::ranges::lower_bound(variables_, name, {}, &NamedType::name);
  if (found != variables_.end() && found->name == name) return *found;
  throw UserError(cat("The export has no variable '", name, "'. Its description lists them."));
}

void Export::run(std::span<void* const> inputs, std::span<void* const> outputs,
                 const Callbacks& callbacks) {
  std::vector<void*> results;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (constants_[i].empty()) {
      results.push_back(outputs[i]);
    } else {
      state_->read(constants_[i], outputs_[i].type, outputs[i]);
    }
  }
  executable_->run(inputs, results, callbacks);
}

std::vector<double> Export::values_of(const Variable& vector) const {
  std::vector<double> values(vector.type.elements());
  state_->read(vector.name, vector.type, values.data());
  return values;
}

void Export::read(const std::string& name, void* data) const {
  if (!settings_.contains(name)) return state_->read(name, variable(name).type, data);
  const auto& [vector, element] = settings_.at(name);
  std::memcpy(data, &values_of(vector)[element], sizeof(double));
}

void Export::write(const std::string& name, const void* data) {
  if (!settings_.contains(name)) return state_->write({name, variable(name).type}, data);
  const auto& [vector, element] = settings_.at(name);
  std::vector<double> values = values_of(vector);
  std::memcpy(&values[element], data, sizeof(double));
  state_->write(vector, values.data());
}

std::string Export::current_contents(const std::string& member) const {
  const TensorFile& file = tensor_files_.at(member);
  std::string contents = file.header;
  contents.resize(file.bytes);
  for (const auto& [name, type, offset] : file.entries) state_->read(name, type, &contents[offset]);
  return contents;
}

void Export::save(const std::filesystem::path& path) const {
  ArchiveWriter writer(path);
  for (const auto& [member, contents] : other_members_) writer.add(member, contents);
  for (const auto& [member, file] : tensor_files_)
    writer.add_lazily(member, [this, member] { return current_contents(member); });
  writer.finish();
}

}  // namespace tremula
