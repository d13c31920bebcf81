#include "cuda/portable/passes.h"

#include <cmath>

#include "cuda/decode/decode.h"
#include "cuda/portable/launches.h"
#include "cuda/portable/on_chip_sums.h"

namespace heedful::cuda::portable {
namespace {

// The kernels of one call.
class Kernels : Launches<CapturedParams> {
 public:
  using Launches::Launches;

  void forward(bool mixed) {
    const Results results = params_.results;
    const Destination destination = rows_of(results.out, query_extents(problem_, problem_.value_dim));
    params_.results.out = destination.view();
    params_.fewest_queries = mixed ? kMostDecodedQueries + 1 : 0;
    const Tiling t = tiling(Pass::kForward);
    launch(KernelSpec("cuda/kernels/portable/forward.cuh", "portable::Forward")
               .set("kMaxLogits", results.max_logits.given()),
           Pass::kForward, t, order_queries(t.own_rows()));
    destination.finish(launcher_);
    if (mixed) {
      decode_short_sequences(launcher_, problem_, results);
    } else {
      fill_query_padding(launcher_, problem_, results.out, problem_.value_dim, results.lse,
                         results.lse_residual);
    }
  }

  void weights(const View& weights) { sum_scores(kSumWeights, weights, score_extents(problem_, weights)); }

  void correct_deltas(const DeltaCorrection& correction) {
    if (gathers_in_backward(problem_, launcher_.device())) {
      gather_delta_correction(launcher_, problem_, params_.results, correction);
      return;
    }
    params_.d_out = correction.d_out.view;
    params_.correction = correction;
    const Tiling t = tiling(Pass::kDeltas);
    launch(KernelSpec("cuda/kernels/portable/correct_deltas.cuh", "portable::CorrectDeltas"), Pass::kDeltas,
           t, order_queries(t.own_rows()));
  }

  void backward(const Gradients& gradients) {
    find_deltas(gradients);
    sinks_gradient_from_deltas(launcher_, problem_, params_.results, params_.deltas, gradients.d_sinks);
    sum_captured_gradients(gradients.d_captured);
    if (gradients.d_bias.given())
      sum_scores(kSumLogitGradients, gradients.d_bias, score_extents(problem_, gradients.d_bias));

    if (gathers_in_backward(problem_, launcher_.device())) {
      Gradients aligned = gradients;
      aligned.d_out = params_.d_out;
      gather_gradients(launcher_, problem_, params_.results, aligned, params_.deltas);
      return;
    }
    const Destination d_q = rows_of(gradients.d_q, query_extents(problem_, problem_.head_dim));
    params_.d_q = d_q.view();
    const bool of_keys = gradients.d_k.given() || gradients.d_v.given();
    const bool joined = of_keys && gradients.d_q.given() && can_join_gradients(problem_);
    if (of_keys) key_gradients(gradients, joined);
    if (gradients.d_q.given() && !joined) {
      const Tiling t = tiling(Pass::kQueryGradients);
      launch(KernelSpec("cuda/kernels/portable/query_gradients.cuh", "portable::QueryGradients"),
             Pass::kQueryGradients, t, order_queries(t.own_rows()));
    }
    d_q.finish(launcher_);
    fill_query_padding(launcher_, problem_, gradients.d_q, problem_.head_dim, {}, {});
  }

  void captured_gradients(const Gradients& gradients) {
    find_deltas(gradients);
    sum_captured_gradients(gradients.d_captured);
  }

 private:
  Tiling tiling(Pass pass) const { return choose_tiling(pass, problem_, launcher_.device().shared_bytes); }
  bool has_vector_atomics() const { return launcher_.device().arch >= 90; }

