// The tensor cores. A warp's part of a wgmma is computed when it is issued, but its registers hold NaNs until
// the wait, and its operands in shared memory count as being read until then.
#include <algorithm>
#include <cstring>

#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "machine.h"

namespace heedful::emulator {
namespace {

using cuda::emulated::ProductForm;

constexpr int kDepth = 16;
constexpr int kMostColumns = 256;
constexpr auto kAllBusy = [] {
  std::array<uint32_t, kMostColumns / 2> registers{};
  registers.fill(0x7fdeadaa);  // a NaN that no arithmetic gives
  return registers;
}();

int depth_of(DType type) { return 8 * elements_in_word(type); }

// Reads `count` of M or N from `first` on, in the order of the operand's major axis.
Factor read_shared(Warp& warp, const Access& access, DType type, uint64_t descriptor, bool transposed,
                   int first, int count, float* values) {
  if (descriptor >> 46 != 1 << 16)
    fault("only descriptors with the 128-byte swizzle and no base offset are emulated");
  const auto field = [&](int shift) { return static_cast<uint32_t>(descriptor >> shift & 0x3fff) << 4; };
  const uint32_t start = field(0);
  const uint32_t leading = field(16);
  const uint32_t stride = field(32);

  std::array<uint32_t, size_t{kMostColumns} * 2> addresses;
  size_t cells = 0;
  const auto read_eight = [&](uint32_t offset) { addresses[cells++] = swizzled(start + offset); };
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
  std::array<uint32_t, 4 * addresses.size()> words;
  warp.block->shared->read_cells(std::span(addresses).first(cells), access, warp.clock, words.data());
  widen_words(type, std::span(words).first(4 * cells), values);
  return transposed ? Factor{values, count, 1} : Factor{values, 1, depth_of(type)};
}

struct Fragments {
  float* d;
  const uint32_t* a;
  std::array<uint32_t, 2> b;
};

void multiply_fragments(Warp& warp, DType type) {
  Fragment d;
  Fragment a;
  std::array<uint32_t, 2 * kLanes> b;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = warp.operands<Fragments>(lane);
    copy_four(d[lane].data(), own.d);
    copy_four(a[lane].data(), own.a);
    b[2 * lane] = own.b[0];
    b[2 * lane + 1] = own.b[1];
  }
  add_fragments(type, d, a, b);
  for (int lane = 0; lane < kLanes; ++lane) copy_four(warp.operands<Fragments>(lane).d, d[lane].data());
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
    taken.registers[lane] = warp.operands<Product>(lane).d;
    std::array<float, kMostColumns / 2> copy;
    std::memcpy(copy.data(), taken.registers[lane], columns / 2 * sizeof(float));
    std::memcpy(taken.registers[lane], kAllBusy.data(), columns / 2 * sizeof(float));
    place_registers(copy.data(), lane, taken.columns);
  }
  return taken;
}

void give_back(Accumulator& accumulator) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const size_t bytes = accumulator.columns.size() / 2 * sizeof(float);
    if (std::memcmp(accumulator.registers[lane], kAllBusy.data(), bytes) != 0)
      fault("missing wait: an accumulator was written while in flight");
    std::array<float, kMostColumns / 2> copy;
    fill_registers(copy.data(), lane, accumulator.columns);
    std::memcpy(accumulator.registers[lane], copy.data(), bytes);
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
  if (depth != kDepth && (form.transpose_a || form.transpose_b))
    fault("only 16-bit operands may be MN-major");
  std::array<float, size_t{kMostColumns} * 2 * kDepth> values;
  std::array<Column, 2 * kDepth> a;
  if (product.a_registers != nullptr) {
    if (!warp.product_fenced) fault("missing wgmma_fence before a product with A in registers");
    Fragment registers;
    for (int lane = 0; lane < kLanes; ++lane)
      copy_four(registers[lane].data(), warp.operands<Product>(lane).a_registers);
    read_a(form.type, registers, a);
  } else {
    read_a(read_shared(warp, access, form.type, product.a, form.transpose_a, warp.index % 4 * 16, 16,
                       values.data()),
           std::span(a).first(depth));
  }

  Accumulator& sums = take_accumulator(warp, form.columns);
  sums.group = warp.product_groups;
  if (!product.accumulate) std::memset(sums.columns.data(), 0, std::span(sums.columns).size_bytes());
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
