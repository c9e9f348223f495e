#include "runtime/runner.h"

#include <algorithm>
#include <cstring>
#include <ranges>
#include <utility>

#include "runtime/pipeline.h"

namespace tremula {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(200);

void* thread_scratch() {
  thread_local const Memory scratch(kScratchBytes);
  return scratch.data();
}

}  // namespace

Runner::Runner(const Plan& plan, std::vector<KernelCode> code, State& state)
    : plan_(plan), code_(std::move(code)), state_(state) {
  for (int worker = 0; worker < plan.private_copies; ++worker) {
    views_.push_back(
        {std::vector<void*>(plan.buffers.size()), Memory(round_up(plan.counters * 8, 64))});
  }
  if (plan.streamed_bytes)
    streamed_arena_ = Memory::streamed(plan.streamed_bytes, state.streaming().directory);
  std::vector<size_t> places;
  for (const Variable& variable : plan.variables) {
    places.push_back(bound_count_);
    bound_count_ += variable.is_bound;
  }
  for (size_t b = 0; b < plan.buffers.size(); ++b) {
    const Buffer& buffer = plan.buffers[b];
    switch (buffer.kind) {
      case Buffer::Kind::Streamed: set_address(b, streamed_arena_.data() + buffer.offset); break;
      case Buffer::Kind::Constant:
        set_address(b, const_cast<std::byte*>(buffer.constant->data()));
        break;
      case Buffer::Kind::Input:
      case Buffer::Kind::Output: arguments_.push_back(b); break;
      case Buffer::Kind::Variable:
        if (plan.variables[buffer.number].is_bound) bound_.emplace_back(b, places[buffer.number]);
        break;
      case Buffer::Kind::Derived:
        set_address(b, derived_.emplace_back(state.derived(buffer.recipe, buffer.bytes()))->data());
        break;
      case Buffer::Kind::Temporary:
      case Buffer::Kind::Private: break;
    }
  }
  find_versions();
  stretches_.resize(plan.command_count);
  find_stretches(std::span(plan.commands).first(plan.prologue_commands));
  find_stretches(std::span(plan.commands).subspan(plan.prologue_commands));
  sections_.resize(plan.command_count);
  for_each_command(plan.commands, [&](const Command& command) {
    if (command.section_commands)
      sections_[command.id] =
          std::make_unique<Section>(std::span(&command, command.section_commands));
  });
}

void Runner::find_versions() {
  auto note = [&](const std::vector<int32_t>& buffers, auto& versions) {
    for (int b : buffers) {
      if (plan_.buffers[b].kind != Buffer::Kind::Variable) continue;
      const Variable& variable = plan_.variables[plan_.buffers[b].number];
      if (!variable.is_bound) versions.push_back(&state_.version(variable.name));
    }
  };
  for_each_command(std::span(plan_.commands).first(plan_.prologue_commands),
                   [&](const Command& command) { note(command.buffers, prologue_versions_); });
  for_each_command(plan_.commands, [&](const Command& command) {
    note(plan_.written_by(command), written_versions_);
  });
}

void Runner::find_stretches(std::span<const Command> commands) {
  Stretch stretch;
  for (const Command& command : std::views::reverse(commands)) {
    bool calls_host = false;
    for_each_command({&command, 1}, [&](const Command& inner) {
      calls_host |= inner.kind == Command::Kind::HostCall;
    });
    if (calls_host) {
      stretch = {};
      find_stretches(command.body);
    } else {
      stretch = {stretch.length + 1, std::max(stretch.threads, threads_of({&command, 1}))};
    }
    stretches_[command.id] = stretch;
  }
}

void Runner::run_prologue_if_stale() {
  int64_t version = 0;
  for (const int64_t* each : prologue_versions_) version += *each;
  if (version == prologue_version_) return;
  run_in_stretches(std::span(plan_.commands).first(plan_.prologue_commands));
  prologue_version_ = version;
}

void Runner::set_address(size_t buffer, void* address) {
  for (View& view : views_) view.table[buffer] = address;
}

void Runner::attach() {
  if (arrangement_ == state_.arrangement()) return;
  arena_ = state_.arena(plan_.arena_bytes());
  for (size_t b = 0; b < plan_.buffers.size(); ++b) {
    const Buffer& buffer = plan_.buffers[b];
    if (buffer.kind == Buffer::Kind::Temporary) {
      set_address(b, arena_ + buffer.offset);
    } else if (buffer.kind == Buffer::Kind::Private) {
      for (int worker = 0; worker < plan_.private_copies; ++worker) {
        views_[worker].table[b] =
            arena_ + plan_.shared_bytes + worker * plan_.worker_bytes + buffer.offset;
      }
    } else if (buffer.kind == Buffer::Kind::Variable && !plan_.variables[buffer.number].is_bound) {
      set_address(b, state_.arrange(plan_.variables[buffer.number], buffer.strides));
    }
  }
  arrangement_ = state_.arrangement();
}

