#include "runtime/runner.h"

#include <algorithm>
#include <utility>

#include "runtime/pipeline.h"
#include "runtime/pool.h"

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
  sections_.resize(plan.step_count);
  for_each_step(plan.steps, [&](const Step& step) {
    if (step.section_steps)
      sections_[step.id] = std::make_unique<Section>(std::span(&step, step.section_steps));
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
  for_each_step(std::span(plan_.steps).first(plan_.prologue_steps),
                [&](const Step& step) { note(step.buffers, prologue_versions_); });
  for_each_step(plan_.steps,
                [&](const Step& step) { note(plan_.written_by(step), written_versions_); });
}

void Runner::run_prologue_if_stale() {
  int64_t version = 0;
  for (const int64_t* each : prologue_versions_) version += *each;
  if (version == prologue_version_) return;
  run_steps(std::span(plan_.steps).first(plan_.prologue_steps), {});
  prologue_version_ = version;
}

void Runner::set_address(size_t buffer, void* address) {
  for (View& view : views_) view.table[buffer] = address;
}

void Runner::attach() {
  if (arrangement_ == state_.arrangement()) return;
  std::byte* arena = state_.arena(plan_.arena_bytes());
  for (size_t b = 0; b < plan_.buffers.size(); ++b) {
    const Buffer& buffer = plan_.buffers[b];
    if (buffer.kind == Buffer::Kind::Temporary) {
      set_address(b, arena + buffer.offset);
    } else if (buffer.kind == Buffer::Kind::Private) {
      for (int worker = 0; worker < plan_.private_copies; ++worker) {
        views_[worker].table[b] =
            arena + plan_.shared_bytes + worker * plan_.worker_bytes + buffer.offset;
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
    run_steps(std::span(plan_.steps).subspan(plan_.prologue_steps), {});
  } catch (...) {
    state_.undo_commit();
    throw;
  }
}

bool Runner::run_steps(std::span<const Step> steps, Seat seat) {
  const std::vector<void*>& table = views_[seat.view].table;
  while (!steps.empty()) {
    const Step& first = steps[0];
    const std::span<const Step> together = steps.first(std::max(first.section_steps, 1));
    steps = steps.subspan(together.size());
    if (first.pauses) poll();
    for (const Step& step : together) {
      for (int b : step.saves) state_.save(table[b], plan_.buffers[b].bytes());
    }
    for (int b : first.fetches) Memory::fetch(table[b], plan_.buffers[b].bytes());
    if (first.kind == Step::Kind::Exit) {
      if (*static_cast<const bool*>(table[first.buffers[0]])) return false;
    } else if (first.kind == Step::Kind::Loop && !first.workers) {
      run_loop(first, seat);
    } else if (recording_ && !seat.loop_threads) {
      run_timed(together, seat);
    } else {
      run_untimed(together, seat);
    }
    if (together.back().ends_commit) state_.end_commit();
    for (int b : together.back().releases) Memory::release(table[b], plan_.buffers[b].bytes());
  }
  return true;
}

void Runner::run_timed(std::span<const Step> steps, Seat seat) {
  const double start = recording_->now();
  run_untimed(steps, seat);
  recording_->settle(steps, (recording_->now() - start) / seat.groups);
}

/// One step, or a section.
void Runner::run_untimed(std::span<const Step> steps, Seat seat) {
  const Step& first = steps[0];
  if (first.section_steps) {
    sections_[first.id]->run(Pool::instance(seat.pool),
                             [this, &seat](const Step& step, int64_t chunk, int thread) {
                               return run_chunk(step, chunk, seat, thread);
                             });
  } else {
    for (int64_t chunk = 0; chunk < first.sharing.chunks && run_chunk(first, chunk, seat, 0);)
      ++chunk;
  }
  if (!seat.loop_threads && seat.pool == 0) throw_if_stopped();
}

bool Runner::run_chunk(const Step& step, int64_t chunk, Seat seat, int thread) {
  const bool is_call = step.kind == Step::Kind::Routine || step.kind == Step::Kind::HostCall;
  if (step.pauses && !is_call && should_stop()) return false;
  const auto [tasks, chunks, threads, first_thread] = step.sharing;
  const int64_t begin = chunks == 1 ? 0 : share_start(tasks, chunks, chunk);
  const int64_t end = chunks == 1 ? tasks : share_start(tasks, chunks, chunk + 1);
  if (step.workers) return run_loop_tasks(step, begin, end, thread);
  const double start = recording_ ? recording_->now() : 0;
  is_call ? run_call(step, seat) : run_kernel_tasks(step, begin, end, views_[seat.view]);
  if (recording_) {
    recording_->add_span(step, seat.core + thread, start);
    recording_->add_work(step, start, std::max(threads, seat.loop_threads), chunk == 0);
  }
  return true;
}

void Runner::run_kernel_tasks(const Step& step, int64_t begin, int64_t end, const View& view) {
  code_[step.number](view.table.data(), step.buffers.data(), view.counter(0), thread_scratch(),
                     begin, end);
}

bool Runner::run_loop_tasks(const Step& loop, int64_t begin, int64_t end, int thread) {
  const View& view = views_[thread];
  if (thread) std::copy_n(views_[0].counter(0), loop.number, view.counter(0));
  for (int64_t task = begin; task < end; ++task) {
    *view.counter(loop.number + 1) = task;
    const int64_t last = share_start(loop.turns, loop.sharing.tasks, task + 1);
    for (int64_t turn = share_start(loop.turns, loop.sharing.tasks, task); turn < last; ++turn) {
      if (loop.pauses && should_stop()) return false;
      *view.counter(loop.number) = turn;
      run_steps(loop.body, {.view = thread, .core = thread, .loop_threads = loop.sharing.threads});
    }
  }
  return true;
}

void Runner::run_call(const Step& step, Seat seat) {
  const View& view = views_[seat.view];
  thread_local std::vector<void*> reused;
  std::vector<void*> addresses = std::move(reused);  // a host function may run another program
  addresses.clear();
  for (int buffer : step.buffers) addresses.push_back(view.table[buffer]);
  const std::span<void* const> all = addresses;
  if (step.kind == Step::Kind::Routine) {
    run_routine(step.routine, all, seat.pool);
  } else {
    callbacks_->host(step.number, all.first(step.operands), all.subspan(step.operands));
  }
  reused = std::move(addresses);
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

void Runner::run_loop(const Step& loop, Seat seat) {
  if (!loop.legs.empty()) {
    for (size_t v = 1; v < views_.size(); ++v)
      std::copy_n(views_[0].counter(0), loop.number, views_[v].counter(0));
    if (run_staged_loop(loop)) return;
  }
  for (int64_t turn = 0; turn < loop.turns; ++turn) {
    if (loop.pauses) poll();
    *views_[seat.view].counter(loop.number) = turn;
    if (!run_steps(loop.body, seat)) return;
  }
}

bool Runner::run_staged_loop(const Step& loop) {
  const int groups = std::ranges::max(loop.legs, {}, &Step::Leg::group).group + 1;
  auto run_leg = [&](int leg, int64_t turn) {
    const int group = loop.legs[leg].group;
    const Seat seat{turn % loop.in_flight, group + 1, group * (plan_.threads / groups), groups};
    std::atomic_ref(*views_[seat.view].counter(loop.number)).store(turn, std::memory_order_relaxed);
    run_steps(loop.steps_of(leg), seat);
  };
  return run_pipeline(loop, run_leg, [&] {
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
