// One call to test, written as words like "dtype=bf16 T=200 S=300 causal=1 bias=1,H,T,S".
#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace harness {

// case.cpp explains each field; `attention_case --help` prints that.
struct Case {
  std::string backend = "cpu";
  std::string op = "attention";
  std::string dtype = "bf16";
  std::string cache, scales;
  int64_t fp8_q = 0;
  std::optional<int64_t> outer;
  std::optional<int64_t> batch = 1;
  int64_t rows = 64;
  std::optional<int64_t> keys;
  int64_t heads = 1;
  std::optional<int64_t> kv_heads;
  int64_t head_dim = 64;
  std::optional<int64_t> value_dim;
  int64_t latent = 0;
  int64_t parts = 2;

  std::optional<double> scale, softcap;
  int64_t causal = 0;
  std::optional<int64_t> left, right, diagonal;
  std::string diagonals, lookback, bias, mask, alibi, sinks;
  double holes = 0;
  std::string additive;
  std::string pattern = "tiles";
  std::optional<int64_t> block_rows, block_keys;
  std::string indices;
  int64_t index_count = 4;
  std::optional<int64_t> index_rows, index_keys;
  std::string score_mod, mask_mod;
  std::optional<int64_t> program;

  std::string q_lengths, kv_lengths, kv_starts, q_packed, kv_packed;
  int64_t margin = 0;
  int64_t segments = 0;
  std::string ids = "runs";
  int64_t page = 0;
  std::string unseen;
  std::optional<int64_t> max_q_len, max_kv_len;

  double dropout = 0;
  std::string seeds, origin, origins, steps;

  int64_t backward = 1;
  int64_t d_lse = 0;
  int64_t max_logits = 0;
  int64_t deterministic = 0;
  int64_t precise = 0;
  int64_t invariant = 0;
  int64_t tf32 = 0;
  std::string omit, fp32, int64, expand;
  std::string layout = "compact";
  std::string far;
  int64_t far_axis = 0;
  int64_t far_stride = 0;

  double gain = 1;
  double shift = 0;
  double offset = 0;
  std::string offset_by = "call";
  int64_t poison = 1;
  int64_t seed = 0;
  int64_t threads = 0;
  int64_t repeats = 0;

  int64_t outer_size() const { return outer.value_or(1); }
  int64_t inner_size() const { return batch.value_or(1); }
  int64_t key_count() const { return keys.value_or(rows); }
  int64_t kv_head_count() const { return kv_heads.value_or(heads); }
  int64_t value_size() const { return value_dim.value_or(head_dim); }
  bool on_gpu() const { return backend != "cpu"; }
  bool may_weigh_in_fp8() const { return fp8_q != 0 && backend == "hopper" && op == "attention"; }
  bool has_backward() const { return backward != 0 && page == 0 && cache.empty(); }
};

// Later words override earlier ones. Throws std::invalid_argument.
Case parse_case(const std::string& words, Case start = {});
// The words that differ from the defaults.
std::string to_words(const Case& test);
std::string case_help();

std::vector<std::string> split(const std::string& list);
std::vector<int64_t> integers_in(const std::string& list);
bool lists(const std::string& list, const std::string& name);

template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::ostringstream stream;
  (stream << ... << pieces);
  return stream.str();
}

}  // namespace harness