void Runner::set_arguments(std::span<void* const> inputs, std::span<void* const> outputs) {
  attach();
  for (const auto& [b, place] : bound_) set_address(b, inputs.last(bound_count_)[place]);
  for (size_t b : arguments_) {
    const Buffer& buffer = plan_.buffers[b];
    set_address(b, (buffer.kind == Buffer::Kind::Input ? inputs : outputs)[buffer.number]);
  }
}

void Runner::run(std::span<void* const> inputs, std::span<void* const> outputs,
                 const Callbacks& callbacks) {
  state_.check_owner();
  set_arguments(inputs, outputs);
  callbacks_ = &callbacks;
  next_poll_ = Clock::now() + kPollInterval;
  caller_ = std::this_thread::get_id();
  for (int64_t* version : written_versions_) ++*version;
  try {
    run_prologue_if_stale();
    run_in_stretches(std::span(plan_.commands).subspan(plan_.prologue_commands));
  } catch (...) {
    state_.undo_commit();
    throw;
  }
}

/// The team is given back around each host function, since a framework's operators use only one
/// thread inside a parallel region.
bool Runner::run_in_stretches(std::span<const Command> commands) {
  const OpenMpTeam& team = callbacks_->team;
  if (!team.parallel || team.threads <= 1) return run_commands(commands, {});
  bool goes_on = true;
  while (goes_on && !commands.empty()) {
    const Stretch& stretch = stretches_[commands[0].id];
    const std::span<const Command> part = commands.first(std::max<size_t>(stretch.length, 1));
    commands = commands.subspan(part.size());
    if (1 < stretch.threads && stretch.threads <= team.threads) {
      Pool::borrowing(team, stretch.threads, [&] { goes_on = run_commands(part, {}); });
    } else {
      goes_on = run_commands(part, {.may_borrow = stretch.length == 0});
    }
  }
  return goes_on;
}

bool Runner::run_commands(std::span<const Command> commands, ThreadContext context) {
  const std::vector<void*>& table = views_[context.view].table;
  while (!commands.empty()) {
    const Command& first = commands[0];
    const std::span<const Command> together = commands.first(std::max(first.section_commands, 1));
    commands = commands.subspan(together.size());
    if (first.pauses) poll();
    for (const Command& command : together) {
      for (int b : command.saves) state_.save(table[b], plan_.buffers[b].bytes());
    }
    for (int b : first.fetches) Memory::fetch(table[b], plan_.buffers[b].bytes());
    if (first.kind == Command::Kind::Exit) {
      if (*static_cast<const bool*>(table[first.buffers[0]])) return false;
    } else if (first.kind == Command::Kind::Loop && !first.workers) {
      run_loop(first, context);
    } else if (recording_ && !context.loop_threads) {
      run_timed(together, context);
    } else {
      run_untimed(together, context);
    }
    if (together.back().ends_commit) state_.end_commit();
    for (int b : together.back().releases) Memory::release(table[b], plan_.buffers[b].bytes());
  }
  return true;
}

void Runner::run_timed(std::span<const Command> commands, ThreadContext context) {
  const double start = recording_->now();
  run_untimed(commands, context);
  recording_->settle(commands, (recording_->now() - start) / context.groups);
}

/// One command, or a section.
void Runner::run_untimed(std::span<const Command> commands, ThreadContext context) {
  const Command& first = commands[0];
  if (first.section_commands) {
    sections_[first.id]->run(Pool::instance(context.pool),
                             [this, &context](const Command& command, int64_t chunk, int thread) {
                               return run_chunk(command, chunk, context, thread);
                             });
  } else {
    for (int64_t chunk = 0; chunk < first.sharing.chunks && run_chunk(first, chunk, context, 0);)
      ++chunk;
  }
  if (!context.loop_threads && context.pool == 0) throw_if_stopped();
}

bool Runner::run_chunk(const Command& command, int64_t chunk, ThreadContext context, int thread) {
  const bool is_call =
      command.kind == Command::Kind::Routine || command.kind == Command::Kind::HostCall;
  if (command.pauses && !is_call && should_stop()) return false;
  const auto [tasks, chunks, threads, first_thread] = command.sharing;
  const int64_t begin = chunks == 1 ? 0 : share_start(tasks, chunks, chunk);
  const int64_t end = chunks == 1 ? tasks : share_start(tasks, chunks, chunk + 1);
  if (command.workers) return run_loop_tasks(command, begin, end, thread);
  const double start = recording_ ? recording_->now() : 0;
  is_call ? run_call(command, context)
          : run_kernel_tasks(command, begin, end, views_[context.view]);
  if (recording_) {
    recording_->add_span(command, context.core + thread, start);
    recording_->add_work(command, start, std::max(threads, context.loop_threads), chunk == 0);
  }
  return true;
}

