// Forward-mode and second derivatives on every GPU.
#include "core/derivative_call.h"
#include "cuda/kernels/portable/derivative_params.h"
#include "cuda/portable/launches.h"
#include "cuda/portable/passes.h"

namespace heedful {
namespace cuda::portable {
namespace {

constexpr const char* kHvpHeader = "cuda/kernels/portable/hvp.cuh";

class DerivativeKernels : Launches<DerivativeParams> {
 public:
  DerivativeKernels(Launcher& launcher, const Problem& problem, const Results& results,
                    std::span<const Tangents> directions)
      : Launches(launcher, problem, results, static_cast<int>(1 + directions.size())) {
    for (size_t i = 0; i < directions.size(); ++i) {
      Tangents& t = params_.directions[i] = directions[i];
      t.q = rows_or_zeros(t.q, query_extents(problem, problem.head_dim));
      t.k = rows_or_zeros(t.k, key_extents(problem, problem.head_dim));
      t.v = rows_or_zeros(t.v, key_extents(problem, problem.value_dim));
    }
  }

  void jvp(const Results& derivative) {
    const Destination out = rows_of(derivative.out, query_extents(problem_, problem_.value_dim));
    params_.moved_out = out.view();
    params_.moved_lse = derivative.lse;
    const Tiling t = tiling(Pass::kForward);
    launch(KernelSpec("cuda/kernels/portable/jvp.cuh", "portable::Jvp").set("kDirections", copies() - 1),
           Pass::kForward, t, order_queries(t.own_rows()));
    out.finish(launcher_);
    // Like a residual, lse's derivative is 0 there.
    fill_query_padding(launcher_, problem_, derivative.out, problem_.value_dim, {}, derivative.lse);
  }

  void hvp(const Gradients& gradients) {
    find_deltas(gradients);
    // d_lse does not move, so without sinks a row's terms add up to 0.
    Gradients fixed = gradients;
    fixed.d_lse = {};
    if (const View d_bias = without_vanishing_bias(launcher_, problem_, fixed).d_bias; d_bias.given()) {
      sum_scores(KernelSpec(kHvpHeader, "portable::BiasHvp"), kSumLogitGradients, tiling(Pass::kScoreSums),
                 d_bias, score_extents(problem_, d_bias));
    }
    if (gradients.d_q.given() || gradients.d_sinks.given()) {
      const Destination d_q = rows_of(gradients.d_q, query_extents(problem_, problem_.head_dim));
      params_.d_q = d_q.view();
      if (gradients.d_sinks.given()) params_.sink_deltas = compact_row_values(call(), problem_);
      launch_on_queries(false);
      d_q.finish(launcher_);
      fill_query_padding(launcher_, problem_, gradients.d_q, problem_.head_dim, {}, {});
      sinks_gradient_from_deltas(launcher_, problem_, params_.results, params_.sink_deltas,
                                 gradients.d_sinks);
    }
    if (gradients.d_k.given() || gradients.d_v.given()) {
      sum_over_queries(KernelSpec(kHvpHeader, "portable::KeyHvp").set("kAddsQueryGradients", false),
                       Pass::kKeyGradients, tiling(Pass::kKeyGradients), gradients);
    }
  }

 private:
  // A tangent that is absent is one row of zeros, at a stride of 0.
  View rows_or_zeros(const View& view, const Extents& extents) {
    if (view.given()) return aligned_input(launcher_, view, problem_.dtype(), extents);
    const int64_t floats = round_up<int64_t>(extents.columns, 8);
    const View zeros{.data = call().take<float>(floats), .dtype = problem_.dtype(), .column = 1};
    launcher_.zero(zeros.data, floats * sizeof(float));
    return zeros;
  }

  // The first-order pass's, with fewer scores, since each has a tangent.
  Tiling tiling(Pass pass) const {
    const int room = launcher_.device().shared_bytes / copies() / kPanelBytes * kPanelBytes;
    const auto fits = [&](const Tiling& t) { return shared_map(pass, t).bytes <= room; };
    Tiling t = choose_tiling(pass, problem_, room);
    if (!fits(t)) {
      fail(HEEDFUL_UNSUPPORTED, "this derivative of heads of sizes ", t.head_dim, " and ", t.value_dim,
           " in ", name_of(t.dtype), " needs more shared memory than the device's ",
           launcher_.device().shared_bytes / 1024, " KB");
    }
    const bool is_light = option_load(problem_) == 0 && copies() == 2;
    if (t.fragments > 1 && (t.step == 16 || !is_light)) {
      t.fragments = 1;
      t.step = 32;
      if (!fits(t) || !is_light) t.step = 16;
    } else {
      const int wide = pass == Pass::kForward ? 48 : 32;
      t.step = t.step == 64 && is_light ? wide : 16;
    }
    return t;
  }

