// The tensor cores. A warp's part of a wgmma is computed when it is issued, but its registers hold NaNs until
// the wait, and its operands in shared memory count as being read until then.
#include <algorithm>
#include <cstring>

#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "floats.h"
#include "machine.h"

namespace heedful::emulator {
namespace {

using cuda::emulated::ProductForm;

constexpr int kDepth = 16;
constexpr int kMostColumns = 256;
constexpr uint32_t kBusy = 0x7fdeadaa;  // a NaN that no arithmetic gives

int depth_of(DType type) { return type == DType::kFloat8E4m3 ? 2 * kDepth : kDepth; }

// Element (k, n) is at k * depth_step + n * column_step.
struct Factor {
  const float* data;
  int depth_step;
  int column_step;
};

// Every term is exact and the order of the sum is fixed, so swapping the factors transposes the same bits.
// The sum is rounded towards zero, as the hardware's is, so its errors add up over a long chain of products.
[[gnu::target_clones("avx512f", "avx2", "default")]] void add_product(std::span<Column> sums,
                                                                      std::span<const Column> a, Factor b) {
  using Floats = float __attribute__((vector_size(sizeof(Column)), aligned(4), may_alias));
  using Doubles = double __attribute__((vector_size(2 * sizeof(Column))));
  using Bits = uint64_t __attribute__((vector_size(sizeof(Doubles))));
  constexpr uint64_t kBitsOfAFloat = ~uint64_t{0} << 29;
  const auto* left = reinterpret_cast<const Floats*>(a.data());
  for (size_t n = 0; n < sums.size(); ++n) {
    Floats terms{};
    for (size_t k = 0; k < a.size(); ++k) terms += left[k] * b.data[k * b.depth_step + n * b.column_step];
    Floats& sum = *reinterpret_cast<Floats*>(sums[n].data());
    const Doubles exact = __builtin_convertvector(sum, Doubles) + __builtin_convertvector(terms, Doubles);
    sum = __builtin_convertvector(reinterpret_cast<Doubles>(reinterpret_cast<Bits>(exact) & kBitsOfAFloat),
                                  Floats);
  }
}

// Register i of a lane, in a fragment of 16 rows; for A, half i of its registers.
float& fragment_element(std::span<Column> columns, int lane, int i) {
  return columns[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8];
}

void read_register_a(DType type, int lane, const uint32_t* registers, std::span<Column> a) {
  if (type == DType::kFloat8E4m3) {
    for (int i = 0; i < 16; ++i) {
      const auto byte = static_cast<std::byte>(registers[i / 4] >> i % 4 * 8);
      a[i / 8 * 16 + lane % 4 * 4 + i % 4][lane / 4 + i / 4 % 2 * 8] = widen_e4m3_byte(byte);
    }
    return;
  }
  for (int i = 0; i < 8; ++i) fragment_element(a, lane, i) = widen(type, registers[i / 2] >> i % 2 * 16);
}

// Reads `count` of M or N from `first` on, in the order of the operand's major axis.
Factor read_shared(Warp& warp, const Access& access, DType type, uint64_t descriptor, bool transposed,
                   int first, int count, float* values) {
  if (descriptor >> 46 != 1 << 16)
    fault("only descriptors with the 128-byte swizzle and no base offset are emulated");
  const auto field = [&](int shift) { return static_cast<uint32_t>(descriptor >> shift & 0x3fff) << 4; };
  const uint32_t start = field(0);
  const uint32_t leading = field(16);
  const uint32_t stride = field(32);

  std::array<uint16_t, size_t{kMostColumns} * kDepth> bits;
  uint16_t* next = bits.data();
  const auto read_eight = [&](uint32_t offset) {
    std::memcpy(next, warp.block->shared->touch(swizzled(start + offset), 16, access, warp.clock), 16);
    next += 8;
  };
  if (transposed) {
    for (int k = 0; k < kDepth; ++k) {
      for (int n = first; n < first + count; n += 8) {
        read_eight(n / 64 * leading + k / 8 * stride + k % 8 * 128 + n % 64 * 2);
      }
    }
  } else {
    for (int n = first; n < first + count; ++n) {
      for (int k = 0; k < kDepth; k += 8) read_eight(n / 8 * stride + n % 8 * 128 + k * 2);
    }
  }
  if (type == DType::kFloat8E4m3) {
    std::ranges::transform(std::as_bytes(std::span(bits.data(), next)), values, widen_e4m3_byte);
    return {values, 1, depth_of(type)};
  }
  std::transform(bits.data(), next, values, [type](uint16_t one) { return widen(type, one); });
  return transposed ? Factor{values, count, 1} : Factor{values, 1, kDepth};
}

struct Fragments {
  float* d;
  const uint32_t* a;
  std::array<uint32_t, 2> b;
};

float from_tf32(uint32_t bits) { return std::bit_cast<float>(bits & 0xffffe000); }

void multiply_fragments(Warp& warp, DType type) {
  const bool tf32 = type == DType::kFloat32;
  std::array<Column, kDepth> a;
  std::array<Column, 8> b;  // each column's terms
  std::array<Column, 8> sums;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = warp.operands<Fragments>(lane);
    const int group = lane / 4;
    const int place = lane % 4;
    for (int i = 0; i < 4; ++i) fragment_element(sums, lane, i) = own.d[i];
    if (tf32) {
      for (int i = 0; i < 4; ++i) a[place + i / 2 * 4][group + i % 2 * 8] = from_tf32(own.a[i]);
      for (int i = 0; i < 2; ++i) b[group][place + i * 4] = from_tf32(own.b[i]);
    } else {
      read_register_a(type, lane, own.a, a);
      for (int i = 0; i < 4; ++i)
        b[group][2 * place + i / 2 * 8 + i % 2] = widen(type, own.b[i / 2] >> i % 2 * 16);
    }
  }
  add_product(sums, std::span(a).first(tf32 ? 8 : kDepth), {b[0].data(), 1, kDepth});
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) warp.operands<Fragments>(lane).d[i] = fragment_element(sums, lane, i);
  }
}

