#include "runtime/pool.h"

#include <pthread.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "plan/plan.h"
#include "target/topology.h"

namespace tremula {
namespace {

// Longer than the gap between kernels, or between calls from a Python loop.
constexpr auto kSpinTime = std::chrono::microseconds(300);
// Yielding may cost a whole time slice, so it waits for longer than balanced shares differ.
constexpr auto kTimeBeforeYielding = std::chrono::microseconds(20);
constexpr int kSpinsPerReading = 16;  // of the clock
constexpr int kSpinsPerYield = 256;

thread_local Pool* borrowed_pool = nullptr;

void block_signals() {
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

}  // namespace

std::chrono::nanoseconds Spinner::spin() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does not wait
#endif
  if (++spins_ % kSpinsPerReading != 0) return waited_;
  const auto now = std::chrono::steady_clock::now();
  if (spins_ == kSpinsPerReading) start_ = now;
  waited_ = now - start_;
  if (waited_ > kTimeBeforeYielding && spins_ % kSpinsPerYield == 0) std::this_thread::yield();
  return waited_;
}

void wait_for_change(const std::atomic<int>& events, int seen) {
  for (Spinner spinner; events == seen;) {
    if (spinner.spin() > kSpinTime) events.wait(seen);
  }
}

Pool& Pool::instance(int number) {
  if (number == 0 && borrowed_pool) return *borrowed_pool;
  // Never destroyed, since their threads outlive main. After a fork, the old ones have no threads.
  static Pool* pools = [] {
    pthread_atfork(nullptr, nullptr, [] { pools = new Pool[kMaxGroups + 1]; });
    return new Pool[kMaxGroups + 1];
  }();
  return pools[number];
}

bool Pool::claim(Mailbox& mailbox, int share) {
  int expected = Offered;
  if (mailbox.status.load(std::memory_order_relaxed) != Offered ||
      !mailbox.status.compare_exchange_strong(expected, Claimed, std::memory_order_acquire)) {
    return false;
  }
  const FloatMode own = float_mode();
  if (own != mailbox.mode) set_float_mode(mailbox.mode);
  mailbox.function(mailbox.context, share);
  if (own != mailbox.mode) set_float_mode(own);
  mailbox.status.store(Idle, std::memory_order_release);
  return true;
}

void Pool::serve(Mailbox& mailbox, int share) {
  for (;;) {
    for (Spinner spinner; !claim(mailbox, share);) {
      if (mailbox.status.load(std::memory_order_relaxed) == Dismissed) return;
      if (spinner.spin() < kSpinTime) continue;
      int expected = Idle;
      if (!mailbox.status.compare_exchange_strong(expected, Asleep)) continue;
      mailbox.status.wait(Asleep);
      break;
    }
  }
}

void Pool::borrowing(const OpenMpTeam& team, int threads, const std::function<void()>& body) {
  if (borrowed_pool) return body();
  thread_local Pool kept;
  Pool& pool = kept;  // the caller's, also for the other threads
  pool.is_borrowed_ = true;
  std::vector<Mailbox*> served;  // a deque cannot be indexed while it grows
  for (int share = 1; share < threads; ++share) {
    if (std::ssize(pool.mailboxes_) < share) pool.mailboxes_.emplace_back();
    served.push_back(&pool.mailboxes_[share - 1]);
    served.back()->status = Idle;
  }
  std::exception_ptr failure;
  auto member = [&] {
    const int share = team.thread_number();
    if (share >= threads) return;
    if (share > 0) return serve(*served[share - 1], share);
    borrowed_pool = &pool;
    try {
      body();
    } catch (...) {
      failure = std::current_exception();
    }
    borrowed_pool = nullptr;
    for (Mailbox* mailbox : served) {
      if (mailbox->status.exchange(Dismissed) == Asleep) mailbox->status.notify_one();
    }
  };
  // The whole team, since a smaller one would make OpenMP end the other threads.
  team.parallel([](void* work) { (*static_cast<decltype(member)*>(work))(); }, &member,
                team.threads, 0);
  if (failure) std::rethrow_exception(failure);
}

void Pool::grow(int shares) {
  while (std::ssize(mailboxes_) < shares - 1) {
    Mailbox& mailbox = mailboxes_.emplace_back();
    if (is_borrowed_) continue;  // the caller takes a share that no thread serves
    std::thread worker([&mailbox, share = static_cast<int>(mailboxes_.size())] {
      block_signals();
      serve(mailbox, share);
    });
    workers_.push_back(worker.native_handle());
    worker.detach();
  }
  Topology::host().bind(workers_);
}

bool Pool::try_run(int shares, Function function, const void* context) {
  const std::unique_lock lock(in_use_, std::try_to_lock);
  if (!lock) return false;
  if (std::ssize(mailboxes_) < shares - 1) grow(shares);
  const FloatMode mode = shares > 1 ? float_mode() : 0;
  for (int share = 1; share < shares; ++share) {
    Mailbox& mailbox = mailboxes_[share - 1];
    mailbox.function = function;
    mailbox.context = context;
    mailbox.mode = mode;
    if (mailbox.status.exchange(Offered) == Asleep) mailbox.status.notify_one();
  }
  function(context, 0);
  for (int share = 1; share < shares; ++share) claim(mailboxes_[share - 1], share);
  for (int share = 1; share < shares; ++share) {
    for (Spinner spinner; mailboxes_[share - 1].status.load(std::memory_order_acquire) == Claimed;)
      spinner.spin();
  }
  return true;
}

}  // namespace tremula
