// A call of the C ABI whose tensors and settings arrive by name, as XLA's and Paddle's operators get them.
// python/heedful/_named_call.py writes the settings. This is C++17, since Paddle's headers are.
#pragma once

#include <charconv>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "heedful/heedful.h"

namespace heedful::bindings {

enum class Pass { kForward, kBackward, kScores, kScoresBackward, kMerge, kMergeBackward };

struct Failure : std::runtime_error {
  Failure(heedful_status code, const std::string& text) : std::runtime_error(text), status(code) {}
  heedful_status status;
};

inline void check(heedful_status status) {
  if (status != HEEDFUL_OK) throw Failure(status, heedful_last_error());
}

// Removes the text up to the separator from `text`, and returns it.
inline std::string_view take_word(std::string_view& text, char separator = ' ') {
  const std::string_view word = text.substr(0, text.find(separator));
  text.remove_prefix(word.size() < text.size() ? word.size() + 1 : word.size());
  return word;
}

class NamedCall {
 public:
  // `settings` is like "causal=1 scale=0.125".
  NamedCall(Pass pass, std::string_view settings) : pass_(pass) {
    problem_.struct_size = sizeof(problem_);
    results_.struct_size = sizeof(results_);
    gradients_.struct_size = sizeof(gradients_);
    while (!settings.empty()) {
      std::string_view value = take_word(settings);
      const std::string_view name = take_word(value, '=');
      set(name, value);
    }
  }

  // The names are those of the ABI's fields. A part of a merge is like "outs.0".
  heedful_tensor& tensor(std::string_view name) {
    if (name.find('.') != std::string_view::npos) {
      const std::pair<std::string_view, std::vector<heedful_tensor>*> lists[] = {
          {"outs", &outs_}, {"lses", &lses_}, {"d_outs", &d_outs_}, {"d_lses", &d_lses_}};
      std::vector<heedful_tensor>& list = *required(lists, take_word(name, '.'));
      const auto index = parse<uint32_t>(name);
      if (index >= list.size()) list.resize(size_t{index} + 1);
      return list[index];
    }
    heedful_problem& p = problem_;
    const std::pair<std::string_view, heedful_tensor*> fields[] = {
        {"q", &p.q},
        {"k", &p.k},
        {"v", &p.v},
        {"bias", &p.bias},
        {"sinks", &p.sinks},
        {"mask", &p.mask},
        {"alibi", &p.alibi},
        {"diagonals", &p.diagonals},
        {"q_lengths", &p.q_lengths},
        {"kv_lengths", &p.kv_lengths},
        {"kv_starts", &p.kv_starts},
        {"q_segments", &p.q_segments},
        {"kv_segments", &p.kv_segments},
        {"q_offsets", &p.q_offsets},
        {"kv_offsets", &p.kv_offsets},
        {"page_table", &p.page_table},
        {"seeds", &p.seeds},
        {"dropout_origins", &p.dropout_origins},
        {"out", &results_.out},
        {"lse", &results_.lse},
        {"lse_residual", &results_.lse_residual},
        {"weights", &results_.out},
        {"d_weights", &gradients_.d_out},
        {"d_out", &gradients_.d_out},
        {"d_lse", &gradients_.d_lse},
        {"d_q", &gradients_.d_q},
        {"d_k", &gradients_.d_k},
        {"d_v", &gradients_.d_v},
        {"d_bias", &gradients_.d_bias},
        {"d_sinks", &gradients_.d_sinks},
    };
    return *required(fields, name);
  }

  // allocate(bytes) gives the workspace, which the caller keeps until this returns.
  template <class Allocate>
  void run(heedful_context context, const Allocate& allocate) {
    context.struct_size = sizeof(context);
    context.action = HEEDFUL_MEASURE;
    // A graph cannot carry the forward pass's choice of back end, on which the dropout mask depends. The same
    // question has the same answer.
    if (pass_ == Pass::kBackward && problem_.dropout > 0) {
      results_.for_backward = 1;
      check(heedful_forward(&problem_, &results_, &context));
    }
    check(invoke(context));
    if (context.workspace_bytes > 0) context.workspace = allocate(context.workspace_bytes);
    context.action = HEEDFUL_RUN;
    check(invoke(context));
  }