  void launch_on_queries(bool sums_deltas) {
    const Tiling t = tiling(Pass::kQueryGradients);
    launch(KernelSpec(kHvpHeader, "portable::QueryHvp").set("kSumsDeltas", sums_deltas),
           Pass::kQueryGradients, t, order_queries(t.own_rows()));
  }

  // In a row with one key dS and its tangent cancel, but for the rounding of out and its tangent.
  bool rounds_lone_keys() const {
    return size_of(problem_.dtype()) == 2 &&
           (problem_.ragged() ||
            may_see_lone_key(problem_, sequence_of(problem_, {}), {0, problem_.queries.rows}));
  }

  void find_deltas(const Gradients& gradients) {
    Gradients given = gradients;
    given.d_out = params_.d_out = aligned_input(launcher_, gradients.d_out, problem_.dtype(),
                                                query_extents(problem_, problem_.value_dim));
    const View deltas = compact_row_values(call(), problem_);
    const View moved = compact_row_values(call(), problem_);
    // All else cancels in the gradient of a bias with no key axis, and would leave the rounding of out.
    const bool sums_rows = gradients.d_bias.given() && gradients.d_bias.column == 0 && problem_.sinks.given();
    params_.only_lone_keys = !problem_.precise_gradients && !sums_rows;
    if (params_.only_lone_keys) {
      row_deltas(launcher_, problem_, params_.results, given, deltas);
      given.d_lse = {};
      row_deltas(launcher_, problem_, {params_.directions[0].out, params_.results.lse, {}}, given, moved);
    }
    if (!params_.only_lone_keys || rounds_lone_keys()) {
      params_.d_lse = gradients.d_lse;
      params_.exact_deltas = deltas;
      params_.exact_moved_deltas = moved;
      launch_on_queries(true);
    }
    params_.deltas = deltas;
    params_.moved_deltas = moved;
  }
};

// The last bit of a huge logit is a factor of its weight, so lse must come from the same products.
Results with_own_lse(Launcher& launcher, Problem problem, const View& out) {
  Call& call = launcher.call();
  Results own{
      .out = {}, .lse = compact_row_values(call, problem), .lse_residual = compact_row_values(call, problem)};
  // The values change those bits only through the slices.
  if (slices_for(problem) == 1) {
    problem.v = {};
    problem.value_dim = 0;
  } else {
    own.out = compact_view(call, problem.dtype(), query_extents(problem, problem.value_dim));
  }
  forward(launcher, problem, own);
  own.out = out;
  return own;
}

template <bool kRenewsLse>
void jvp(const Problem& given, const Results& results, std::span<const Tangents> directions,
         const Results& derivative, Call& call) {
  Launcher launcher(on_fit_device(call));
  const Problem problem = with_function_tables(launcher, given);
  DerivativeKernels(launcher, problem, kRenewsLse ? with_own_lse(launcher, problem, results.out) : results,
                    directions)
      .jvp(derivative);
}

template <bool kRenewsLse>
void hvp(const Problem& given, const Results& results, const Tangents& tangents, const Gradients& gradients,
         Call& call) {
  Launcher launcher(on_fit_device(call));
  const Problem problem = with_function_tables(launcher, given);
  DerivativeKernels(launcher, problem, kRenewsLse ? with_own_lse(launcher, problem, results.out) : results,
                    {&tangents, 1})
      .hvp(gradients);
}

}  // namespace
}  // namespace cuda::portable

const Derivatives& cuda_derivatives(bool renews_lse) {
  static constexpr Derivatives kPlain{cuda::portable::jvp<false>, cuda::portable::hvp<false>};
  static constexpr Derivatives kRenewing{cuda::portable::jvp<true>, cuda::portable::hvp<true>};
  return renews_lse ? kRenewing : kPlain;
}

}  // namespace heedful
