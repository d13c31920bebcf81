// A libFuzzer target: arbitrary sizes, strides, lengths, offsets, page tables and functions, over buffers of
// exactly the stated size. Every call must give a result or an error; the sanitizers judge the rest.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <span>
#include <vector>

#include "heedful/heedful.h"

namespace {

using Shape = std::vector<int64_t>;

Shape operator+(Shape a, const Shape& b) {
  for (const int64_t size : b) a.push_back(size);
  return a;
}

Shape shape_of(const heedful_tensor& t) {
  return {t.sizes, t.sizes + std::clamp(t.rank, 0, HEEDFUL_MAX_RANK)};
}

// Builds a valid call, and spoils a few of its parts. Zero bytes give the plainest choice.
class Fuzzer {
 public:
  explicit Fuzzer(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  // Returns whether a call ran.
  bool run() {
    const int operation = byte() % 8;
    describe(operation == 6);
    if (operation == 7) return merge();
    heedful_results results{};
    results.struct_size = sizeof results;
    heedful_gradients gradients{};
    gradients.struct_size = sizeof gradients;
    results.out = operation == 6 ? floats(batch_ + Shape{heads_, rows_, keys_}) : floats(out_shape_);
    gradients.d_out = like(results.out);
    gradients.d_q = maybe_like(problem_.q);
    gradients.d_k = maybe_like(problem_.k);
    gradients.d_v = maybe_like(problem_.v);
    gradients.d_bias = maybe_like(problem_.bias);
    gradients.d_sinks = maybe_like(problem_.sinks);
    std::vector<heedful_tensor> d_captured;
    for (const heedful_tensor& each : captured_) {
      const bool wanted = each.dtype >= HEEDFUL_FLOAT16 ? !sometimes() : rarely();
      d_captured.push_back(wanted ? tensor(shape_of(each), lse_dtype(), true) : heedful_tensor{});
    }
    gradients.d_captured = d_captured.data();
    if (operation == 6) {
      call([&](auto* context) { return heedful_scores_backward(&problem_, &gradients, context); });
      return call([&](auto* context) { return heedful_scores(&problem_, &results.out, context); });
    }
    results.lse = tensor(lse_shape_, lse_dtype());
    results.lse_residual = maybe_like(results.lse);
    if (sometimes()) results.max_logits = like(results.lse);
    gradients.d_lse = maybe_like(results.lse);
    heedful_results described = results;
    heedful_describe_results(&problem_, &described);
    heedful_explain(&problem_, nullptr, &gradients, nullptr, nullptr);
    const bool ran = call([&](auto* context) { return heedful_forward(&problem_, &results, context); });
    call([&](auto* context) { return heedful_backward(&problem_, &results, &gradients, context); });
    return ran;
  }

 private:
  static constexpr int64_t kMostElements = 1 << 16;

  int byte() {
    if (bytes_.empty()) return 0;
    const int next = bytes_.front();
    bytes_ = bytes_.subspan(1);
    return next;
  }
  bool sometimes() { return byte() >= 192; }
  bool rarely() { return byte() == 255; }

  int64_t wild() {
    constexpr std::array<int64_t, 8> kEdges = {0,         577,       1 << 16,   INT32_MAX,
                                               INT32_MIN, 1LL << 32, 1LL << 60, INT64_MAX};
    const int choice = byte();
    const auto near = static_cast<uint64_t>(kEdges[choice % 8]) + choice / 8 % 4 - 2;
    return static_cast<int64_t>(choice >= 128 ? -near : near);
  }
  int64_t number(int most) { return rarely() ? wild() : byte() % (most + 1); }
  int64_t size(int most) { return rarely() ? wild() : (byte() + 1) % (most + 1); }
  heedful_optional_int maybe_number(int most) { return {sometimes() ? 1 : 0, number(most)}; }
  double real() {
    constexpr std::array<double, 8> kReals = {0.5, 1, 30, 0, -1, 1e38, 1e-38, NAN};
    return kReals[byte() % 8];
  }

  heedful_dtype lse_dtype() const {
    return dtype_ == HEEDFUL_FLOAT64 ? dtype_ : heedful_dtype{HEEDFUL_FLOAT32};
  }

  heedful_tensor tensor(const Shape& shape, heedful_dtype dtype, bool compact = false) {
    heedful_tensor t{};
    t.dtype = dtype;
    t.rank = static_cast<int32_t>(std::min<size_t>(shape.size(), HEEDFUL_MAX_RANK));
    std::copy_n(shape.begin(), t.rank, t.sizes);
    const int fault = rarely() ? byte() % 6 : -1;
    if (fault == 0) t.sizes[byte() % HEEDFUL_MAX_RANK] = number(9);
    if (fault == 1) t.rank = byte() % 8 - 1;
    if (fault == 2) t.dtype = byte() % 10 - 1;
    if (fault == 3) t.device_type = 2;
    const int layout = compact ? 0 : byte();
    uint64_t stride = 1;
    for (int i = 0; i < HEEDFUL_MAX_RANK; ++i) {
      const int axis = layout >= 224 ? i : HEEDFUL_MAX_RANK - 1 - i;
      if (axis >= t.rank) continue;
      t.strides[axis] = static_cast<int64_t>(stride);
      stride = stride * t.sizes[axis] + (layout >= 192 ? layout % 3 : 0);
    }
    if (fault == 4) t.strides[byte() % HEEDFUL_MAX_RANK] = wild();
    if (fault == 5) t.strides[byte() % HEEDFUL_MAX_RANK] = byte() % 9 - 4;
    allocate(t);
    return t;
  }

  // A tensor that is too large to hold leaves the call to be measured only.
  void allocate(heedful_tensor& t) {
    int64_t count = 1;
    int64_t before = 0;
    int64_t after = 0;
    for (int i = 0; i < std::min(t.rank, HEEDFUL_MAX_RANK); ++i) {
      const auto small = [](int64_t x) { return x >= -kMostElements && x <= kMostElements; };
      if (t.sizes[i] < 0 || !small(t.sizes[i]) || !small(t.strides[i]) || !small(count * t.sizes[i])) {
        too_large_ = true;
        return;
      }
      count *= t.sizes[i];
      (t.strides[i] < 0 ? before : after) += std::abs(t.strides[i]) * (t.sizes[i] - 1);
    }
    too_large_ = too_large_ || before + after > 16 * kMostElements;
    if (count == 0 || too_large_) return;
    constexpr std::array kBytes = {1, 1, 4, 8, 2, 2, 4, 8};
    const int bytes = kBytes[static_cast<unsigned>(t.dtype) % 8];
    std::vector<uint8_t>& buffer = buffers_.emplace_back((before + after + 1) * bytes);
    const int first = byte();
    for (size_t i = 0; i < buffer.size(); ++i) buffer[i] = static_cast<uint8_t>(first * (i + 1) % 251);
    t.data = &buffer[before * bytes];
  }

  heedful_tensor floats(const Shape& shape) { return tensor(shape, dtype_); }
  heedful_tensor like(const heedful_tensor& t) { return tensor(shape_of(t), t.dtype); }
  heedful_tensor maybe_like(const heedful_tensor& t) {
    return t.dtype == HEEDFUL_ABSENT || sometimes() ? heedful_tensor{} : like(t);
  }

  // Mostly from 0 to `most`.
  heedful_tensor integers(const Shape& shape, int64_t most, bool rising = false) {
    const heedful_tensor t = tensor(shape, sometimes() ? HEEDFUL_INT64 : HEEDFUL_INT32);
    if (t.data == nullptr) return t;
    std::vector<uint8_t>& buffer = buffers_.back();
    const size_t bytes = t.dtype == HEEDFUL_INT64 ? 8 : 4;
    const auto limit = static_cast<int>(std::clamp<int64_t>(most, 0, 255));
    int64_t value = 0;
    for (size_t at = 0; at + bytes <= buffer.size(); at += bytes) {
      const int64_t next = number(limit);
      value = rising && next >= 0 ? std::max(value, next) : next;
      std::memcpy(&buffer[at], &value, bytes);
    }
    return t;
  }

  Shape broadcast(Shape shape) {
    for (int64_t& each : shape) each = sometimes() ? 1 : each;
    return shape;
  }

  void describe(bool scores) {
    problem_.struct_size = sizeof problem_;
    dtype_ = HEEDFUL_FLOAT16 + byte() % 4;
    for (int axes = (byte() + 1) % 3; axes > 0; --axes) batch_.push_back(size(3));
    const int64_t kv_heads = 1 + byte() % 2;
    heads_ = kv_heads * (1 + byte() % 3);
    rows_ = size(sometimes() ? 140 : 9);
    keys_ = size(sometimes() ? 140 : 9);
    const int64_t head_dim = size(40);
    const int64_t value_dim = sometimes() ? size(40) : head_dim;

    const auto rows_of = [&](heedful_tensor& offsets, int64_t rows) {
      if (batch_.empty() || !sometimes()) return batch_;
      const Shape outer(batch_.begin(), batch_.end() - 1);
      offsets = integers(outer + Shape{std::min(batch_.back(), INT64_MAX - 1) + 1}, rows, true);
      return outer;
    };
    const Shape q_batch = rows_of(problem_.q_offsets, rows_);
    const Shape kv_batch = rows_of(problem_.kv_offsets, keys_);
    Shape kv_rows = kv_batch + Shape{keys_};
    if (sometimes()) {
      kv_rows = {size(5), size(20)};
      problem_.page_table = integers(batch_ + Shape{size(6)}, std::max<int64_t>(kv_rows[0], 1) - 1);
    }
    problem_.q = floats(q_batch + Shape{rows_, heads_, head_dim});
    problem_.k = floats(kv_rows + Shape{kv_heads, head_dim});
    if (!scores) problem_.v = floats(kv_rows + Shape{kv_heads, value_dim});
    out_shape_ = q_batch + Shape{rows_, heads_, value_dim};
    lse_shape_ = q_batch + Shape{heads_, rows_};
    if (sometimes()) {
      problem_.q_segments = integers(q_batch + Shape{rows_}, 2);
      problem_.kv_segments = integers(kv_batch + Shape{keys_}, 2);
    }
    if (sometimes()) describe_functions();
    describe_options();
  }

  void describe_functions() {
    for (int count = byte() % 4; count > 0; --count) {
      Shape shape;
      for (int axes = byte() % 4; axes > 0; --axes) shape.push_back(size(12));
      const heedful_dtype dtype = HEEDFUL_BOOL + byte() % 7;
      const bool whole = dtype == HEEDFUL_INT32 || dtype == HEEDFUL_INT64;
      captured_.push_back(whole ? integers(shape, 3) : tensor(shape, dtype));
    }
    problem_.captured = captured_.data();
    problem_.captured_count = rarely() ? -1 - byte() : std::ssize(captured_);
    const int which = byte() % 3;
    if (which != 0) problem_.mask_mod = function(mask_steps_, true);
    if (which != 1) problem_.score_mod = function(score_steps_, false);
  }

  // Each operand is cast if its operation takes no real, and most indices are brought into range.
  heedful_function function(std::vector<heedful_step>& steps, bool is_mask) {
    std::vector<int64_t> values;
    const auto add = [&](int64_t operation, int64_t a = 0, int64_t b = 0, int64_t c = 0) {
      steps.push_back({operation, a, b, c});
      return std::ssize(steps) - 1;
    };
    const auto any = [&] { return values[values.size() - 1 - byte() % values.size()]; };
    const auto integer = [&] { return add(HEEDFUL_OP_TO_INTEGER, any()); };
    const auto element = [&](size_t n) {
      int64_t part = add(HEEDFUL_OP_TENSOR, static_cast<int64_t>(n));
      for (const int64_t entries : shape_of(captured_[n])) {
        int64_t index = integer();
        if (byte() < 240) index = add(HEEDFUL_OP_REMAINDER, index, add(HEEDFUL_OP_INTEGER, entries));
        part = add(HEEDFUL_OP_INDEX, part, index);
      }
      return part;
    };
    const auto operation = [&](int op) {
#define OPERANDS(name, operands) operands,
      constexpr std::array kOperands = {HEEDFUL_OPERATIONS(OPERANDS)};
#undef OPERANDS
      const bool of_bits = op == HEEDFUL_OP_NOT || (op >= HEEDFUL_OP_AND && op <= HEEDFUL_OP_SHIFT_RIGHT);
      std::array<int64_t, 3> operands{};
      for (int n = 0; n < kOperands[op]; ++n) operands[n] = of_bits ? integer() : any();
      return add(op, operands[0], operands[1], operands[2]);
    };

    for (int leaf = HEEDFUL_OP_KEY; leaf >= (is_mask ? HEEDFUL_OP_BATCH : HEEDFUL_OP_SCORE); --leaf)
      values.push_back(add(leaf));
    values.push_back(add(HEEDFUL_OP_INTEGER, sometimes() ? wild() : byte() % 9 - 2));
    values.push_back(add(HEEDFUL_OP_REAL, std::bit_cast<int64_t>(real())));
    for (int count = byte() % 12; count > 0; --count) {
      const bool loads = !captured_.empty() && sometimes();
      values.push_back(
          loads ? element(byte() % captured_.size())
                : operation(HEEDFUL_OP_TO_BOOL + byte() % (HEEDFUL_OP_COUNT - HEEDFUL_OP_TO_BOOL)));
    }
    add(is_mask ? HEEDFUL_OP_LESS_EQUAL : HEEDFUL_OP_ADD, values.back(), any());
    if (byte() >= 224) {
      heedful_step& step = steps[byte() % steps.size()];
      *std::array{&step.operation, &step.a, &step.b, &step.c}[byte() % 4] = number(60);
    }
    return {steps.data(), rarely() ? HEEDFUL_MAX_STEPS + 1 : std::ssize(steps)};
  }

  void describe_options() {
    heedful_problem& p = problem_;
    if (sometimes()) p.q_lengths = integers(broadcast(batch_), rows_);
    if (sometimes() || p.page_table.dtype != HEEDFUL_ABSENT) p.kv_lengths = integers(batch_, keys_);
    if (sometimes()) p.kv_starts = integers(batch_, keys_);
    if (sometimes()) p.bias = floats(broadcast(batch_ + Shape{heads_, rows_, keys_}));
    if (sometimes()) p.alibi = tensor({heads_}, HEEDFUL_FLOAT32);
    if (sometimes()) p.sinks = floats(broadcast(batch_) + Shape{heads_});
    if (sometimes()) {
      const auto blocks = [&](heedful_optional_int& block, int64_t count) {
        block = maybe_number(9);
        return block.given != 0 && block.value > 0 && count > 0 ? (count - 1) / block.value + 1 : count;
      };
      const Shape sizes = {heads_, blocks(p.mask_block_rows, rows_), blocks(p.mask_block_keys, keys_)};
      p.mask = tensor(broadcast(batch_ + sizes), HEEDFUL_BOOL);
    }
    p.causal = byte() % 2;
    for (auto* each : {&p.window_left, &p.window_right, &p.diagonal, &p.max_q_len, &p.max_kv_len}) {
      *each = maybe_number(20);
    }
    if (p.diagonal.given == 0 && sometimes()) p.diagonals = integers(batch_, keys_);
    if (sometimes()) p.lookback = integers(batch_, keys_);
    if (sometimes()) p.scale = {1, real()};
    if (sometimes()) p.softcap = {1, real()};
    if (!sometimes()) return;
    p.dropout = real();
    p.seed = {1, wild()};
    for (int64_t& origin : p.dropout_origin) origin = wild();
    for (heedful_optional_int& step : p.dropout_steps) step = {byte() % 2, wild()};
    if (sometimes()) p.dropout_origins = integers({4}, 255);
  }

  bool merge() {
    const int count = byte() % 4;
    std::array<std::vector<heedful_tensor>, 4> each;
    for (int part = 0; part < 2 * count; ++part) {
      each[part % 2].push_back(floats(out_shape_));
      each[2 + part % 2].push_back(tensor(lse_shape_, lse_dtype()));
    }
    const heedful_parts parts = {sizeof parts,   count,          each[0].data(),
                                 each[2].data(), each[1].data(), each[3].data()};
    const heedful_results merged = {
        sizeof merged, floats(out_shape_), tensor(lse_shape_, lse_dtype()), {}, 0, 0, {}};
    const heedful_gradients gradients = {
        sizeof gradients, like(merged.out), maybe_like(merged.lse), {}, {}, {}, {}, {}, nullptr};
    call([&](auto* context) { return heedful_merge_backward(&parts, &gradients, context); });
    return call([&](auto* context) { return heedful_merge(&parts, &merged, context); });
  }

  template <class Function>
  bool call(Function function) {
    heedful_context context{};
    context.struct_size = sizeof context;
    context.action = HEEDFUL_MEASURE;
    context.threads = 1 + byte() % 3;
    // One task at a time, as a spoiled stride may make results overlap.
    context.parallel_for = [](void*, int32_t count, void (*task)(void*, int32_t), void* state) {
      for (int32_t i = 0; i < count; ++i) task(state, i);
    };
    if (!succeeded(function(&context)) || too_large_ || context.workspace_bytes > 1 << 26) return false;
    std::vector<uint8_t> workspace(rarely() ? context.workspace_bytes / 2 : context.workspace_bytes, 0xff);
    context.action = HEEDFUL_RUN;
    context.workspace = workspace.data();
    context.workspace_bytes = workspace.size();
    std::vector<uint8_t> more;
    if (rarely()) {
      context.workspace_bytes /= 2;
      context.allocator = &more;
      context.allocate = [](void* allocator, size_t bytes) -> void* {
        auto& memory = *static_cast<std::vector<uint8_t>*>(allocator);
        if (!memory.empty()) std::abort();
        memory.assign(bytes, 0xff);
        return memory.data();
      };
    }
    return succeeded(function(&context));
  }

  static bool succeeded(heedful_status status) {
    const bool explained = status != HEEDFUL_RUNTIME_ERROR && *heedful_last_error() != '\0';
    if (status != HEEDFUL_OK && !explained) std::abort();
    return status == HEEDFUL_OK;
  }

  std::span<const uint8_t> bytes_;
  std::deque<std::vector<uint8_t>> buffers_;
  bool too_large_ = false;
  heedful_problem problem_{};
  heedful_dtype dtype_ = HEEDFUL_FLOAT32;
  int64_t heads_ = 1, rows_ = 1, keys_ = 1;
  Shape batch_, out_shape_, lse_shape_;
  std::vector<heedful_tensor> captured_;
  std::vector<heedful_step> score_steps_, mask_steps_;
};

}  // namespace

bool fuzz_abi(std::span<const uint8_t> bytes) { return Fuzzer(bytes).run(); }

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuzz_abi({data, size});
  return 0;
}
