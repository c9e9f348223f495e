// A program that runs on a framework's threads.

#include <gtest/gtest.h>

#include <cstring>
#include <thread>
#include <utility>

#include "support.h"

namespace tremula {
namespace {

thread_local int member_number = 0;
bool is_in_region = false;
int regions_entered = 0;

void run_region(void (*work)(void*), void* context, unsigned threads, unsigned) {
  ++regions_entered;
  is_in_region = true;
  {
    std::vector<std::jthread> others;
    for (int number = 1; std::cmp_less(number, threads); ++number) {
      others.emplace_back([=] {
        member_number = number;
        work(context);
      });
    }
    work(context);
  }
  is_in_region = false;
}

TEST(Borrowing, TheTeamIsGivenBackForEachHostCallInALoop) {
  const Type type{DType::F32, {1 << 20}};
  Program program;
  Builder b(program);
  program.main.results = b.loop(3, {b.input(type)}, {}, [&](Value, const Values& carried) {
    Value doubled = b.apply(Fn::Add, {carried[0], carried[0]});
    Value copy = b.add_with_results(Op::HostCall, {doubled}, {.results = {type}})[0];
    return Values{b.apply(Fn::Neg, {copy})};
  });
  CompileOptions options;
  options.target.threads = 2;
  Executable executable(borrowed(program), std::make_shared<State>(), options);

  int host_calls = 0;
  auto host = [&](int64_t, std::span<void* const> operands, std::span<void*> results) {
    EXPECT_FALSE(is_in_region);
    ++host_calls;
    std::memcpy(results[0], operands[0], type.bytes());
  };
  const OpenMpTeam team{run_region, [] { return member_number; }, 2};
  const Tensor ones = tensor_of(type.dtype, std::vector(type.elements(), 1.0));
  const Tensors results = call(executable, {ones}, {.host = host, .team = team});
  EXPECT_EQ(elements_of(results[0]), std::vector(type.elements(), -8.0));
  EXPECT_EQ(host_calls, 3);
  EXPECT_GE(regions_entered, 6);  // before and after each call
}

}  // namespace
}  // namespace tremula
