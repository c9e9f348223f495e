#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "target/float_mode.h"

namespace tremula {

/// The threads of an OpenMP runtime that some framework has loaded.
struct OpenMpTeam {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;  // GOMP_parallel
  int (*thread_number)() = nullptr;                                        // omp_get_thread_num
  int threads = 1;
};

/// The process's worker threads. They spin briefly after a job and then sleep.
class Pool {
 public:
  /// Pool 0 serves whole programs; the others serve one group of cores each, in a staged loop.
  /// A forked child gets new ones.
  static Pool& instance(int number = 0);

  /// Calls `body`, for which the team's threads are pool 0. They spin for milliseconds after the
  /// framework's last operator, so threads of our own would have to fight them for the cores.
  static void borrowing(const OpenMpTeam& team, int threads, const std::function<void()>& body);

  /// Calls `job(share)` for each share from 0 to `shares` - 1, and returns when all are done.
  ///
  /// Share i is offered to the same thread each time, whose cache holds its data. The caller takes
  /// share 0 and then any that are still unclaimed, so a sleeping or descheduled worker delays
  /// nothing. If another caller has the workers, this one does all its shares alone.
  template <class Job>
  void run(int shares, const Job& job) {
    if (try_run(shares, job)) return;
    for (int share = 0; share < shares; ++share) job(share);
  }

  /// For shares that wait for each other. False if another caller has the workers.
  template <class Job>
  bool try_run(int shares, const Job& job) {
    return try_run(
        shares, [](const void* context, int share) { (*static_cast<const Job*>(context))(share); },
        &job);
  }

 private:
  using Function = void (*)(const void* context, int share);
  enum Status : uint8_t { Idle, Offered, Claimed, Asleep, Dismissed };

  /// One cache line, so that an offer and its answer each cost one transfer.
  struct alignas(64) Mailbox {
    std::atomic<int> status = Idle;
    Function function = nullptr;
    const void* context = nullptr;
    FloatMode mode = 0;  // the caller's, so that a result does not depend on who takes the share
  };

  bool try_run(int shares, Function function, const void* context);
  void grow(int shares);
  static void serve(Mailbox& mailbox, int share);
  static bool claim(Mailbox& mailbox, int share);

  bool is_borrowed_ = false;
  std::mutex in_use_;
  std::deque<Mailbox> mailboxes_;  // for shares 1, 2, ...
  std::vector<std::thread::native_handle_type> workers_;
};

/// Busy waiting. After a while it yields now and then, in case the awaited thread needs this core.
class Spinner {
 public:
  /// One beat. Gives roughly how long it has been waiting.
  std::chrono::nanoseconds spin();

 private:
  int64_t spins_ = 0;
  std::chrono::steady_clock::time_point start_;
  std::chrono::nanoseconds waited_{};
};

/// Spins briefly and then sleeps, until `events` is no longer `seen` and has been notified.
void wait_for_change(const std::atomic<int>& events, int seen);

}  // namespace tremula
