// The CPU back end: which passes make up each operation.
#include "core/backend.h"

#include "cpu/fresh_pages.h"
#include "cpu/instruction_set.h"
#include "cpu/merge.h"
#include "cpu/padding.h"
#include "cpu/passes.h"

namespace heedful {
namespace cpu {
namespace {

template <class Real>
void run(Shared<Real>& shared, std::initializer_list<Pass*> passes) {
  shared.summarise();
  for (Pass* const pass : passes) {
    if (pass != nullptr) pass->run();
    shared.functions.refuse_stray_index();
  }
}

// Of a tensor like q or k.
Extent extent_of(const Problem& problem, const Side& side, int64_t heads) {
  return {problem.outer_batch, side.offsets.given() ? 1 : problem.inner_batch, heads, side.rows};
}

void prepare_gradients(const Team& team, const Problem& problem, const Gradients& gradients) {
  const Extent keys = extent_of(problem, problem.keys, problem.kv_heads);
  map_fresh_pages(team, gradients.d_q, extent_of(problem, problem.queries, problem.heads), problem.head_dim);
  map_fresh_pages(team, gradients.d_k, keys, problem.head_dim);
  map_fresh_pages(team, gradients.d_v, keys, problem.value_dim);
  fill_query_padding(team, problem, {{gradients.d_q, problem.head_dim}});
  fill_key_padding(team, problem, {{gradients.d_k, problem.head_dim}, {gradients.d_v, problem.value_dim}});
}

// A tensor like lse, in the workspace.
template <class Real>
View take_row_numbers(const Problem& problem, Call& call) {
  return take_view<Real>(call, kDType<Real>, extent_of(problem, problem.queries, problem.heads), 1);
}

template <class Real>
Results take_lse(const Problem& problem, Call& call) {
  return {{}, take_row_numbers<Real>(problem, call), take_row_numbers<Real>(problem, call)};
}

constexpr Features kFeatures = {.precise_gradients = true,
                                .batch_invariant = true,
                                .kv_indices = true,
                                .heads_per_slice = true,
                                .functions = true,
                                .max_logits = true,
                                .fp8 = true};

class CpuBackend final : public Backend {
 public:
  Features features() const override { return kFeatures; }
  std::optional<std::string> decline(const Request& /*request*/) const override { return std::nullopt; }

  void forward(const Problem& problem, const Results& results, Call& call) const override {
    with_kernels(problem, [&]<class Real>(const Kernels<Real>& kernels) {
      Shared<Real> shared(problem, kernels, call);
      // Each sequence takes the pass that suits its length, if it may: the decode pass takes no lists, and
      // rounds its logits differently. A caller that keeps the residual will rebuild the weights.
      const bool all_tiled =
          results.lse_residual.given() || problem.batch_invariant || problem.kv_indices.given();
      const bool all_short = problem.queries.longest <= kMostDecodeQueries;
      const bool decodes =
          !all_tiled && (all_short || problem.queries.offsets.given() || problem.queries.lengths.given());
      const auto decode = decodes ? decode_pass(shared, results, call) : nullptr;
      const auto tiled = decodes && all_short
                             ? nullptr
                             : forward_pass(shared, results, decodes ? kMostDecodeQueries : 0, call);
      if (!call.runs()) return;
      map_fresh_pages(shared.team, results.out, extent_of(problem, problem.queries, problem.heads),
                      problem.value_dim);
      fill_query_padding(shared.team, problem,
                         {{results.out, problem.value_dim},
                          {results.lse, 1, true},
                          {results.lse_residual},
                          {results.max_logits, 1, true}});
      run(shared, {tiled.get(), decode.get()});
    });
  }

  void backward(const Problem& problem, const Results& results, const Gradients& gradients,
                Call& call) const override {
    with_kernels(problem, [&]<class Real>(const Kernels<Real>& kernels) {
      Shared<Real> shared(problem, kernels, call);
      const auto pass = backward_pass(shared, results, gradients, call);
      if (!call.runs()) return;
      prepare_gradients(shared.team, problem, gradients);
      run(shared, {pass.get()});
    });
  }
};

class CpuCompanions final : public Companions {
 public:
  Features features() const override { return kFeatures; }

  void scores(const Problem& problem, const View& weights, Call& call) const override {
    with_kernels(problem, [&]<class Real>(const Kernels<Real>& kernels) {
      Shared<Real> shared(problem, kernels, call);
      const Results results = take_lse<Real>(problem, call);
      const auto totals = forward_pass(shared, results, 0, call);
      const auto pass = weights_pass(shared, results, weights, {}, call);
      if (!call.runs()) return;
      fill_with_zeros(shared.team, weights,
                      {problem.outer_batch, problem.inner_batch, problem.heads, problem.queries.longest},
                      problem.keys.longest);
      run(shared, {totals.get(), pass.get()});
    });
  }

  void scores_backward(const Problem& problem, const Gradients& gradients, Call& call) const override {
    with_kernels(problem, [&]<class Real>(const Kernels<Real>& kernels) {
      Shared<Real> shared(problem, kernels, call);
      const Results results = take_lse<Real>(problem, call);
      Gradients with_deltas = gradients;
      with_deltas.d_lse = take_row_numbers<Real>(problem, call);
      const auto totals = forward_pass(shared, results, 0, call);
      const auto deltas = weights_pass(shared, results, {}, with_deltas, call);
      const auto pass = backward_pass(shared, results, with_deltas, call);
      if (!call.runs()) return;
      prepare_gradients(shared.team, problem, gradients);
      run(shared, {totals.get(), deltas.get(), pass.get()});
    });
  }

  void merge(const MergeProblem& problem, const Results& merged, Call& call) const override {
    cpu::merge(problem, merged, call);
  }

  void merge_backward(const MergeProblem& problem, const Gradients& gradients, Call& call) const override {
    cpu::merge_backward(problem, gradients, call);
  }

  std::string info() const override {
    return concat("cpu: ", describe_instruction_sets(), "; ", default_threads(), " threads\n");
  }
};

}  // namespace
}  // namespace cpu

const Backend& cpu_backend() {
  static const cpu::CpuBackend kBackend;
  return kBackend;
}

const Companions& cpu_companions() {
  static const cpu::CpuCompanions kCompanions;
  return kCompanions;
}

}  // namespace heedful
