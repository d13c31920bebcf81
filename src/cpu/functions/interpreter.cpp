#include "cpu/functions/interpreter.h"

#include <bit>

#include "core/function_builder.h"

namespace heedful::cpu {
namespace {

// Adds, for each node, one that is 1 + the axis if its value comes from an index out of range, and else 0.
class FaultWriter {
 public:
  FaultWriter(Function& function, const Captured& captured)
      : b_(function), captured_(captured), none_(b_.integer(0)), faults_(function.result + 1, none_) {
    for (const int32_t node : function.needed_for({&function.result, 1})) faults_[node] = fault_of(b_[node]);
  }

  std::array<int32_t, 2> outputs() { return {apply(Op::kNotEqual, faults_.back(), none_), faults_.back()}; }

 private:
  int32_t apply(Op op, int32_t x, int32_t y = kNoNode) { return b_.apply(op, ValueType::kBool, x, y); }
  int32_t either(int32_t x, int32_t y) {
    if (x == none_ || y == none_) return x == none_ ? y : x;
    return apply(Op::kMaximum, x, y);
  }
  int32_t where(int32_t condition, int32_t x, int32_t y) { return x == y ? x : b_.where(condition, x, y); }

  // By value, as the list of nodes grows.
  int32_t fault_of(Node node) {
    const auto [x, y, z] = node.operands;
    if (x == kNoNode) return none_;
    if (node.op == Op::kWhere) return either(faults_[x], where(x, faults_[y], faults_[z]));
    const int32_t inherited = either(faults_[x], y == kNoNode ? none_ : faults_[y]);
    if (node.op == Op::kPosition) {
      const int64_t size = captured_.sizes[node.constant];
      const int32_t below = apply(Op::kLess, x, b_.integer(-size));
      const int32_t outside = apply(Op::kOr, below, apply(Op::kLessEqual, b_.integer(size), x));
      return either(inherited, where(outside, b_.integer(node.constant + 1), none_));
    }
    if (inherited == none_ || node.type != ValueType::kBool || (node.op != Op::kAnd && node.op != Op::kOr))
      return inherited;
    const auto decides = [&](int32_t side) {
      const int32_t enough = node.op == Op::kOr ? side : apply(Op::kNot, side);
      return faults_[side] == none_ ? enough
                                    : apply(Op::kAnd, enough, apply(Op::kEqual, faults_[side], none_));
    };
    const int32_t first = decides(x);
    return where(apply(Op::kOr, first, decides(y)), none_, inherited);
  }

  FunctionBuilder b_;
  const Captured& captured_;
  int32_t none_;
  std::vector<int32_t> faults_;
};

std::vector<int32_t> after(int32_t first, std::vector<int32_t> others) {
  others.insert(others.begin(), first);
  return others;
}

}  // namespace

CompiledFunction::CompiledFunction(const Function& function, const Problem& problem,
                                   std::vector<int32_t> more)
    : function_(function),
      problem_(problem),
      values_(function, after(function.result, std::move(more)), problem) {
  if (!values_.checks_indices) return;
  Function extended = function;
  const std::array<int32_t, 2> outputs = FaultWriter(extended, *problem.captured).outputs();
  faults_.emplace(extended, outputs, problem);
  faults_read_scores_ = (extended.nodes[outputs[0]].depends & kOnScore) != 0;
}

void CompiledFunction::refuse_stray_index() const {
  if (!first_fault_) return;
  const auto [at, axis] = *first_fault_;
  int64_t first = 0;
  auto tensor = function_.signature.tensors.begin();
  for (; first + tensor->rank <= axis; ++tensor) first += tensor->rank;
  std::string shape;
  for (int n = 0; n < tensor->rank; ++n)
    shape += concat(n > 0 ? ", " : "", problem_.captured->sizes[first + n]);
  fail(HEEDFUL_INVALID_ARGUMENT, function_.signature.is_mask ? "mask_mod" : "score_mod",
       " has an index out of range on axis ", axis - first, " of a captured tensor of shape (", shape,
       "), at b = ", at.batch, ", h = ", at.head, ", q_idx = ", at.query, ", kv_idx = ", at.key);
}

Interpreter::Interpreter(const CompiledFunction& function, Across across, int64_t most_strips, Call& call)
    : function_(function), values_(function.values_, across, most_strips, call) {
  if (function.faults_) faults_.emplace(*function.faults_, across, most_strips, call);
}

void Interpreter::set_rows(BatchIndex batch, std::span<const Strip> strips) {
  batch_ = batch;
  new_strips_ = strips;
  values_.set_rows(batch, strips);
}

void Interpreter::set_keys(std::span<const int32_t> keys) {
  new_keys_ = keys;
  values_.set_keys(keys);
}

void Interpreter::run(int strip, Range keys, Operand scores) {
  if (function_.faults_read_scores_) find_faults(strip, keys, scores);
  values_.run(strip, keys, scores);
  if (!function_.faults_read_scores_ && needs_check()) find_faults(strip, keys, scores);
}

void Interpreter::find_faults(int strip, Range keys, Operand scores) {
  if (!new_strips_.empty()) faults_->set_rows(batch_, std::exchange(new_strips_, {}));
  if (!new_keys_.empty()) faults_->set_keys(std::exchange(new_keys_, {}));
  faults_->run(strip, keys, scores);
}

void Interpreter::check(const uint16_t* seen) const {
  uint16_t faulty[kKeyTile];
  faults_->pack(0, faulty);
  for (int line = 0; line < faults_->lines(); ++line) {
    const unsigned lanes = faulty[line] & seen[line];
    if (lanes == 0) continue;
    const int lane = std::countr_zero(lanes);
    const std::pair fault(faults_->place_of(line, lane),
                          faults_->output(1).line<int32_t>(line)[lane] - int64_t{1});
    const std::scoped_lock lock(function_.mutex_);
    function_.first_fault_ = std::min(function_.first_fault_.value_or(fault), fault);
    return;
  }
}

}  // namespace heedful::cpu