  void find_deltas(const Gradients& gradients) {
    const View deltas = compact_row_values(call(), problem_);
    if (problem_.value_dim == 0) {
      params_.d_out = gradients.d_out;
      sum_scores(kSumDeltas, deltas,
                 {problem_.outer_batch, problem_.inner_batch, problem_.heads, problem_.queries.longest, 1});
    } else {
      Gradients aligned = gradients;
      aligned.d_out = aligned_input(launcher_, gradients.d_out, problem_.dtype(),
                                    query_extents(problem_, problem_.value_dim));
      params_.d_out = aligned.d_out;
      // Precise gradients have corrected the plain delta already.
      const bool in_tf32 =
          problem_.allow_tf32 && problem_.dtype() == DType::kFloat32 && !problem_.precise_gradients;
      row_deltas(launcher_, problem_, params_.results, aligned, deltas, in_tf32);
    }
    params_.deltas = deltas;
  }

  void sum_captured_gradients(const CapturedGradient* results) {
    if (results == nullptr) return;
    constexpr const char* kHeader = "cuda/kernels/portable/captured_gradients.cuh";
    const int wanted = clear_captured_sums(results);
    if (wanted == 0) return;
    const Tiling t = tiling(Pass::kCapturedGradients);
    KernelSpec spec(kHeader, "portable::CapturedGradients");
    spec.set("kWantedTensors", wanted).set("kDeterministic", problem_.deterministic);
    const int room = launcher_.device().shared_bytes - shared_map(Pass::kCapturedGradients, t).bytes;
    const int table_bytes = place_on_chip(params_, *launcher_.captured(), wanted, t, room);
    for (const bool finds_largest : {true, false}) {
      params_.finds_largest = finds_largest;
      if (problem_.deterministic || !finds_largest)
        launch(spec, Pass::kCapturedGradients, t, order_queries(t.own_rows()), table_bytes);
    }
    for (int n = 0; n < Captured::kTensors && problem_.deterministic; ++n) {
      if ((wanted >> n & 1) == 0) continue;
      launcher_.launch(
          KernelSpec(kHeader, "portable::FinishCapturedGradient"),
          {.blocks = lesser<int64_t>(ceil_div<int64_t>(results[n].elements, kSupportThreads), 1 << 16),
           .threads = kSupportThreads},
          FinishCapturedParams{params_.captured_sums[n], static_cast<float*>(results[n].data),
                               results[n].elements});
    }
  }

  // Returns a bit for each tensor whose gradient is wanted, and may be other than 0.
  int clear_captured_sums(const CapturedGradient* results) {
    int wanted = 0;
    for (int n = 0; n < Captured::kTensors; ++n) {
      const int64_t elements = results[n].elements;
      if (elements == 0) continue;
      launcher_.zero(results[n].data, elements * sizeof(float));
      const Function* function = problem_.modifiers.score_mod;
      if (function == nullptr || std::ranges::count(function->partials, n, &Partial::tensor) == 0) continue;
      wanted |= 1 << n;
      CapturedSums& to = params_.captured_sums[n] = {results[n].data};
      if (!problem_.deterministic) continue;
      to = {call().take<int64_t>(elements), call().take<uint32_t>(elements)};
      launcher_.zero(to.sums, elements * sizeof(int64_t));
      launcher_.zero(to.largest, elements * sizeof(uint32_t));
    }
    return wanted;
  }

  void key_gradients(const Gradients& gradients, bool joined) {
    constexpr const char* kHeader = "cuda/kernels/portable/key_gradients.cuh";
    const Pass pass = joined ? Pass::kAllGradients : Pass::kKeyGradients;
    const Tiling t = tiling(pass);
    if (joined) clear_query_sums(t.step);
    sum_over_queries(KernelSpec(kHeader, "portable::KeyGradients")
                         .set("kAddsQueryGradients", joined)
                         .set("kVectorAtomics", has_vector_atomics()),
                     pass, t, gradients);
    if (joined) {
      launch(KernelSpec(kHeader, "portable::FinishQueryGradients")
                 .set("kType", t.dtype)
                 .set("kHeadDim", t.head_dim)
                 .set("kStep", t.step)
                 .set("kVectorAtomics", has_vector_atomics()),
             {.blocks = order_queries(t.step), .threads = 2 * t.step});
    }
  }

