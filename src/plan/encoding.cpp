// Each `transfer` below serves both directions. It names all of its record's fields in a structured
// binding, so a new field does not compile until it is added here.

#include "plan/encoding.h"

#include <memory_resource>
#include <unordered_map>

#include "ir/error.h"
#include "ir/value_map.h"

namespace tremula {
namespace {

template <class T>
concept Whole = std::is_integral_v<T> || std::is_enum_v<T>;

/// `T` is `Record`, and is const while it is written.
template <class T, class Record>
concept Is = std::is_same_v<std::remove_const_t<T>, Record>;

void transfer(auto& io, Is<Type> auto& type) {
  auto& [dtype, shape] = type;
  io(dtype, shape);
}

void transfer(auto& io, Is<Scalar> auto& scalar) {
  auto& [real, integer] = scalar;
  io(real, integer);
}

void transfer(auto& io, Is<Subscript> auto& subscript) {
  auto& [label, tap, stride, dilation, padding, indices] = subscript;
  io(label, tap, stride, dilation, padding, indices);
}

void transfer(auto& io, Is<Attrs> auto& attrs) {
  auto& [fn, reducer, id, axes, offsets, steps, stride, dilation, limit, workers, in_flight, minor,
         descending, scalar, literal, subscripts, yields, results, message] = attrs;
  io(fn, reducer, id, axes, offsets, steps, stride, dilation, limit, workers, in_flight, minor,
     descending, scalar, literal, subscripts, yields, results, message);
}

void transfer(auto& io, Is<Origin> auto& origin) {
  auto& [line, module, stage, ipu, region, backward] = origin;
  io.line(line);
  io(module, stage, ipu, region, backward);
}

void transfer(auto& io, Is<Node> auto& node) {
  auto& [op, type, operands, attrs, origin, body] = node;
  io.define(&node);
  io(op, type, operands, attrs, origin, body);
}

void transfer(auto& io, Is<Block> auto& block) {
  auto& [nodes, results] = block;
  io(nodes, results);
}

void transfer(auto& io, Is<Variable> auto& variable) {
  auto& [name, type, role, is_bound] = variable;
  io(name, type, role, is_bound);
}

void transfer(auto& io, Is<Program> auto& program) {
  auto& [inputs, variables, main] = program;
  io(inputs, variables, main);
}

void transfer(auto& io, Is<Index::Term> auto& term) {
  auto& [atom, coefficient] = term;
  auto& [kind, id, extent, dividend] = atom;
  io(kind, id, extent, dividend, coefficient);
}

void transfer(auto& io, Is<Expr> auto& expr) {
  auto& [kind, dtype, arguments, index, buffer, is_fixed, limit, fn, reducer, constant, repair] =
      expr;
  io(kind, dtype, arguments, index, buffer, is_fixed, limit, fn, reducer, constant, repair);
}

void transfer(auto& io, Is<Store> auto& store) {
  auto& [buffer, index, value, joining] = store;
  io(buffer, index, value, joining);
}

void transfer(auto& io, Is<TermMask> auto& mask) {
  auto& [buffer, index] = mask;
  io(buffer, index);
}

void transfer(auto& io, Is<Kernel::Axis> auto& axis) {
  auto& [extent, kind] = axis;
  io(extent, kind);
}

void transfer(auto& io, Is<Kernel> auto& kernel) {
  auto& [axes, exprs, guards, stores, masks] = kernel;
  io(axes, exprs, guards, stores, masks);
}

void transfer(auto& io, Is<Schedule::Lanes> auto& lanes) {
  auto& [axis, count] = lanes;
  io(axis, count);
}

void transfer(auto& io, Is<Schedule::Lookahead> auto& lookahead) {
  auto& [load, elements] = lookahead;
  io(load, elements);
}

void transfer(auto& io, Is<Schedule::Pack> auto& pack) {
  auto& [expr, minor_axis, lanes, once] = pack;
  io(expr, minor_axis, lanes, once);
}

void transfer(auto& io, Is<Schedule> auto& schedule) {
  auto& [reducing, storing, tile, block, kept_order, reduced_order, storing_order, stores_by_block,
         strip_axes, prefetched, fetched_ahead, lookaheads, packs, dot, unrolled, unroll,
         transposed_axis, transposed_loads, tasks, threads, cycles, bytes] = schedule;
  auto& [instruction, row_axis] = dot;
  io(reducing, storing, tile, block, kept_order, reduced_order, storing_order, stores_by_block,
     strip_axes, prefetched, fetched_ahead, lookaheads, packs, instruction, row_axis, unrolled,
     unroll, transposed_axis, transposed_loads, tasks, threads, cycles, bytes);
}

void transfer(auto& io, Is<Plan::ScheduledKernel> auto& scheduled) {
  auto& [kernel, schedule] = scheduled;
  io(kernel, schedule);
}

/// A recipe may hold a constant's address, so the reader makes it anew.
void transfer(auto& io, Is<Buffer> auto& buffer) {
  auto& [kind, type, strides, number, offset, constant, accumulates, born, dies, recipe] = buffer;
  io(kind, type, strides, number, offset, constant, accumulates, born, dies);
}

void transfer(auto& io, Is<RoutineCall> auto& call) {
  auto& [op, operand, result, attrs, origin, threads] = call;
  io(op, operand, result, attrs, origin, threads);
}

void transfer(auto& io, Is<Command::Wait> auto& wait) {
  auto& [segment, lag] = wait;
  io(segment, lag);
}

void transfer(auto& io, Is<Command::Segment> auto& segment) {
  auto& [group, starts_with, end, waits] = segment;
  io(group, starts_with, end, waits);
}

void transfer(auto& io, Is<Command> auto& command) {
  auto& [kind, buffers, number, operands, routine, iterations, workers, body, sharing,
         section_commands, after, segments, in_flight, pauses, saves, ends_commit, fetches,
         releases, name, origin, flops, id, instant] = command;
  auto& [tasks, chunks, threads, first_thread] = sharing;
  io(kind, buffers, number, operands, routine, iterations, workers, body, tasks, chunks, threads,
     first_thread, section_commands, after, segments, in_flight, pauses, saves, ends_commit,
     fetches, releases, name, origin, flops, id, instant);
}

void transfer(auto& io, Is<Plan> auto& plan) {
  auto& [buffers, kernels, commands, prologue_commands, variables, threads, command_count, counters,
         shared_bytes, worker_bytes, streamed_bytes, private_copies] = plan;
  io(buffers, kernels, commands, prologue_commands, variables, threads, command_count, counters,
     shared_bytes, worker_bytes, streamed_bytes, private_copies);
}

/// A whole number takes seven bits to a byte. What pointers share is written once, then numbered.
class Encoder {
 public:
  explicit Encoder(const EncodedProgram& known = {}, size_t nodes = 0)
      : result_{.lines = known.lines, .shared = known.shared}, nodes_(nodes) {
    shared_.reserve(known.shared.size() + nodes / 4);
    for (const std::string& line : known.lines) lines_.emplace(line, lines_.size());
    for (const auto& object : known.shared) shared_.emplace(object.get(), shared_.size() + 1);
  }

