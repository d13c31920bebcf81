#include "harness/case.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>
#include <variant>

namespace harness {
namespace {

struct Field {
  const char* name;
  std::variant<std::string Case::*, int64_t Case::*, double Case::*, std::optional<int64_t> Case::*,
               std::optional<double> Case::*>
      member;
  const char* help;
};

constexpr Field kFields[] = {
    {"backend", &Case::backend, "cpu, hopper, portable or cudnn; gpu lets dispatch choose"},
    {"op", &Case::op, "attention, scores or merge"},
    {"dtype", &Case::dtype, "bf16, fp16, fp32 or fp64"},
    {"cache", &Case::cache, "e4m3 or e5m2: k and v in fp8; implies no backward pass"},
    {"fp8_q", &Case::fp8_q, "1 puts q in the cache's dtype too; dtype is then the output's"},
    {"scales", &Case::scales, "of the fp8 tensors: 1 (a scalar), Hk or B,Hk"},
    {"N", &Case::outer, "an outer batch axis"},
    {"B", &Case::batch, "sequences; none leaves the axis out"},
    {"T", &Case::rows, "queries; packed: the most"},
    {"S", &Case::keys, "keys, likewise; default T"},
    {"H", &Case::heads, "query heads"},
    {"Hk", &Case::kv_heads, "key heads; default H"},
    {"D", &Case::head_dim, "head size"},
    {"Dv", &Case::value_dim, "default D"},
    {"latent", &Case::latent, "1 makes v a view of k's first Dv columns, as in MLA; d_v stays apart"},
    {"parts", &Case::parts, "of a merge"},
    {"scale", &Case::scale, ""},
    {"softcap", &Case::softcap, ""},
    {"causal", &Case::causal, "0 or 1"},
    {"left", &Case::left, "of the window"},
    {"right", &Case::right, "of the window"},
    {"diagonal", &Case::diagonal, ""},
    {"diagonals", &Case::diagonals, "random ones on the device: B (each sequence) or 1 (a scalar)"},
    {"lookback", &Case::lookback, "the same for the left side of the window"},
    {"bias", &Case::bias, "its shape, such as 1,H,T,S or N,1,H,T,S: each axis 1 or a letter; Hk for H"},
    {"holes", &Case::holes, "the share of the bias that is -inf"},
    {"additive", &Case::additive,
     "makes the bias a mask by `pattern`: 0 where it attends, else inf, lowest, both or a number"},
    {"mask", &Case::mask, "its shape, like bias"},
    {"pattern", &Case::pattern,
     "of the mask: tiles (empty, full and mixed ones), blocks (empty and full; some rows of them all empty), "
     "global (the diagonal's blocks and the first column's), random or full"},
    {"block_rows", &Case::block_rows, "of mask_block"},
    {"block_keys", &Case::block_keys, "of mask_block"},
    {"indices", &Case::indices, "kv_indices, by its first two axes: B or 1, and H, Hk or 1"},
    {"K", &Case::index_count, "entries in a list; some name nothing"},
    {"index_rows", &Case::index_rows, "of index_block"},
    {"index_keys", &Case::index_keys, "of index_block"},
    {"score_mod", &Case::score_mod,
     "alibi (captured slopes), softcap, squash (nearly one), relative (a table), negative (a slope of either "
     "sign or 0), hiding "
     "(gives -inf), logarithm (NaN where the key is after the query), guarded (unused indices are out of "
     "range), gates (for each query and key), distances (two tables), dense (a scalar and a whole bias) or "
     "random"},
    {"mask_mod", &Case::mask_mod,
     "causal, window, prefix, documents, neighbours and disc (in 2-d), box (by a table), dilated, "
     "octaves (of the distance), blocks (a table), guarded or random"},
    {"program", &Case::program, "the seed of random functions; default seed"},
    {"alibi", &Case::alibi, "H, B,H or 1,H"},
    {"sinks", &Case::sinks, "likewise"},
    {"q_lengths", &Case::q_lengths, "random, shared (one entry for all), or a list such as 5,0,64"},
    {"kv_lengths", &Case::kv_lengths, "likewise"},
    {"kv_starts", &Case::kv_starts, "likewise"},
    {"q_packed", &Case::q_packed,
     "the sizes of the slots: random, mixed (decodes, drafts and a prefill) or a list"},
    {"kv_packed", &Case::kv_packed, "likewise, or same: those of q"},
    {"margin", &Case::margin, "unused rows before and after packed sequences"},
    {"segments", &Case::segments, "about how many segments a sequence has"},
    {"ids", &Case::ids,
     "of segments: runs (small ids that return), any (of all sizes), separated (each run has its own, and a "
     "-1 after it) or scattered (each token draws one)"},
    {"page", &Case::page, "page size; implies kv_lengths, and no backward pass"},
    {"unseen", &Case::unseen, "pages that no query sees by position: nan (hold NaN) or -1 (are not there)"},
    {"max_q_len", &Case::max_q_len, ""},
    {"max_kv_len", &Case::max_kv_len, ""},
    {"dropout", &Case::dropout, "the rate"},
    {"seeds", &Case::seeds, "seeds on the device: B or 1"},
    {"origin", &Case::origin, "of dropout: four integers"},
    {"origins", &Case::origins, "four more, on the device"},
    {"steps", &Case::steps, "of dropout: three integers"},
    {"backward", &Case::backward, "0 runs the forward pass alone"},
    {"d_lse", &Case::d_lse, "1 gives lse a gradient"},
    {"max_logits", &Case::max_logits, "1 asks for them"},
    {"deterministic", &Case::deterministic, "0 or 1"},
    {"precise", &Case::precise, "precise_gradients: 0 or 1"},
    {"invariant", &Case::invariant, "batch_invariant: 0 or 1"},
    {"tf32", &Case::tf32, "0 or 1"},
    {"omit", &Case::omit, "results to leave out, such as lse_residual,d_k,d_captured0"},
    {"fp32", &Case::fp32, "tensors in fp32, such as bias,sinks,captured,out,d_out,d_q"},
    {"int64", &Case::int64, "tensors in int64, such as q_lengths,captured; or all"},
    {"expand", &Case::expand, "inputs with stride 0: d_out and d_lse (all axes), k, v (batch), bias, mask"},
    {"layout", &Case::layout,
     "compact, bhtd, padded; aligned (each tensor draws one of those); odd (misaligned), stepped, "
     "transposed, reversed; random (each draws any)"},
    {"far", &Case::far, "tensors that have far_stride on their axis far_axis, over sparse memory"},
    {"far_axis", &Case::far_axis, ""},
    {"far_stride", &Case::far_stride, ""},
    {"gain", &Case::gain, "multiplies the random part of q and k"},
    {"shift", &Case::shift, "is added to q, and taken from k"},
    {"offset", &Case::offset,
     "one vector of +-offset is added to all keys of a head, and another to its values"},
    {"offset_by", &Case::offset_by,
     "who has such vectors of its own: the call, each sequence or each segment"},
    {"poison", &Case::poison, "0 keeps NaN out of the inputs' padding"},
    {"seed", &Case::seed, "of the data, the layouts and dropout"},
    {"threads", &Case::threads, "on the CPU"},
    {"repeats", &Case::repeats, "further runs, which must give the same bits where that is promised"},
};

void read(const std::string& word, std::string& value) { value = word; }

template <class Number>
void read(const std::string& word, Number& value) {
  const char* end = word.data() + word.size();
  const auto result = std::from_chars(word.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end) throw std::invalid_argument("not a number: " + word);
}

template <class Number>
void read(const std::string& word, std::optional<Number>& value) {
  value.reset();
  if (word != "none") read(word, value.emplace());
}

std::string written(const std::string& value) { return value; }

template <class Number>
std::string written(Number value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

template <class Number>
std::string written(const std::optional<Number>& value) {
  return value ? written(*value) : "none";
}

}  // namespace

Case parse_case(const std::string& words, Case start) {
  std::istringstream stream(words);
  for (std::string word; stream >> word;) {
    const size_t equals = word.find('=');
    const auto* field = std::ranges::find(kFields, word.substr(0, equals), &Field::name);
    if (equals == std::string::npos || field == std::end(kFields)) {
      throw std::invalid_argument("unknown word: " + word);
    }
    std::visit([&](auto member) { read(word.substr(equals + 1), start.*member); }, field->member);
  }
  return start;
}

std::string to_words(const Case& test) {
  const Case defaults;
  std::string words = "backend=" + test.backend;
  for (const Field& field : kFields) {
    if (&field == kFields) continue;
    std::visit(
        [&](auto member) {
          if (test.*member != defaults.*member) words += text(" ", field.name, "=", written(test.*member));
        },
        field.member);
  }
  return words;
}

std::string case_help() {
  const Case defaults;
  std::string help;
  for (const Field& field : kFields) {
    std::string word = text(field.name, "=");
    word += std::visit([&](auto member) { return written(defaults.*member); }, field.member);
    word.resize(std::max<size_t>(word.size(), 18), ' ');
    help += text("  ", word, " ", field.help, "\n");
  }
  return help;
}

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

std::vector<int64_t> integers_in(const std::string& list) {
  std::vector<int64_t> integers;
  for (const std::string& item : split(list)) read(item, integers.emplace_back());
  return integers;
}

bool lists(const std::string& list, const std::string& name) {
  return list == "all" || ("," + list + ",").find("," + name + ",") != std::string::npos;
}

}  // namespace harness
