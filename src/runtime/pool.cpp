#include "runtime/pool.h"

#include <pthread.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "plan/plan.h"

namespace tremula {
namespace {

// Longer than the gap between kernels, or between calls from a Python loop.
constexpr auto kSpinTime = std::chrono::microseconds(300);
constexpr int kSpinsPerYield = 256;

thread_local Pool* borrowed_pool = nullptr;

void block_signals() {
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

/// One beat of waiting. Now and then it yields, in case the awaited thread needs this core.
bool relax(int& spins) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  if (++spins % kSpinsPerYield != 0) return false;
  std::this_thread::yield();
  return true;
}

}  // namespace

void wait_for_change(const std::atomic<int>& events, int seen) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 0; events == seen;) {
    if (relax(spins) && std::chrono::steady_clock::now() > deadline) events.wait(seen);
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
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 0; !claim(mailbox, share);) {
      if (mailbox.status.load(std::memory_order_relaxed) == Dismissed) return;
      if (!relax(spins) || std::chrono::steady_clock::now() < deadline) continue;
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

bool Pool::try_run(int shares, Function function, const void* context) {
  const std::unique_lock lock(in_use_, std::try_to_lock);
  if (!lock) return false;
  while (std::ssize(mailboxes_) < shares - 1) {
    Mailbox& mailbox = mailboxes_.emplace_back();
    if (is_borrowed_) continue;  // the caller takes a share that no thread serves
    std::thread([&mailbox, share = static_cast<int>(mailboxes_.size())] {
      block_signals();
      serve(mailbox, share);
    }).detach();
  }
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
    for (int spins = 0; mailboxes_[share - 1].status.load(std::memory_order_acquire) == Claimed;)
      relax(spins);
  }
  return true;
}

}  // namespace tremula
