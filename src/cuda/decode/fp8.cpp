#include "cuda/decode/fp8.h"

#include <algorithm>
#include <tuple>

#include "cuda/decode/decode.h"
#include "cuda/decode/plan.h"
#include "cuda/support/destination.h"

namespace heedful::cuda {
namespace {

// A copy moves five times the bytes, and pays once the decode kernel would read each key for several tiles.
// With lists it would also hold keys that none names.
int32_t most_direct_queries(const Problem& problem) {
  const int rows = std::max(problem.head_dim, problem.value_dim) > 256 ? 64 : 128;
  const auto queries = static_cast<int32_t>(rows / problem.group());
  return problem.kv_indices.given() ? std::max(queries, kMostDecodedQueries) : queries;
}

// By the hint. Without one, packed sequences count as having a query each.
int64_t longest_queries(const Problem& problem) {
  const Side& side = problem.queries;
  if (!side.offsets.given()) return side.typical;
  return std::min<int64_t>(side.typical, side.rows - (problem.inner_batch - 1));
}

int64_t pages_for_all(const Problem& problem) {
  return problem.sequences() * ceil_div(std::min(problem.keys.longest, problem.keys.rows), problem.page_size);
}

// Only the device knows the lengths, and a server's page table has room for far more keys than it names.
int64_t pages_worth_taking(const Problem& problem, int32_t most_direct) {
  constexpr int64_t kMostBytes = int64_t{1} << 30;
  int64_t sequences = problem.sequences();
  if (problem.queries.offsets.given())
    sequences = std::min(sequences, problem.outer_batch * (problem.queries.rows / (most_direct + 1)));
  const int64_t each = ceil_div(problem.keys.typical, problem.page_size);
  const int64_t affordable =
      kMostBytes / 2 / (problem.head_dim + problem.value_dim) / problem.kv_heads / problem.page_size;
  return std::min({sequences * each, std::max(affordable, each), problem.pool_pages});
}

bool one_copy_serves_both(const Problem& problem) {
  const auto fields = [](const Fp8Scale& x) {
    return std::tie(x.data, x.given, x.outer, x.inner, x.kv_head);
  };
  return decoding::is_latent(problem) && !problem.q_scale.given &&
         fields(problem.k_scale) == fields(problem.v_scale);
}

Problem with_widened_queries(Launcher& launcher, Problem problem) {
  if (!is_fp8(problem.dtype())) return problem;
  problem.q =
      aligned_input(launcher, problem.q, widened(problem.dtype()), query_extents(problem, problem.head_dim));
  return problem;
}

constexpr const char* kHeader = "cuda/kernels/decode/widen.cuh";
constexpr int kWarps = kSupportThreads / 32;

View integers(Call& call, const Problem& problem, int64_t columns) {
  return compact_view(call, DType::kInt32, {problem.outer_batch, problem.inner_batch, 1, 1, columns});
}

// A paged cache's copy has room for `pages`, and any other for all keys.
CopyPlan plan_copy(Launcher& launcher, const Problem& problem, int32_t most_direct, int64_t pages,
                   int key_tile = 0) {
  Call& call = launcher.call();
  CopyPlan plan{.problem = problem,
                .page_size = Divisor(problem.page_size),
                .inner_batch = Divisor(problem.inner_batch),
                .key_tile = key_tile,
                .most_direct_queries = most_direct,
                .copied_lengths = integers(call, problem, 1),
                .direct_lengths = integers(call, problem, 1),
                .origins = call.take<int64_t>(problem.sequences()),
                .ends = call.take<int64_t>(problem.sequences())};
  if (problem.page_table.given()) {
    plan.room = std::clamp<int64_t>(pages, 1, INT32_MAX) * problem.page_size;
  } else if (key_tile > 0) {
    plan.room =
        problem.keys.rows * (problem.keys.offsets.given() ? problem.outer_batch : problem.sequences());
  }
  if (key_tile > 0) plan.room = round_up<int64_t>(plan.room + problem.sequences() * (key_tile - 1), key_tile);
  launcher.launch(KernelSpec(kHeader, "decoding::PlanCopy"),
                  {.blocks = problem.sequences() > 0 ? 1 : 0,
                   .threads = kSupportThreads,
                   .shared_bytes = kWarps * sizeof(int64_t)},
                  plan);
  return plan;
}

// The plan's problem, on a copy in 16 bits.
Problem widen_keys(Launcher& launcher, const CopyPlan& plan) {
  Call& call = launcher.call();
  const Problem& problem = plan.problem;
  WidenParams params{.plan = plan, .k = {}, .v = {}, .page_table = {}};
  Problem wide = problem;
  wide.q_scale = wide.k_scale = wide.v_scale = {};
  if (problem.page_table.given()) {
    wide.pool_pages = plan.room / problem.page_size;
    wide.page_table = params.page_table = integers(call, problem, problem.keys.rows / problem.page_size);
  }
  const auto copy_of = [&](const View& view, int columns) {
    return WidenedTensor{compact_view(call, problem.dtype(), key_extents(wide, columns)),
                         Divisor(ceil_div(columns, kPiece)),
                         rows_are_aligned(view, key_extents(problem, columns))};
  };
  params.k = copy_of(problem.k, problem.head_dim);
  const bool latent = problem.v.given() && one_copy_serves_both(problem);
  if (problem.v.given() && !latent) params.v = copy_of(problem.v, problem.value_dim);
  wide.k = params.k.to;
  wide.v = latent ? params.k.to : params.v.to;

  const Extents keys = key_extents(wide, 1);
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(keys.outer * keys.inner * keys.rows, kWarps),
                                           8 * launcher.device().multiprocessors);
  launcher.launch(KernelSpec(kHeader, "decoding::Widen").set("kType", problem.dtype()),
                  {.blocks = problem.sequences() > 0 ? blocks : 0, .threads = kSupportThreads}, params);
  return wide;
}

// The passes write q's dtype, widened, or fp32. But fp8 queries may also ask for fp16.
template <class Run>
void with_writable_out(Launcher& launcher, const Problem& problem, Results results, Run run) {
  if (results.out.dtype == widened(problem.dtype()) || results.out.dtype == DType::kFloat32) {
    run(results);
    return;
  }
  const auto out = Destination::of_rows(launcher.call(), results.out, DType::kFloat32,
                                        query_extents(problem, problem.value_dim));
  results.out = out.view();
  run(results);
  out.finish(launcher);
}

}  // namespace

