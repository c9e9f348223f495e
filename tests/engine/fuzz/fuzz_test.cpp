// Quick slices by default. FUZZ_CASES=first:end runs others; scripts/fuzz runs many.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <tremula.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <ranges>

#include "../support.h"
#include "codegen/cache_entry.h"
#include "exact_sizes.h"
#include "export/archive.h"
#include "ir/ops.h"
#include "ir/text.h"
#include "random_bounds.h"
#include "random_options.h"
#include "random_program.h"
#include "shrink.h"

namespace tremula {
namespace {

constexpr unsigned kQuickPrograms = 300;
constexpr unsigned kSecondsPerCase = 60;

auto cases(unsigned quick) {
  unsigned first = 0;
  unsigned end = quick;
  char colon = 0;
  if (const char* asked = std::getenv("FUZZ_CASES"))
    std::istringstream(asked) >> first >> colon >> end;
  return std::views::iota(first, end);
}

/// In a child process, so that a crash or a hang is a failure like any other.
bool fails_in_child(const std::function<void()>& test, bool quietly = false) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(kSecondsPerCase);
    if (quietly) close(STDERR_FILENO);
    try {
      test();
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status) && !quietly) std::cerr << strsignal(WTERMSIG(status)) << '\n';
  return status != 0;
}

bool fails(const Program& program, const CompileOptions& options, bool quietly = true) {
  return fails_in_child([&] { check_against_interpreter(program, options); }, quietly);
}

std::pair<CompileOptions, Program> random_case(unsigned seed) {
  Choices choices(seed);
  CompileOptions options = random_options(choices);
  if (seed % 2) options.cache_directory = cache_directory();
  return {std::move(options), random_program(choices)};
}

void check_random_cases() {
  for (unsigned seed : cases(kQuickPrograms)) {
    alarm(kSecondsPerCase);
    const auto [options, program] = random_case(seed);
    check_against_interpreter(program, options);
  }
}

TEST(Fuzz, CompiledProgramsEqualInterpretedOnes) {
  // One child for all, since an emulator translates LLVM anew in each.
  if (!fails_in_child(check_random_cases)) return;
  ADD_FAILURE() << "a case fails, so each now runs alone";
  for (unsigned seed : cases(kQuickPrograms)) {
    auto [options, program] = random_case(seed);
    if (!fails(program, options, false)) continue;
    program = shrunk(std::move(program), [&](const Program& p) { return fails(p, options); });
    ADD_FAILURE() << "case " << seed << ", shrunk, for a file in found/:\n"
                  << to_text(options) << '\n'
                  << to_text(program);
    fails(program, options, false);
  }
}

TEST(Fuzz, PaddingNeverShows) {
  for (unsigned seed : cases(300)) {
    Choices choices(seed);
    const Program program =
        with_random_bounds(random_program(choices, Palette::Tiny), choices, false);
    EXPECT_NO_THROW(check_against_exact_sizes(parse(to_text(program)))) << "case " << seed;
  }
}

TEST(Fuzz, PaddingNeverShowsInCompiledCode) {
  for (unsigned seed : cases(30)) {
    Choices choices(seed);
    const CompileOptions options = random_options(choices);
    const Program program = with_random_bounds(random_program(choices), choices, true);
    EXPECT_NO_THROW(check_against_exact_sizes(program)) << "case " << seed;
    EXPECT_NO_THROW(check_against_interpreter(program, options)) << "case " << seed;
  }
}

namespace fs = std::filesystem;
using Found = testing::TestWithParam<fs::path>;

TEST_P(Found, EqualsTheInterpreter) {
  std::ifstream file(GetParam());
  std::string options;
  std::getline(file, options);
  check_against_interpreter(parse(cat(file.rdbuf())), parse_options(options));
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Found,
                         testing::ValuesIn(std::vector<fs::path>(
                             fs::directory_iterator(fs::path(__FILE__).replace_filename("found")),
                             {})),
                         [](const auto& file) { return file.param.stem().string(); });

TEST(Fuzz, AFailureShrinksToAFewLines) {
  auto sorts = [](const Program& program) { return count_nodes(program, Op::ArgSort) > 0; };
  for (unsigned seed = 0; seed < 50; ++seed) {
    if (!sorts(random_program(seed))) continue;
    const std::string text = to_text(shrunk(random_program(seed), sorts));
    EXPECT_LE(std::ranges::count(text, '\n'), 16) << text;
  }
}

