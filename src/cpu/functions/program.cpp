#include "cpu/functions/program.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>

#include "cpu/instruction_set.h"

namespace heedful::cpu {
namespace {

constexpr uint8_t kOnDistance = 32;
constexpr uint8_t kOnPositions = kOnQuery | kOnKey;

Stage stage_of(uint8_t depends) {
  const int varying = depends & ~kOnBatch;
  if (varying == 0) return kPerSequence;
  if ((varying & ~(kOnHead | kOnQuery)) == 0) return kPerRow;
  if (varying == kOnKey) return kPerKey;
  return (varying & ~kOnHead) == kOnDistance ? kPerDistance : kPerScore;
}

bool compares(Op op) { return op >= Op::kEqual && op <= Op::kLessEqual; }

// Writes instructions in which each value has a register of its own.
class Lowering {
 public:
  Lowering(const Function& function, std::span<const int32_t> wanted, const Problem& problem,
           Program& program)
      : function_(function),
        problem_(problem),
        program_(program),
        real_(program.real),
        operations_(vector_operations(real_)),
        values_(function.nodes.size()) {
    std::vector<std::array<bool, 2>> needed(function.nodes.size());
    const auto need = [&](std::span<const int32_t> nodes, bool by_distance) {
      for (const int32_t node : nodes) {
        if (node != kNoNode) needed[node][form_of(node, by_distance)] = true;
      }
    };
    const auto if_needed = [&](size_t node, auto visit) {
      for (const bool by_distance : {false, true}) {
        if (needed[node][by_distance]) visit(function.nodes[node], by_distance);
      }
    };
    need(wanted, false);
    for (size_t n = needed.size(); n-- > 0;)
      if_needed(n, [&](const Node& node, bool by_distance) { need(node.operands, by_distance); });
    for (size_t n = 0; n < needed.size(); ++n)
      if_needed(
          n, [&](const Node& node, bool by_distance) { values_[n][by_distance] = lower(node, by_distance); });
    add_outputs(wanted);
  }

 private:
  struct Value {
    Register place;
    uint8_t depends = 0;
    Bounds bounds;
  };

  // Whether the node is worked out as for the query `query - key` and the key 0.
  bool form_of(int32_t node, bool user_is_by_distance) const {
    const int on = function_.nodes[node].depends & kOnPositions;
    return on != 0 && (user_is_by_distance || (on == kOnPositions && function_.nodes[node].drift == 0));
  }
  const Value& value_of(int32_t node, bool user_is_by_distance) const {
    return values_[node][form_of(node, user_is_by_distance)];
  }

  Register new_register(Stage stage, DType type) { return {stage, type, program_.registers[stage]++}; }

  static DType integers_for(std::initializer_list<Bounds> all) {
    return std::ranges::all_of(all, &Bounds::narrow) ? DType::kInt32 : DType::kInt64;
  }

  Value constant(DType type, int64_t bits, Bounds bounds) {
    program_.constants.push_back({new_register(kPerSequence, type), bits});
    return {program_.constants.back().place, 0, bounds};
  }
  Value integer(int64_t value) {
    const Bounds bounds = Bounds::of(static_cast<double>(value));
    return constant(integers_for({bounds}), value, bounds);
  }

  Register spread(Register from) {
    if (from.stage != kPerKey) return from;
    const auto [entry, is_new] = spreads_.try_emplace(from.number);
    if (is_new) {
      entry->second = new_register(kSpread, from.type);
      program_.instructions[kSpread].push_back({nullptr, entry->second, {from, from, from}});
    }
    return entry->second;
  }

  Value emit(Operation operation, DType type, Bounds bounds, const std::array<Value, 3>& operands,
             const void* tensor = nullptr) {
    const uint8_t depends = operands[0].depends | operands[1].depends | operands[2].depends;
    const Stage stage = stage_of(depends);
    Instruction instruction{operation, new_register(stage, type), {}, tensor};
    for (size_t n = 0; n < 3; ++n)
      instruction.operands[n] = stage == kPerScore ? spread(operands[n].place) : operands[n].place;
    program_.instructions[stage].push_back(instruction);
    return {instruction.result, depends, bounds};
  }

  // The operands have the same type.
  Value apply(Op op, DType to, Bounds bounds, const Value& a, const Value& b) {
    return emit(operations_(op, a.place.type, to), to, bounds, {a, b, a});
  }