struct Product {
  float* d;
  const uint32_t* a_registers;
  uint64_t a;
  uint64_t b;
  bool accumulate;
};

// The accumulator in flight that the product goes on with, or a new one.
Accumulator& take_accumulator(Warp& warp, int columns) {
  const float* begin = warp.operands<Product>(0).d;
  for (Accumulator& busy : warp.accumulators) {
    const auto busy_columns = static_cast<int>(busy.columns.size());
    if (busy.registers[0] == begin && busy_columns == columns) return busy;
    if (begin < busy.registers[0] + busy_columns / 2 && busy.registers[0] < begin + columns / 2) {
      fault("missing wait: these registers overlap those of a wgmma in flight, of another shape");
    }
  }
  if (!warp.product_fenced) fault("missing wgmma_fence before the first product on these registers");
  Accumulator& taken = warp.accumulators.emplace_back();
  taken.columns.resize(columns);
  for (int lane = 0; lane < kLanes; ++lane) {
    float* registers = taken.registers[lane] = warp.operands<Product>(lane).d;
    for (int i = 0; i < columns / 2; ++i) {
      fragment_element(taken.columns, lane, i) = std::exchange(registers[i], std::bit_cast<float>(kBusy));
    }
  }
  return taken;
}

void give_back(Accumulator& accumulator) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < static_cast<int>(accumulator.columns.size()) / 2; ++i) {
      float& own = accumulator.registers[lane][i];
      if (std::bit_cast<uint32_t>(own) != kBusy)
        fault("missing wait: an accumulator was written while in flight");
      own = fragment_element(accumulator.columns, lane, i);
    }
  }
}

std::span<Warp> warpgroup_of(Warp& warp) {
  auto& warps = warp.block->warps;
  const size_t first = warp.index & ~3;
  if (first + 4 > warps.size()) fault("wgmma needs a whole warpgroup");
  return {&warps[first], 4};
}

