#include "cudnn/limits.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <initializer_list>

#include "cudnn/sizes.h"

namespace heedful::cuda::cudnn {
namespace {

constexpr int kLargestHead = 256;

struct Rule {
  bool broken;
  const char* reason;
};

const char* first_broken(std::initializer_list<Rule> rules) {
  const Rule* rule = std::ranges::find(rules, true, &Rule::broken);
  return rule == rules.end() ? nullptr : rule->reason;
}

bool is_packed(const Problem& p) { return p.queries.offsets.given() || p.keys.offsets.given(); }

const char* option_limit(const Problem& p) {
  const Dropout& dropout = p.dropout;
  const bool drops = dropout.threshold != 0;
  const bool shifted = dropout.origins.given() || std::ranges::count(dropout.origin, 0) != 4 ||
                       dropout.steps[1] != 1 || dropout.steps[2] != 1 || dropout.seeds.inner != 0;
  return first_broken({
      {size_of(p.dtype()) != 2, "cuDNN takes only float16 and bfloat16"},
      {p.mask.given(), "cuDNN takes no mask; a bias of -inf can stand for one"},
      {p.modifiers.any(), "cuDNN takes no score modifier, such as softcap or ALiBi"},
      {p.queries.segments.given(), "cuDNN takes no segments"},
      {p.kv_starts.given(), "cuDNN takes no kv_starts"},
      {p.lookback.given(), "cuDNN takes no lookback"},
      {!band_of(p), "cuDNN needs a window that holds the top-left or the bottom-right diagonal"},
      {p.scale < 0 || !std::isnormal(static_cast<float>(p.scale)), "cuDNN needs a positive scale"},
      {p.bias.given() && p.bias.column == 0, "cuDNN takes no bias that broadcasts over the keys"},
      {p.bias.given() && (is_packed(p) || p.page_table.given()), "cuDNN takes no bias with packing or pages"},
      {p.sinks.inner != 0, "cuDNN takes no sinks that differ between sequences"},
      {p.sinks.given() && p.queries.rows == 1, "cuDNN takes no sinks with one query"},
      {drops && dropout.keep_scale == 0, "cuDNN takes no dropout of 1"},
      {drops && shifted, "cuDNN's dropout takes one seed, and no origin or steps"},
      {drops && p.queries.rows == 1, "cuDNN's dropout is faulty with one query"},
      {p.page_table.given() && (drops || !std::has_single_bit(static_cast<uint32_t>(p.page_size))),
       "cuDNN's pages need a size that is a power of two, and no dropout"},
  });
}

// In elements, from the first to the last, whether it is read in place or repacked.
double span_of(const View& view, const Extents& e) {
  if (!view.given()) return 0;
  const auto reach = [](int64_t stride, int64_t size) {
    return std::abs(static_cast<double>(stride)) * static_cast<double>(size - 1);
  };
  return std::max(reach(view.inner, e.inner) + reach(view.head, e.heads) + reach(view.row, e.rows) +
                      reach(view.column, e.columns),
                  static_cast<double>(e.inner * e.heads * e.rows * e.columns) - 1);
}

const char* size_limit(const Request& request) {
  const Problem& p = request.problem;
  const Gradients& g = request.gradients;
  const Extents q = query_extents(p, p.head_dim);
  const Extents out = query_extents(p, p.value_dim);
  const Extents k = key_extents(p, p.head_dim);
  const Extents v = key_extents(p, p.value_dim);
  const auto scores = [&](const View& view) {
    return span_of(view, {1, view.inner == 0 ? 1 : p.inner_batch, view.head == 0 ? 1 : p.heads,
                          view.row == 0 ? 1 : p.queries.rows, p.keys.rows});
  };
  const double span = std::max({span_of(p.q, q), span_of(g.d_q, q), span_of(p.k, k), span_of(g.d_k, k),
                                span_of(p.v, v), span_of(g.d_v, v), span_of(request.results.out, out),
                                span_of(g.d_out, out), scores(p.bias), scores(g.d_bias)});
  return first_broken({
      {p.outer_batch != 1, "cuDNN has one batch axis"},
      {p.inner_batch == 0 || p.queries.rows == 0 || p.keys.rows < 2,
       "cuDNN needs a sequence, a query and two keys"},
      {p.head_dim % 8 != 0 || p.value_dim % 8 != 0 || std::max(p.head_dim, p.value_dim) > kLargestHead,
       "cuDNN needs head sizes that are multiples of 8, up to 256"},
      {std::max(p.inner_batch, p.heads) > kLongestAxis, "cuDNN takes at most 65,535 sequences and heads"},
      {std::max(p.queries.rows, p.keys.rows) > kMostRows, "cuDNN takes lengths up to 2^24"},
      {span >= kMostElements, "cuDNN is not safe with a tensor that spans 2^31 elements"},
      {request.results.out.dtype != p.dtype(), "cuDNN has no float32 out"},
  });
}

const char* backward_limit(const Request& request) {
  const Problem& p = request.problem;
  const Gradients& g = request.gradients;
  const auto is_fp32 = [](const View& view) { return view.dtype == DType::kFloat32; };
  return first_broken({
      {g.d_lse.given(), "cuDNN takes no gradient of lse"},
      {is_fp32(g.d_out) || is_fp32(g.d_q) || is_fp32(g.d_k) || is_fp32(g.d_v) || is_fp32(g.d_bias),
       "cuDNN has no float32 gradients"},
      {g.d_bias.given() && g.d_bias.row == 0, "cuDNN has no gradient of a bias with one row"},
      {p.bias.given() && p.queries.rows == 1, "cuDNN's backward pass is faulty with a bias and one query"},
      {p.queries.offsets.given() != p.keys.offsets.given(),
       "cuDNN's backward pass needs both queries and keys packed, or neither"},
      {is_packed(p) && (p.head_dim % 16 != 0 || p.value_dim % 16 != 0),
       "cuDNN's packed backward pass needs head sizes that are multiples of 16"},
      {(p.deterministic || g.d_bias.given()) && ShownSizes(request).score_bytes() > kMostScoreBytes,
       "cuDNN would keep every score, over 1 GiB, to be deterministic or to give the bias's gradient"},
  });
}

const char* version_limit(const Request& request, int version) {
  const Problem& p = request.problem;
  const bool backward = request.needs_backward;
  const bool unequal_heads = p.head_dim != p.value_dim && std::min(p.head_dim, p.value_dim) >= 128 &&
                             (p.head_dim != 192 || p.value_dim != 128);
  return first_broken({
      {version >= 91101 && version < 91400 && p.dropout.threshold != 0,
       "dropout is faulty in cuDNN 9.11.1 to 9.13"},
      {version < 91301 && p.sinks.given(), "sinks need cuDNN 9.13.1"},
      {version == 91400 && p.window_left != kUnbounded && p.window_right != 0 && p.keys.rows > 1024,
       "a window that is not causal is faulty in cuDNN 9.14.0 beyond 1,024 keys"},
      {version >= 91100 && backward && unequal_heads,
       "cuDNN's backward pass is faulty from 9.11 for unequal head sizes of 128 or more, except 192 and 128"},
      {version < 91800 && backward && is_packed(p), "the packed backward pass is faulty before cuDNN 9.18"},
  });
}

}  // namespace

const char* known_limit(const Request& request) {
  if (const char* reason = option_limit(request.problem)) return reason;
  if (const char* reason = size_limit(request)) return reason;
  return request.needs_backward ? backward_limit(request) : nullptr;
}

const char* known_limit(const Request& request, int version) {
  const char* reason = known_limit(request);
  return reason != nullptr ? reason : version_limit(request, version);
}

std::optional<Band> band_of(const Problem& p, bool tries_bottom_right_first) {
  if (p.window_left == kUnbounded && p.window_right == kUnbounded) return Band{};
  if (p.diagonals.given()) return std::nullopt;
  const int64_t queries = p.queries.rows;
  const int64_t keys = p.keys.rows;
  // For the window about a diagonal that lies `away` from cuDNN's. A side that hides no key is left out.
  const auto about = [&](int64_t away, bool bottom_right) -> std::optional<Band> {
    const int64_t left = p.window_left - away;
    const int64_t right = p.window_right + away;
    if (left < 0 || right < 0) return std::nullopt;
    Band band;
    if (left < (bottom_right ? keys : queries) - 1) band.left = static_cast<int>(left + 1);
    if (right < (bottom_right ? queries : keys) - 1) band.right = static_cast<int>(right);
    band.bottom_right = bottom_right && (band.left || band.right);
    return band;
  };
  if (p.ragged()) return p.bottom_right ? about(0, true) : about(p.diagonal, false);

  // The top-left form combines with more options, but its sides may follow the lengths.
  const int64_t diagonal = p.bottom_right ? keys - queries : p.diagonal;
  if (tries_bottom_right_first && diagonal != 0 && diagonal == keys - queries) {
    if (const std::optional<Band> band = about(0, true)) return band;
  }
  if (const std::optional<Band> band = about(diagonal, false)) return band;
  return about(diagonal - (keys - queries), true);
}

}  // namespace heedful::cuda::cudnn