  Value as(DType type, const Value& x) {
    if (x.place.type == type) return x;
    const auto [entry, is_new] = casts_.try_emplace({x.place.stage, x.place.number, type});
    if (is_new) entry->second = apply(Op::kCast, type, x.bounds, x, x);
    return entry->second;
  }

  Value cast(ValueType from, ValueType to, Bounds bounds, Value x) {
    if (to == ValueType::kBool)
      return apply(Op::kNotEqual, DType::kInt32, bounds, x, constant(x.place.type, 0, {}));
    if (from == ValueType::kBool) x = apply(Op::kNegate, DType::kInt32, x.bounds, x, x);
    x = as(to == ValueType::kReal ? real_ : integers_for({bounds}), x);
    return {x.place, x.depends, bounds};
  }

  Value position(const Value& index, int32_t size) {
    if (index.bounds.low >= 0 && index.bounds.high < size) return as(DType::kInt32, index);
    program_.checks_indices = true;
    return apply(Op::kPosition, DType::kInt32, bounds_of_position(index.bounds, size), index,
                 as(index.place.type, integer(size)));
  }

  // A quotient or a remainder, by 2^power.
  Value divide_by_shift(Op op, Bounds bounds, const Value& a, int power) {
    const Value by = integer(op == Op::kFloorDivide ? power : (int64_t{1} << power) - 1);
    const DType type = integers_for({a.bounds, by.bounds});
    return apply(op == Op::kFloorDivide ? Op::kShiftRight : Op::kAnd, type, bounds, as(type, a),
                 as(type, by));
  }

  Value leaf(const Node& node, bool by_distance) {
    const auto last = [](int64_t count) { return static_cast<double>(greater<int64_t>(count - 1, 0)); };
    const double last_query = last(problem_.queries.longest);
    const double last_key = last(problem_.keys.longest);
    switch (node.op) {
      case Op::kScore:
        return {{kInTile, real_, 0}, kOnScore, {}};
      case Op::kBatch:
        return {Program::kBatch, kOnBatch, {0, last(problem_.inner_batch)}};
      case Op::kHead:
        return {Program::kHead, kOnHead, {0, last(problem_.heads)}};
      case Op::kQuery:
        if (by_distance) return {Program::kDistance, kOnDistance, {-last_key, last_query}};
        return {Program::kQuery, kOnQuery, {0, last_query}};
      case Op::kKey:
        return by_distance ? integer(0) : Value{Program::kKey, kOnKey, {0, last_key}};
      case Op::kSize:
        return integer(problem_.captured->sizes[node.constant]);
      case Op::kStride:
        return integer(problem_.captured->strides[node.constant]);
      default:
        if (node.type == ValueType::kInteger) return integer(node.constant);
        if (node.type == ValueType::kBool) return constant(DType::kInt32, -node.constant, node.bounds);
        return constant(real_, node.constant, node.bounds);
    }
  }

  Value lower(const Node& node, bool by_distance) {
    if (node.operands[0] == kNoNode) return leaf(node, by_distance);
    const auto operand = [&](int n) {
      return value_of(node.operands[node.operands[n] == kNoNode ? 0 : n], by_distance);
    };
    const Value a = operand(0);
    const Value b = operand(1);
    const Value c = operand(2);
    if (node.op == Op::kStopGradient) return a;
    if (node.op == Op::kPosition) return position(a, greater(problem_.captured->sizes[node.constant], 1));
    if (node.op == Op::kLoad) {
      const DType stored = function_.signature.tensors[node.constant].dtype;
      return emit(load_operation(stored, a.place.type, real_),
                  node.type == ValueType::kReal ? real_ : integers_for({node.bounds}), node.bounds, {a, a, a},
                  problem_.captured->data[node.constant]);
    }
    const Bounds bounds = bounds_of(node.op, node.type, a.bounds, b.bounds, c.bounds);
    if (node.op == Op::kCast) return cast(function_.nodes[node.operands[0]].type, node.type, bounds, a);
    const bool of_reals = b.place.type == real_;
    if (node.op == Op::kWhere) {
      const DType type = of_reals ? real_ : integers_for({b.bounds, c.bounds});
      return emit(operations_(node.op, type, type), type, bounds, {a, as(type, b), as(type, c)});
    }
    if (node.op == Op::kMultiply && !of_reals && b.depends == 0 && b.bounds.single() && b.bounds.low == 1)
      return a;
    if ((node.op == Op::kFloorDivide || node.op == Op::kRemainder) && b.bounds.single() && b.bounds.low > 0) {
      if (const auto divisor = static_cast<uint64_t>(b.bounds.low); std::has_single_bit(divisor))
        return divide_by_shift(node.op, bounds, a, std::countr_zero(divisor));
    }
    const DType type = of_reals ? real_ : integers_for({a.bounds, b.bounds, bounds});
    return apply(node.op, compares(node.op) ? DType::kInt32 : type, bounds, as(type, a), as(type, b));
  }