  void operator()(const auto&... fields) { (put(fields), ...); }
  void define(Value node) {
    const size_t number = nodes_.size();
    nodes_[node] = number;
  }
  void line(const std::string& text) {
    const auto [entry, is_new] = lines_.try_emplace(text, lines_.size());
    if (is_new) result_.lines.push_back(text);
    put(entry->second);
  }
  void raw(const void* data, size_t size) {
    result_.bytes.append(static_cast<const char*>(data), size);
  }
  EncodedProgram finish() { return std::move(result_); }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (Whole<T>) {
      put_whole(static_cast<uint64_t>(value));
    } else {
      transfer(*this, value);
    }
  }

  void put_whole(uint64_t number) {
    // Adding one makes -1, which often stands for none, short too.
    for (++number; number >= 0x80; number >>= 7) result_.bytes += static_cast<char>(number | 0x80);
    result_.bytes += static_cast<char>(number);
  }

  /// The low bytes of most are zero, so they go last.
  void put(double real) { put_whole(__builtin_bswap64(std::bit_cast<uint64_t>(real))); }
  void put(Value node) { put(nodes_.at(node)); }
  void put(const Index& index) { (*this)(index.terms(), index.constant()); }
  void put(const Routine& routine) { put(routine.call); }

  void put(const std::string& text) {
    put(text.size());
    raw(text.data(), text.size());
  }

  void put(const Tensor& tensor) {
    put(tensor.type());
    raw(tensor.data(), tensor.type().bytes());
  }

  template <class T>
  void put(const std::vector<T>& items) {
    put(items.size());
    for (const T& item : items) put(item);
  }

  template <class T>
  void put(const std::unique_ptr<T>& owned) {
    put(owned != nullptr);
    if (owned) put(*owned);
  }