 private:
  template <class Field, size_t kCount>
  static Field* find(const std::pair<std::string_view, Field*> (&fields)[kCount], std::string_view name) {
    for (const auto& [known, field] : fields) {
      if (known == name) return field;
    }
    return nullptr;
  }

  template <class Field, size_t kCount>
  static Field* required(const std::pair<std::string_view, Field*> (&fields)[kCount], std::string_view name) {
    if (Field* field = find(fields, name)) return field;
    throw Failure(HEEDFUL_INVALID_ARGUMENT,
                  "'" + std::string(name) + "' is unknown; was this graph made by a later heedful?");
  }

  template <class Number>
  static Number parse(std::string_view text) {
    Number number{};
    if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
      throw Failure(HEEDFUL_INVALID_ARGUMENT, "the setting '" + std::string(text) + "' is not a number");
    }
    return number;
  }

  void set(std::string_view name, std::string_view value) {
    heedful_problem& p = problem_;
    const std::pair<std::string_view, heedful_optional_int*> integers[] = {
        {"window_left", &p.window_left},
        {"window_right", &p.window_right},
        {"diagonal", &p.diagonal},
        {"mask_block_rows", &p.mask_block_rows},
        {"mask_block_keys", &p.mask_block_keys},
        {"max_q_len", &p.max_q_len},
        {"max_kv_len", &p.max_kv_len},
        {"seed", &p.seed},
    };
    const std::pair<std::string_view, int32_t*> flags[] = {{"causal", &p.causal},
                                                           {"deterministic", &p.deterministic},
                                                           {"allow_tf32", &p.allow_tf32},
                                                           {"for_backward", &results_.for_backward}};
    if (heedful_optional_int* integer = find(integers, name)) {
      *integer = {1, parse<int64_t>(value)};
    } else if (name == "scale" || name == "softcap") {
      (name == "scale" ? p.scale : p.softcap) = heedful_optional_real{1, parse<double>(value)};
    } else if (name == "dropout") {
      p.dropout = parse<double>(value);
    } else if (name == "dropout_origin") {
      for (int64_t& origin : p.dropout_origin) origin = parse<int64_t>(take_word(value, ','));
    } else if (name == "dropout_steps") {
      for (heedful_optional_int& step : p.dropout_steps) step = {1, parse<int64_t>(take_word(value, ','))};
    } else if (name == "backend" || name == "disable") {
      heedful_backend backend = HEEDFUL_BACKEND_AUTO;
      check(heedful_backend_from_name(std::string(value).c_str(), &backend));
      if (name == "backend") p.backend = backend;
      if (name == "disable") p.disabled_backends |= 1U << backend;
    } else {
      *required(flags, name) = parse<int32_t>(value);
    }
  }

  heedful_status invoke(heedful_context& context) {
    const heedful_parts parts = {sizeof(heedful_parts), static_cast<int64_t>(outs_.size()),
                                 outs_.data(),          lses_.data(),
                                 d_outs_.data(),        d_lses_.data()};
    switch (pass_) {
      case Pass::kForward:
        results_.backend = HEEDFUL_BACKEND_AUTO;
        return heedful_forward(&problem_, &results_, &context);
      case Pass::kBackward:
        return heedful_backward(&problem_, &results_, &gradients_, &context);
      case Pass::kScores:
        return heedful_scores(&problem_, &results_.out, &context);
      case Pass::kScoresBackward:
        return heedful_scores_backward(&problem_, &gradients_, &context);
      case Pass::kMerge:
        return heedful_merge(&parts, &results_, &context);
      case Pass::kMergeBackward:
        break;
    }
    return heedful_merge_backward(&parts, &gradients_, &context);
  }

  Pass pass_;
  heedful_problem problem_{};
  heedful_results results_{};
  heedful_gradients gradients_{};
  std::vector<heedful_tensor> outs_, lses_, d_outs_, d_lses_;
};

}  // namespace heedful::bindings