  void add_outputs(std::span<const int32_t> wanted) {
    for (const int32_t node : wanted) {
      Value x = node == kNoNode ? Value{} : value_of(node, false);
      if (node != kNoNode && function_.nodes[node].type == ValueType::kInteger)
        x = as(integers_for({function_.nodes[node].bounds}), x);
      if (x.place.stage == kInTile && !program_.outputs.empty()) x = apply(Op::kCast, real_, {}, x, x);
      program_.outputs.push_back(spread(x.place));
    }
    const Register result = program_.outputs[0];
    if (result.type != real_ || result.stage == kInTile) return;
    const Register tile = program_.outputs[0] = {kInTile, real_, 0};
    const auto is_result = [&](Register x) { return x.stage == result.stage && x.number == result.number; };
    std::vector<Instruction>& last = program_.instructions[kPerScore];
    if (!last.empty() && is_result(last.back().result) && std::ranges::none_of(program_.outputs, is_result)) {
      last.back().result = tile;
    } else {
      last.push_back({operations_(Op::kCast, real_, real_), tile, {result, result, result}});
    }
  }

  const Function& function_;
  const Problem& problem_;
  Program& program_;
  DType real_;
  VectorOperations operations_;
  std::vector<std::array<Value, 2>> values_;  // of each node, in each form
  std::map<std::tuple<Stage, int32_t, DType>, Value> casts_;
  std::map<int32_t, Register> spreads_;
};

// Lets the values of a stage that only it uses share registers, so that they stay in the first-level cache.
void share_registers(Program& program, Stage stage, int32_t leaves) {
  if (program.instructions[stage].size() < 2) return;
  constexpr size_t kNever = SIZE_MAX;
  std::vector<size_t> last_uses(program.registers[stage]);
  const auto for_each_use = [&](auto visit) {
    for (std::vector<Instruction>& list : program.instructions) {
      for (size_t at = 0; at < list.size(); ++at) {
        for (Register& x : list[at].operands) {
          if (x.stage == stage) visit(x, &list == &program.instructions[stage] ? at : kNever);
        }
      }
    }
    for (Register& x : program.outputs) {
      if (x.stage == stage) visit(x, kNever);
    }
  };
  for_each_use([&](Register& x, size_t at) { last_uses[x.number] = greater(last_uses[x.number], at); });

  std::vector<int32_t> numbers(last_uses.size());
  std::vector<int32_t> spare;
  int32_t count = 0;
  for (; count < leaves; ++count) numbers[count] = count;
  for (size_t at = 0; Instruction& instruction : program.instructions[stage]) {
    if (instruction.result.stage == stage) {
      if (spare.empty()) spare.push_back(count++);
      instruction.result.number = numbers[instruction.result.number] = spare.back();
      spare.pop_back();
    }
    for (const Register& x : instruction.operands) {
      if (x.stage != stage || x.number < leaves || last_uses[x.number] != at) continue;
      spare.push_back(numbers[x.number]);
      last_uses[x.number] = kNever;
    }
    ++at;
  }
  for_each_use([&](Register& x, size_t) { x.number = numbers[x.number]; });
  program.registers[stage] = count;
}

}  // namespace

Program::Program(const Function& function, std::span<const int32_t> wanted, const Problem& problem)
    : real(problem.dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32) {
  const auto leaves = registers;
  // Growing these one by one would take longer than the rest.
  constants.reserve(16);
  for (const Stage stage : {kPerRow, kPerKey, kPerDistance, kPerScore}) instructions[stage].reserve(8);
  const Lowering lowering(function, wanted, problem, *this);
  for (const Stage stage : {kPerRow, kPerKey, kPerDistance, kPerScore})
    share_registers(*this, stage, leaves[stage]);
}

}  // namespace heedful::cpu
