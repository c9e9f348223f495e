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

/// For damage that only a call shows.
void expect_intact(bool condition, const char* fault) {
  if (!condition) throw UserError(cat("The export is damaged (", fault, "). Export it again."));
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
  for (const Call& call : calls_) refuse_host_calls(*call.program, path);
  options.recompute = recompute_;
  // The last has the largest bounds, so it chooses the variables' layouts.
  for (auto call = calls_.rbegin(); call != calls_.rend(); ++call)
    call->executable = std::make_unique<Executable>(call->program, state_, options);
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
  require(other_members_.contains("call.json"), "it lacks its call");
  const auto described = nlohmann::json::parse(other_members_["call.json"]);
  version_ = reader.version();
  has_varying_sizes() ? describe_varying(described) : describe_fixed(described);
  describe_settings(described);
  find_variables();
}

void Export::add_call(const std::string& member, std::vector<Extent> ranges) {
  require(other_members_.contains(member), "it lacks its call");
  calls_.push_back({std::make_shared<Program>(parse(other_members_[member])), std::move(ranges)});
}

void Export::describe_fixed(const nlohmann::json& described) {
  add_call("call.txt");
  const Program& program = *calls_[0].program;
  const auto names = described.at("inputs").get<std::vector<std::string>>();
  require(names.size() == program.inputs.size(), "its inputs are not the program's");
  for (size_t i = 0; i < names.size(); ++i) inputs_.push_back({names[i], program.inputs[i]});

  const std::vector<Value>& results = program.main.results;
  auto result = results.begin();
  for (const auto& output : described.at("outputs")) {
    const std::string& constant = constants_.emplace_back(output.value("constant", ""));
    require(constant.empty() ? result != results.end() : stored_.contains(constant),
            "its outputs are not the program's");
    const Type& type = constant.empty() ? (*result++)->type : stored_[constant];
    outputs_.push_back({output.at("name").get<std::string>(), type});
  }
  require(result == results.end(), "its outputs are not the program's");
}

void Export::describe_varying(const nlohmann::json& described) {
  const auto& varying = described.at("varying");
  const auto& programs = varying.at("programs");
  sizes_ = InputSizes(varying);
  require(!programs.empty() && programs.size() <= other_members_.size(), "it lacks its call");
  for (size_t k = 0; k < programs.size(); ++k)
    add_call(cat("calls/", k, ".txt"), extents_in(programs.at(k)));

  const Program& first = *calls_[0].program;
  const auto names = described.at("inputs").get<std::vector<std::string>>();
  const auto& outputs = described.at("outputs");
  require(names.size() == sizes_.input_count() && names.size() < first.inputs.size() &&
              outputs.size() < first.main.results.size(),
          "its inputs and outputs are not the program's");
  for (size_t i = 0; i < names.size(); ++i)
    inputs_.push_back(with_axes(names[i], first.inputs[i].dtype, sizes_.axes_of(i)));
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs_.push_back(with_axes(outputs.at(i).at("name").get<std::string>(),
                                 first.main.results[i]->dtype(),
                                 extents_in(varying.at("outputs").at(i))));
  }
  for (const Call& call : calls_) check_interface(call);
  padded_inputs_.resize(inputs_.size());
}

void Export::check_interface(const Call& call) const {
  // The IR has no empty vectors.
  auto vector_of = [](int64_t count) { return Type{DType::I64, {std::max<int64_t>(count, 1)}}; };
  const std::vector<Type>& inputs = call.program->inputs;
  require(call.ranges.size() == sizes_.size_count() && inputs.size() == inputs_.size() + 1 &&
              inputs.back() == vector_of(std::ranges::count_if(call.ranges, &Extent::varies)),
          "its sizes are not the program's");
  for (size_t i = 0; i < inputs_.size(); ++i)
    require(inputs[i].dtype == inputs_[i].type.dtype, "its inputs are not the program's");

  const std::vector<Value>& results = call.program->main.results;
  int64_t axes = 0;
  for (const NamedType& output : outputs_) axes += output.type.rank();
  require(results.size() == outputs_.size() + 1 && results.back()->type == vector_of(axes),
          "its outputs are not the program's");
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Type& room = outputs_[i].type;
    require(results[i]->dtype() == room.dtype && results[i]->type.elements() <= room.elements(),
            "its outputs are not the program's");
  }
}

void Export::describe_settings(const nlohmann::json& described) {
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
  std::map<std::string, Type> declared = stored_;  // one that nothing uses may not be stored
  for (const Call& call : calls_) {
    for (const Variable& variable : call.program->variables) {
      const Type& type = declared.try_emplace(variable.name, variable.type).first->second;
      require(!variable.is_bound && type == variable.type, "the variable ", variable.name,
              " is not the program's");
    }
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

void Export::check_shapes(std::span<const Dims> shapes) const {
  if (has_varying_sizes()) sizes_.read(shapes, inputs_);
}

std::vector<Dims> Export::run(std::span<void* const> inputs, std::span<const Dims> shapes,
                              std::span<void* const> outputs, const Callbacks& callbacks) {
  if (has_varying_sizes()) return run_varying(inputs, shapes, outputs, callbacks);
  std::vector<void*> results;
  std::vector<Dims> result_shapes;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    result_shapes.push_back(outputs_[i].type.shape);
    if (constants_[i].empty()) {
      results.push_back(outputs[i]);
    } else {
      state_->read(constants_[i], outputs_[i].type, outputs[i]);
    }
  }
  calls_[0].executable->run(inputs, results, callbacks);
  return result_shapes;
}

std::vector<Dims> Export::run_varying(std::span<void* const> inputs, std::span<const Dims> shapes,
                                      std::span<void* const> outputs, const Callbacks& callbacks) {
  const Dims sizes = sizes_.read(shapes, inputs_);
  const auto call = std::ranges::find_if(calls_, [&](const Call& each) {
    return std::ranges::equal(each.ranges, sizes, &Extent::holds);
  });
  expect_intact(call != calls_.end(), "it has no program for these sizes");
  const Program& program = *call->program;

  std::vector<void*> given(inputs.begin(), inputs.end());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const size_t bytes = product(shapes[i]) * size_of(inputs_[i].type.dtype);
    const size_t room = program.inputs[i].bytes();
    expect_intact(bytes <= room, "its inputs are not the program's");
    if (bytes == room) continue;
    std::vector<std::byte>& padded = padded_inputs_[i];
    padded.resize(std::max(padded.size(), room));
    given[i] = std::memcpy(padded.data(), inputs[i], bytes);
  }
  Dims own_sizes;
  for (size_t k = 0; k < sizes.size(); ++k) {
    if (call->ranges[k].varies()) own_sizes.push_back(sizes[k]);
  }
  own_sizes.resize(program.inputs.back().elements());
  given.push_back(own_sizes.data());

  std::vector<void*> results(outputs.begin(), outputs.end());
  Dims extents(program.main.results.back()->type.elements());
  results.push_back(extents.data());
  call->executable->run(given, results, callbacks);

  std::vector<Dims> result_shapes;
  auto next = extents.begin();
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Dims& shape = result_shapes.emplace_back(next, next + outputs_[i].type.rank());
    next += outputs_[i].type.rank();
    expect_intact(std::ranges::equal(outputs_[i].axes, shape, &Extent::holds) &&
                      product(shape) <= program.main.results[i]->type.elements(),
                  "an output's shape is out of range");
  }
  return result_shapes;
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
  writer.finish(version_);
}

}  // namespace tremula