  void clear_query_sums(int tile_rows) {
    const Extents extents = query_extents(problem_, round_up(problem_.head_dim, 16));
    const int64_t line_floats =
        tiles_of_line(problem_, problem_.queries, tile_rows) * tile_rows * extents.columns;
    const int64_t floats = extents.outer * extents.inner * extents.heads * line_floats;
    params_.query_sums = {call().take<float>(floats), line_floats, tile_rows,
                          static_cast<int32_t>(extents.columns)};
    launcher_.zero(params_.query_sums.data, floats * sizeof(float));
  }

  void sum_scores(int what, const View& result, const Extents& extents) {
    Launches::sum_scores(KernelSpec("cuda/kernels/portable/score_sums.cuh", "portable::ScoreSums"), what,
                         tiling(Pass::kScoreSums), result, extents);
  }
};

// The gradient of a bias with no key axis is a row's sum of dS, in which all else cancels.
bool corrects_all_rows(const Problem& problem, const Gradients& gradients) {
  if (problem.precise_gradients) return true;
  return size_of(problem.dtype()) == 2 && gradients.d_bias.given() && gradients.d_bias.column == 0 &&
         !bias_gradient_vanishes(problem, gradients);
}

// A row with one key has a dS that cancels too, and dropout's factor rounds its out.
bool rounds_lone_values(const Problem& problem, const Results& results) {
  int exponent = 0;
  const bool exact_factor = std::frexp(problem.dropout.keep_scale, &exponent) <= 0.5;
  if (exact_factor || size_of(results.out.dtype) != 2) return false;
  return problem.ragged() || may_see_lone_key(problem, sequence_of(problem, {}), {0, problem.queries.rows});
}

}  // namespace

void forward(Launcher& launcher, const Problem& problem, const Results& results) {
  Kernels(launcher, problem, results).forward(false);
}

void forward_of_mixed_batch(Launcher& launcher, const Problem& problem, const Results& results) {
  Kernels(launcher, problem, results).forward(true);
}

void backward(Launcher& launcher, const Problem& problem, const Results& results,
              const Gradients& gradients) {
  Kernels(launcher, problem, results).backward(without_vanishing_bias(launcher, problem, gradients));
}

void captured_gradients(Launcher& launcher, const Problem& problem, const Results& results,
                        const Gradients& gradients) {
  if (gradients.d_captured != nullptr) Kernels(launcher, problem, results).captured_gradients(gradients);
}

Gradients with_exact_deltas(Launcher& launcher, const Problem& problem, const Results& results,
                            const Gradients& gradients) {
  const bool all_rows = corrects_all_rows(problem, gradients);
  if (!all_rows && !rounds_lone_values(problem, results)) return gradients;
  const Extents extents = query_extents(problem, problem.value_dim);
  Gradients exact = without_vanishing_bias(launcher, problem, gradients);
  exact.d_out = aligned_input(launcher, gradients.d_out, problem.dtype(), extents);
  exact.d_lse = compact_row_values(launcher.call(), problem);
  const DeltaCorrection correction{.out = {results.out, rows_are_aligned(results.out, extents)},
                                   .d_out = {exact.d_out, true},
                                   .d_lse = gradients.d_lse,
                                   .corrected = exact.d_lse,
                                   .only_lone_keys = !all_rows};
  Kernels(launcher, problem, results).correct_deltas(correction);
  return exact;
}

bool only_lone_positions_round(const Problem& problem, const Results& results, const Gradients& gradients) {
  return !tables_hide_keys(problem) && !corrects_all_rows(problem, gradients) &&
         rounds_lone_values(problem, results);
}

void weights(Launcher& launcher, const Problem& problem, const Results& results, const View& weights) {
  Kernels(launcher, problem, results).weights(weights);
}

}  // namespace heedful::cuda::portable