std::string damaged(std::string text, Choices& choices) {
  auto place = [&] { return static_cast<size_t>(choices.between(0, std::ssize(text))); };
  auto word_at = [&](size_t at, const char* letters) {
    const size_t start = std::min(text.find_first_of(letters, at), text.size());
    return std::pair(start, text.find_first_not_of(letters, start) - start);
  };
  for (int64_t edits = choices.between(1, 3); edits > 0; --edits) {
    const int64_t kind = choices.between(0, 9);
    const size_t at = place();
    const auto [start, length] =
        word_at(at, kind < 5 ? "-0123456789" : "abcdefghijklmnopqrstuvwxyz_");
    if (kind < 5) {
      text.replace(start, length,
                   choices.among({"0", "1", "2", "3", "5", "-1", "64", "4294967296", "nan",
                                  "9223372036854775807", "-9223372036854775808"}));
    } else if (kind < 7) {
      const auto [other, size] = word_at(place(), "abcdefghijklmnopqrstuvwxyz_");
      text.replace(start, length, text.substr(other, size));
    } else if (kind == 7) {
      text.insert(std::min(text.find('\n', at), text.size()),
                  choices.among({" workers=2", " minor=0", " in_flight=2", " axes=[9]", " id=1",
                                 " reducer=argmax", " ipu=99999", " {yield ()}", " limit=1"}));
    } else {
      text.replace(at, choices.between(0, 30), kind == 8 ? text.substr(place(), 40) : "");
    }
  }
  return text;
}

/// Too much for the interpreter, in a quick test.
bool is_large(const Program& program) {
  bool large = false;
  for (const Type& type : program.inputs) large |= type.elements() > 50'000;
  for (const Variable& variable : program.variables) large |= variable.type.elements() > 50'000;
  walk(program.main, [&](Value node) {
    large |= node->type.elements() > 50'000 || (node->body && node->attrs.limit > 64);
    for (const Type& type : node->attrs.results) large |= type.elements() > 50'000;
  });
  return large;
}

TEST(Fuzz, DamagedTextIsRefusedOrRuns) {
  for (unsigned seed : cases(60)) {
    Choices choices(seed);
    const std::string whole = to_text(random_program(choices));
    for (int attempt = 0; attempt < 20; ++attempt) {
      const std::string text = damaged(whole, choices);
      auto refused_or_runs = [&] {
        std::optional<Program> program;
        try {
          program = parse(text);
        } catch (const InternalError&) {
          return;
        } catch (const UserError&) {
          return;
        }
        require(to_text(parse(to_text(*program))) == to_text(*program), "it does not read back");
        // The damage may have made its sums inexact.
        if (!is_large(*program)) check_against_interpreter(*program, {}, kAnyValues);
      };
      EXPECT_FALSE(fails_in_child(refused_or_runs)) << "case " << seed << '\n' << text;
    }
  }
}

/// Writes the export with one member damaged, under a checksum that fits it, or damages its bytes.
void write_damaged(const fs::path& whole, const fs::path& path, Choices& choices) {
  if (choices.one_in(3)) {
    const std::string bytes = cat(std::ifstream(whole, std::ios::binary).rdbuf());
    std::string changed = damaged(bytes, choices);
    changed[choices.between(0, std::ssize(changed) - 1)] =
        static_cast<char>(choices.between(0, 255));
    std::ofstream(path, std::ios::binary) << changed;
    return;
  }
  ArchiveReader reader(whole);
  ArchiveWriter writer(path);
  int64_t victim = choices.between(0, std::ssize(reader.checksums()) - 1);
  for (const auto& [member, checksum] : reader.checksums()) {
    const std::string contents = reader.read(member);
    writer.add(member, victim-- == 0 ? damaged(contents, choices) : contents);
  }
  writer.finish();
}

TEST(Fuzz, DamagedExportsAreRefusedOrLoad) {
  const fs::path whole = fs::path(__FILE__).parent_path() / "../../python/data/version_2.tremula";
  const fs::path path = cat(testing::TempDir(), "damaged", getpid());
  for (unsigned seed : cases(60)) {
    auto refused_or_loads = [&] {
      Choices choices(seed);
      for (int attempt = 0; attempt < 5; ++attempt) {
        write_damaged(whole, path, choices);
        tremula_model* model = nullptr;
        const tremula_status status = tremula_load(path.c_str(), &model);
        require(status == TREMULA_OK || status == TREMULA_USER_ERROR, tremula_last_error());
        require(!model || tremula_save(model, path.c_str()) == TREMULA_OK, tremula_last_error());
        tremula_free(model);
      }
    };
    EXPECT_FALSE(fails_in_child(refused_or_loads)) << "case " << seed;
  }
  fs::remove(path);
}

// For tests/python/xla/test_stablehlo.py, which runs it by name.
TEST(Fuzz, DISABLED_PrintRandomPrograms) {
  for (unsigned seed : cases(100)) {
    Choices choices(seed);
    Program program = random_program(choices, Palette::Portable);
    if (seed % 8 == 7) program = with_random_bounds(program, choices, true);
    std::cout << "<program>" << to_text(program) << "</program>";
  }
}

}  // namespace
}  // namespace tremula