  template <class T>
  void put(const std::shared_ptr<const T>& object) {
    if (!object) return put(0);
    const auto [entry, is_new] = shared_.try_emplace(object.get(), shared_.size() + 1);
    put(entry->second);
    if (!is_new) return;
    result_.shared.push_back(object);
    put(*object);
  }

  EncodedProgram result_;
  std::unordered_map<std::string, size_t> lines_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<const void*, size_t> shared_{&memory_};  // 0 is for null
  ValueMap<size_t> nodes_;
};

class Decoder {
 public:
  Decoder(std::string_view bytes, const std::vector<std::string>& lines,
          std::vector<std::shared_ptr<const void>> shared = {})
      : rest_(bytes), lines_(lines), shared_(std::move(shared)) {}

  void operator()(auto&... fields) { (get(fields), ...); }
  void define(Value node) { nodes_.push_back(node); }
  void line(std::string& text) { text = lines_[number_below(lines_.size())]; }

  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }

 private:
  template <class T>
  void get(T& value) {
    if constexpr (Whole<T>) {
      value = static_cast<T>(get_whole());
    } else {
      transfer(*this, value);
    }
  }

  std::string_view take(size_t size) {
    if (size > rest_.size()) throw InternalError("the encoding ends early");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  uint64_t get_whole() {
    uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(take(1)[0]);
      number |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    return number - 1;
  }

  size_t number_below(size_t limit) {
    const size_t number = get_whole();
    require(number < limit, "the encoding has a number out of range");
    return number;
  }

  void get(double& real) { real = std::bit_cast<double>(__builtin_bswap64(get_whole())); }
  void get(Value& node) { node = nodes_[number_below(nodes_.size())]; }
  void get(std::string& text) { text = take(get_whole()); }

  void get(Index& index) {
    auto terms = next<std::vector<Index::Term>>();
    index = Index::restored(std::move(terms), next<int64_t>());
  }

  void get(Routine& routine) {
    if (const auto call = next<std::shared_ptr<const RoutineCall>>()) routine = routine_for(call);
  }

  void get(Tensor& tensor) {
    const auto type = next<Type>();
    tensor = Tensor(type, take(type.bytes()).data());
  }

  template <class T>
  void get(std::vector<T>& items) {
    items.resize(number_below(rest_.size()));
    for (T& item : items) get(item);
  }

  template <class T>
  void get(std::unique_ptr<T>& owned) {
    if (next<bool>()) get(*(owned = std::make_unique<T>()));
  }

  template <class T>
  void get(std::shared_ptr<const T>& object) {
    const size_t number = number_below(shared_.size() + 2);
    if (number > shared_.size()) {
      const auto made = std::make_shared<T>();
      shared_.push_back(made);
      get(*made);
    }
    if (number) object = std::static_pointer_cast<const T>(shared_[number - 1]);
  }

  std::string_view rest_;
  const std::vector<std::string>& lines_;
  std::vector<std::shared_ptr<const void>> shared_;
  std::vector<Value> nodes_;
};

}  // namespace

EncodedProgram encode(const Program& program) {
  Encoder encoder({}, program.main.nodes.size());
  encoder(program);
  return encoder.finish();
}

Program decode_program(std::string_view bytes, const std::vector<std::string>& lines) {
  return Decoder(bytes, lines).next<Program>();
}

std::string encode(const Plan& plan, const EncodedProgram& source) {
  Encoder encoder(source);
  encoder(plan);
  return encoder.finish().bytes;
}

Plan decode_plan(std::string_view bytes, const EncodedProgram& source) {
  Plan plan = Decoder(bytes, source.lines, source.shared).next<Plan>();
  keep_derived_buffers(plan);  // for their recipes
  return plan;
}

std::string encode(const Target& target, const Streaming& streaming,
                   const ForcedSchedules& forced) {
  Encoder encoder;
  const auto& [vectors, l1_bytes, l2_bytes, threads, min_shared_cycles, costs, dot,
               has_uneven_cores] = target;
  encoder(vectors, l1_bytes, l2_bytes, threads, min_shared_cycles, dot, has_uneven_cores);
  encoder.raw(&costs, sizeof costs);  // they are all doubles, so there is no padding
  const auto& [directory, variables, activations, accumulators] = streaming;
  encoder(activations.value_or(-1), accumulators.value_or(-1), variables.size(), forced.size());
  for (const auto& [role, elements] : variables) encoder(role, elements);
  for (const auto& [kernel, schedule] : forced) encoder(kernel, schedule);
  return encoder.finish().bytes;
}

}  // namespace tremula
