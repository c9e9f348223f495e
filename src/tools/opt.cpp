// tremula-opt STAGE FILE runs one stage of the compiler on a program's text, as TREMULA_DUMP writes
// it. It prints the result, and to the error stream the reasons for its decisions.

#include <algorithm>
#include <fstream>
#include <iostream>

#include "compiler/pipeline.h"
#include "ir/remarks.h"
#include "ir/text.h"

namespace tremula {
namespace {

int print_usage() {
  std::cerr << "Usage: tremula-opt STAGE FILE\nThe stage is one of the passes";
  for (const Pass& pass : all_passes()) std::cerr << ' ' << pass.name;
  std::cerr << ",\nor `plan` for all of them and the planner.\n";
  return 2;
}

int run(std::string_view stage, const char* path) {
  const auto pass = std::ranges::find(all_passes(), stage, &Pass::name);
  if (pass == all_passes().end() && stage != "plan") return print_usage();
  const std::ifstream file(path);
  if (!file) throw UserError(cat("Cannot read ", path, "."));
  const Program program = parse(cat(file.rdbuf()));
  Remarks remarks;
  if (stage == "plan") {
    std::cout << make_plan(program, {}).text();
  } else {
    const std::optional<Program> result = pass->run(program, {});
    std::cout << to_text(result ? *result : program);
  }
  std::cerr << remarks.take();
  return 0;
}

}  // namespace
}  // namespace tremula

int main(int count, char** arguments) try {
  return count == 3 ? tremula::run(arguments[1], arguments[2]) : tremula::print_usage();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