void Runner::run_kernel_tasks(const Command& command, int64_t begin, int64_t end,
                              const View& view) {
  code_[command.number](view.table.data(), command.buffers.data(), view.counter(0),
                        thread_scratch(), begin, end);
}

bool Runner::run_loop_tasks(const Command& loop, int64_t begin, int64_t end, int thread) {
  const View& view = views_[thread];
  if (thread) std::copy_n(views_[0].counter(0), loop.number, view.counter(0));
  for (int64_t task = begin; task < end; ++task) {
    *view.counter(loop.number + 1) = task;
    const int64_t last = share_start(loop.iterations, loop.sharing.tasks, task + 1);
    for (int64_t iteration = share_start(loop.iterations, loop.sharing.tasks, task);
         iteration < last; ++iteration) {
      if (loop.pauses && should_stop()) return false;
      *view.counter(loop.number) = iteration;
      run_commands(loop.body,
                   {.view = thread, .core = thread, .loop_threads = loop.sharing.threads});
    }
  }
  return true;
}

void Runner::run_call(const Command& command, ThreadContext context) {
  const View& view = views_[context.view];
  thread_local std::vector<void*> reused;
  std::vector<void*> addresses = std::move(reused);  // a host function may run another program
  addresses.clear();
  for (int buffer : command.buffers) addresses.push_back(view.table[buffer]);
  if (command.kind == Command::Kind::Routine) {
    run_routine(command.routine, addresses, context.pool);
  } else {
    call_host(command, addresses, view);
  }
  reused = std::move(addresses);
}

void Runner::call_host(const Command& command, std::span<void*> addresses, const View& view) {
  const std::span<void*> results = addresses.subspan(command.operands);
  const auto numbers = std::span(command.buffers).subspan(command.operands);
  for (size_t i = 0; i < results.size(); ++i) {
    const Buffer& buffer = plan_.buffers[numbers[i]];
    if (buffer.kind == Buffer::Kind::Temporary) results[i] = arena_ + buffer.offset;  // not a loan
  }
  callbacks_->host(command.number, addresses.first(command.operands), results);
  for (size_t i = 0; i < results.size(); ++i) {
    const Buffer& buffer = plan_.buffers[numbers[i]];
    if (results[i] == view.table[numbers[i]]) continue;
    if (buffer.kind == Buffer::Kind::Temporary) {
      set_address(numbers[i], results[i]);
    } else {
      std::memcpy(view.table[numbers[i]], results[i], buffer.type.bytes());
    }
  }
}

void Runner::run_routine(const Routine& routine, std::span<void* const> buffers, int pool) {
  if (routine.shares == 1) return routine.run(buffers, 0);
  std::atomic<bool> has_failed = false;
  Pool::instance(pool).run(routine.shares, [&](int share) {
    try {
      routine.run(buffers, share);
    } catch (const std::exception&) {
      has_failed = true;
    }
  });
  // Again in order, so that a check names its first culprit.
  for (int share = 0; has_failed && share < routine.shares; ++share) routine.run(buffers, share);
}

void Runner::run_loop(const Command& loop, ThreadContext context) {
  if (!loop.segments.empty()) {
    for (size_t v = 1; v < views_.size(); ++v)
      std::copy_n(views_[0].counter(0), loop.number, views_[v].counter(0));
    if (run_staged_loop(loop)) return;
  }
  for (int64_t iteration = 0; iteration < loop.iterations; ++iteration) {
    if (loop.pauses) poll();
    *views_[context.view].counter(loop.number) = iteration;
    const bool goes_on =
        context.may_borrow ? run_in_stretches(loop.body) : run_commands(loop.body, context);
    if (!goes_on) return;
  }
}

bool Runner::run_staged_loop(const Command& loop) {
  const int groups = std::ranges::max(loop.segments, {}, &Command::Segment::group).group + 1;
  auto run_segment = [&](int segment, int64_t iteration) {
    const int group = loop.segments[segment].group;
    const ThreadContext context{iteration % loop.in_flight, group + 1,
                                group * (plan_.threads / groups), groups};
    std::atomic_ref(*views_[context.view].counter(loop.number))
        .store(iteration, std::memory_order_relaxed);
    run_commands(loop.commands_of(segment), context);
  };
  return run_pipeline(loop, run_segment, [&] {
    if (loop.pauses) poll();
  });
}

void Runner::poll() {
  if (!callbacks_->poll || Clock::now() < next_poll_) return;
  callbacks_->poll();
  next_poll_ = Clock::now() + kPollInterval;
}

bool Runner::should_stop() {
  if (stopping_ || std::this_thread::get_id() != caller_) return stopping_;
  try {
    poll();
  } catch (...) {
    reason_to_stop_ = std::current_exception();
    stopping_ = true;
  }
  return stopping_;
}

void Runner::throw_if_stopped() {
  if (!stopping_) return;
  stopping_ = false;
  std::rethrow_exception(std::exchange(reason_to_stop_, nullptr));
}

}  // namespace tremula