void issue(Warp& warp, const ProductForm& form, const Product& product) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& other = warp.operands<Product>(lane);
    if (other.a != product.a || other.b != product.b || other.accumulate != product.accumulate) {
      fault("lanes give wgmma different descriptors or predicates");
    }
  }
  uint8_t& agent = warp.block->warpgroups[warp.index / 4].agent;
  if (agent == 0) agent = warp.block->shared->add_agent(concat("a wgmma of warpgroup ", warp.index / 4));
  const Access access{Access::Kind::kAsyncLoad, agent, 0, warp.product_groups + 1, running_site()};

  const int depth = depth_of(form.type);
  if (depth != kDepth && (form.transpose_a || form.transpose_b)) fault("e4m3 operands must be K-major");
  std::array<float, size_t{kMostColumns} * 2 * kDepth> values;
  std::array<Column, 2 * kDepth> a;
  if (product.a_registers != nullptr) {
    if (!warp.product_fenced) fault("missing wgmma_fence before a product with A in registers");
    for (int lane = 0; lane < kLanes; ++lane) {
      read_register_a(form.type, lane, warp.operands<Product>(lane).a_registers, a);
    }
  } else {
    const Factor rows = read_shared(warp, access, form.type, product.a, form.transpose_a, warp.index % 4 * 16,
                                    16, values.data());
    for (int k = 0; k < depth; ++k) {
      for (int m = 0; m < 16; ++m) a[k][m] = rows.data[k * rows.depth_step + m * rows.column_step];
    }
  }

  Accumulator& sums = take_accumulator(warp, form.columns);
  sums.group = warp.product_groups;
  if (!product.accumulate) std::ranges::fill(sums.columns, Column{});
  add_product(
      sums.columns, std::span(a).first(depth),
      read_shared(warp, access, form.type, product.b, form.transpose_b, 0, form.columns, values.data()));
}

}  // namespace
}  // namespace heedful::emulator

namespace heedful::cuda {

using namespace emulator;

void emulated::mma(DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Fragments own{d, a, {b0, b1}};
  all_together("mma", &own, [type](Warp& warp) { multiply_fragments(warp, type); });
}

void wgmma_fence() {
  all_together("wgmma_fence", nullptr, [](Warp& warp) { warp.product_fenced = true; });
}

void emulated::wgmma(ProductForm form, float* d, const uint32_t* a_registers, uint64_t a, uint64_t b,
                     bool accumulate) {
  Product own{d, a_registers, a, b, accumulate};
  all_together("wgmma", &own, [&](Warp& warp) { issue(warp, form, own); });
}

void wgmma_commit() {
  all_together("wgmma_commit", nullptr, [](Warp& warp) {
    ++warp.product_groups;
    wake(warp.block->warpgroups[warp.index / 4].waiters);
  });
}

void emulated::wgmma_wait(int pending) {
  all_together("wgmma_wait", nullptr, [&](Warp& warp) {
    const uint32_t done = greater<uint32_t>(warp.product_groups, pending) - pending;
    Warpgroup& warpgroup = warp.block->warpgroups[warp.index / 4];
    const auto committed = [done](const Warp& one) { return one.product_groups >= done; };
    wait_until(
        warpgroup.waiters, [&] { return std::ranges::all_of(warpgroup_of(warp), committed); },
        [&] { return concat("its warpgroup to commit wgmma group ", done); });
    if (warpgroup.agent != 0)
      warp.clock.seen[warpgroup.agent] = greater(warp.clock.seen[warpgroup.agent], done);
    for (Accumulator& accumulator : warp.accumulators) {
      if (accumulator.group >= done) continue;
      give_back(accumulator);
      warp.product_fenced = false;
    }
    std::erase_if(warp.accumulators, [done](const Accumulator& one) { return one.group < done; });
  });
}

}  // namespace heedful::cuda
