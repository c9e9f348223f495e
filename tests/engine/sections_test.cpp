// What waits for what, and who runs it.

#include <gtest/gtest.h>

#include <latch>

#include "runtime/section.h"
#include "runtime/traffic.h"
#include "support.h"

namespace tremula {
namespace {

const Target kEightCores{.vectors = Target::Vectors::Avx2, .threads = 8};

/// Scatters into one element, which no two threads can share.
Value serial_work(Builder& b) {
  const Type type{DType::I64, {50'000}};
  return b.scatter(b.input({DType::I64, {1}}), b.input(type), b.input(type), 0, Reducer::Replace);
}

std::vector<const Command*> commands_named(const Plan& plan, std::string_view name) {
  std::vector<const Command*> found;
  for_each_command(plan.commands, [&](const Command& command) {
    if (command.name.starts_with(name)) found.push_back(&command);
  });
  return found;
}

TEST(Sections, IndependentKernelsGetDifferentThreads) {
  Program program;
  Builder b(program);
  program.main.results = {b.apply(Fn::Add, {serial_work(b), serial_work(b)})};
  const Plan plan = make_plan(program, {.target = kEightCores});
  const auto scatters = commands_named(plan, "scatter");
  ASSERT_EQ(scatters.size(), 2);
  EXPECT_EQ(plan.commands[0].section_commands, plan.commands.size());
  EXPECT_NE(scatters[0]->sharing.first_thread, scatters[1]->sharing.first_thread) << plan.text();
  EXPECT_FALSE(scatters[1]->after >> scatters[0]->id & 1);
  check_against_interpreter(program, {.target = kEightCores});
}

TEST(Sections, ALightKernelStaysWithItsOperand) {
  Program program;
  Builder b(program);
  auto scatter_of = [&](Value updates) {
    return b.scatter(b.input({DType::I64, {1}}), b.input(updates->type), updates, 0,
                     Reducer::Replace);
  };
  const Type type{DType::I64, {6000}};
  Value made = b.scatter(b.input(type), b.input({DType::I64, {8}}), b.input({DType::I64, {8}}), 0,
                         Reducer::Replace);
  program.main.results = {scatter_of(made), b.apply(Fn::Neg, {made}), serial_work(b)};
  const Plan plan = make_plan(program, {.target = kEightCores});
  EXPECT_EQ(commands_named(plan, "copy i64[6000]").back()->sharing.first_thread,
            commands_named(plan, "scatter i64[6000]").at(0)->sharing.first_thread)
      << plan.text();
}

TEST(Traffic, CountsTheLinesThatChangeCores) {
  const Type type{DType::F32, {128, 256}};
  auto moved_bytes = [&](int threads, bool flips) {
    Program program;
    Builder b(program);
    Value made = b.apply(Fn::Exp, {b.input(type)});
    Value flipped = b.slice(made, {127, 0}, {-1, 1}, type.shape);
    program.main.results = {made, b.reduce(flips ? flipped : made, {1})};
    const Target target{
        .vectors = Target::Vectors::Avx2, .threads = threads, .min_shared_cycles = 0};
    double lines = 0;
    for (const auto& chunks : trace_traffic(make_plan(program, {.target = target}), 1 << 20, {})) {
      for (const Misses& misses : chunks) lines += misses.moved;
    }
    return lines * kLineBytes;
  };
  for (int threads : {2, 4, 8}) {
    EXPECT_EQ(moved_bytes(threads, false), 0);
    // Every row goes to another core, which gives it up at the next write.
    EXPECT_EQ(moved_bytes(threads, true), 2 * type.bytes());
  }
}

TEST(Sections, ManyCoresKeepAllSamplesInTiles) {
  Program program;
  Builder b(program);
  Value x = b.input({DType::F32, {400, 64, 96}});
  for (const char* name : {"first", "second"}) {
    Value weight = b.read(b.declare(name, {DType::F32, {96, 96}}, VariableRole::Model));
    x = b.contract(x, weight, {{{0}, {1}, {2}}, {{2}, {3}}, {{0}, {1}, {3}}}, x->shape());
  }
  program.main.results = {x};
  const Plan plan =
      make_plan(program, {.target = {.vectors = Target::Vectors::Avx512, .threads = 16}});
  for (const Command& command : plan.commands)
    EXPECT_FALSE(command.name.starts_with("contract")) << plan.text();
  EXPECT_EQ(commands_named(plan, "loop").at(0)->workers, 16);
}

TEST(Sections, ThreadsGrowWithTheWork) {
  auto threads = [](int64_t elements) {
    Program program;
    Builder b(program);
    program.main.results = {b.apply(Fn::Neg, {b.input({DType::F32, {elements}})})};
    return threads_of(make_plan(program, {.target = kEightCores}).commands);
  };
  EXPECT_EQ(threads(1000), 1);
  EXPECT_GT(threads(50'000), 1);
  EXPECT_LT(threads(50'000), 8);
  EXPECT_EQ(threads(1'000'000), 8);
}

std::vector<Command> random_section(std::mt19937& random, int threads) {
  std::vector<Command> commands(1 + random() % kMaxSectionCommands);
  for (size_t s = 0; s < commands.size(); ++s) {
    const int own = 1 + static_cast<int>(random() % threads);
    commands[s].id = static_cast<int64_t>(s);
    commands[s].sharing = {.chunks = own + static_cast<int64_t>(random() % 9),
                           .threads = own,
                           .first_thread = static_cast<int>(random() % (threads - own + 1))};
    for (size_t earlier = 0; earlier < s; ++earlier) {
      if (random() % 8 == 0) commands[s].after |= uint64_t{1} << earlier | commands[earlier].after;
    }
  }
  return commands;
}

/// The counts are plain, so ThreadSanitizer checks the order too.
void expect_each_chunk_once_in_order(Section& section, const std::vector<Command>& commands,
                                     Pool& pool) {
  std::vector<std::vector<int>> runs;
  runs.reserve(commands.size());
  for (const Command& command : commands) runs.emplace_back(command.sharing.chunks);
  auto has_ended = [](const std::vector<int>& chunks) {
    return std::ranges::count(chunks, 1) == std::ssize(chunks);
  };
  section.run(pool, [&](const Command& command, int64_t chunk, int) {
    for (int64_t earlier = 0; earlier < command.id; ++earlier)
      EXPECT_TRUE(!(command.after >> earlier & 1) || has_ended(runs[earlier]));
    ++runs[command.id][chunk];
    return true;
  });
  EXPECT_TRUE(std::ranges::all_of(runs, has_ended));
}

TEST(Sections, RunEachChunkOnceAfterWhatItWaitsFor) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const std::vector<Command> commands = random_section(random, 2 + trial % 7);
    Section section(commands);
    expect_each_chunk_once_in_order(section, commands, Pool::instance());
    const auto last = static_cast<int64_t>(random() % commands.size());
    section.run(Pool::instance(),
                [&](const Command& command, int64_t, int) { return command.id != last; });
    expect_each_chunk_once_in_order(section, commands, Pool::instance());
    // While another caller has the workers.
    Pool::instance().run(1, [&](int) {
      std::jthread([&] { expect_each_chunk_once_in_order(section, commands, Pool::instance()); });
    });
  }
}

TEST(Sections, OthersTakeOverFromASlowThread) {
  const std::vector<Command> commands = {{.sharing = {.chunks = 8, .threads = 2}}};
  std::latch others(7);
  std::vector<int> takers(8, -1);
  Section(commands).run(Pool::instance(), [&](const Command&, int64_t chunk, int thread) {
    takers[chunk] = thread;
    chunk == 0 ? others.wait() : others.count_down();
    return true;
  });
  EXPECT_NE(takers[1], takers[0]);
}

TEST(SplitReductions, EqualTheInterpreterAtAnyLength) {
  for (const int threads : {2, 7, 64}) {
    for (const int64_t length : {4096, 20'011}) {
      Program program;
      Builder b(program);
      auto input = [&](Dims shape) { return b.input({DType::F32, std::move(shape)}); };
      Value x = input({length, 3});
      Value indices = b.input({DType::I64, x->shape()});
      program.main.results = {
          b.reduce(x, {0, 1}),
          b.reduce(x, {0}, Reducer::Max),
          b.reduce(input({3, 2, length / 4}), {0, 2}),
          b.contract(x, input({length, 2}), {{{0}, {1}}, {{0}, {2}}, {{1}, {2}}}, {3, 2}),
          b.scatter(input({4, 3}), indices, x, 0, Reducer::Sum),
          b.scatter(input({4, 3}), indices, x, 0, Reducer::Min)};
      const CompileOptions options{
          .target = {.l2_bytes = 8 << 10, .threads = threads, .min_shared_cycles = 100}};
      EXPECT_GE(count_nodes(optimize(program, options), Op::Reduce), 9) << threads;
      check_against_interpreter(program, options);
    }
  }
}

}  // namespace
}  // namespace tremula