void forward_or_widen(Launcher& launcher, const Problem& given, const Results& results, ForwardPass pass) {
  if (!is_fp8(given.k.dtype)) {
    pass.run(launcher, given, results);
    return;
  }
  if (!fits_decode(given)) {
    const Problem wide = with_widened_inputs(launcher, given);
    with_writable_out(launcher, wide, results, [&](const Results& to) { pass.run(launcher, wide, to); });
    return;
  }
  Problem problem = given;
  const int32_t most_direct = most_direct_queries(problem);
  // The two ways round differently, so batch invariance can have only one.
  if (pass.decodes || problem.batch_invariant || longest_queries(problem) <= most_direct ||
      problem.sequences() == 0 || problem.keys.rows == 0) {
    decode(launcher, problem, results);
    return;
  }

  const bool in_fp8 = pass.fp8_key_tile > 0;
  if (!in_fp8) problem = with_widened_queries(launcher, problem);
  const bool paged = problem.page_table.given();
  const int64_t pages = paged ? pages_worth_taking(problem, most_direct) : 0;
  const bool mixed = mixes_decodes_and_prefills(problem);
  const bool divides = mixed || (paged && pages < pages_for_all(problem));
  const CopyPlan plan = plan_copy(launcher, problem, divides ? most_direct : 0, pages, pass.fp8_key_tile);
  Problem copied = in_fp8 ? problem : widen_keys(launcher, plan);
  if (divides) copied.queries.lengths = plan.copied_lengths;
  with_writable_out(launcher, copied, results, [&](const Results& to) {
    in_fp8 ? pass.run_in_fp8(launcher, copied, plan, to) : pass.run(launcher, copied, to);
  });
  if (!divides) return;

  // To the pass above, the other sequences were padding.
  problem.queries.lengths = plan.direct_lengths;
  if (mixed) problem.queries.typical = 1;
  decode_without_padding(launcher, problem, results);
}

Problem with_widened_inputs(Launcher& launcher, const Problem& problem) {
  if (!is_fp8(problem.k.dtype)) return problem;
  const int64_t pages = problem.page_table.given() ? pages_for_all(problem) : 0;
  return widen_keys(launcher, plan_copy(launcher, with_widened_queries(launcher, problem), 0, pages));
}

}  // namespace heedful::cuda
