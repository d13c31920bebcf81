/* The table of options. Every front end is driven by it, so a new option needs no edit in any of them.
 * Only bindings need this header: heedful.h has the fields themselves, and explains them. */
#ifndef HEEDFUL_OPTIONS_H_
#define HEEDFUL_OPTIONS_H_

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include "heedful/heedful.h"

/* A row for each option of heedful_problem. Saved programs rely on the order, so add rows only at the end.
 *
 *   TENSOR(field, keyword, axes, whether it has a gradient)
 *   NUMBER(field, keyword, kind)
 *   PAIR(keyword, first, second, C++ type)    the two integers keyword_first and keyword_second
 *
 * An empty keyword is one that only front ends set. A tensor and a number may share theirs.
 *
 * Among the axes, B is the batch axes, and B? means that they may be left out. H may also be Hk or 1 if the
 * contract says so. T/field has an entry for each block of that many queries. A tensor that has an entry for
 * each query and no S is packed as q is, and the same goes for keys. A scale may have no axis at all.
 */
/* clang-format off */
#define HEEDFUL_OPTIONS(TENSOR, NUMBER, PAIR)                        \
  NUMBER(scale, "scale", REAL)                                       \
  NUMBER(causal, "causal", FLAG)                                     \
  PAIR(window, left, right, Window)                                  \
  NUMBER(diagonal, "diagonal", INTEGER)                              \
  TENSOR(diagonals, "diagonal", "B?", 0)                             \
  TENSOR(bias, "bias", "B H T S", 1)                                 \
  TENSOR(mask, "mask", "B H T/mask_block_rows S/mask_block_keys", 0) \
  PAIR(mask_block, rows, keys, Block)                                \
  NUMBER(softcap, "softcap", REAL)                                   \
  TENSOR(alibi, "alibi", "B? H", 0)                                  \
  TENSOR(sinks, "sinks", "B? H", 1)                                  \
  TENSOR(q_lengths, "q_lengths", "B", 0)                             \
  TENSOR(kv_lengths, "kv_lengths", "B", 0)                           \
  TENSOR(kv_starts, "kv_starts", "B", 0)                             \
  TENSOR(q_segments, "q_segments", "B T", 0)                         \
  TENSOR(kv_segments, "kv_segments", "B S", 0)                       \
  TENSOR(q_offsets, "q_offsets", "B", 0)                             \
  TENSOR(kv_offsets, "kv_offsets", "B", 0)                           \
  NUMBER(max_q_len, "max_q_len", INTEGER)                            \
  NUMBER(max_kv_len, "max_kv_len", INTEGER)                          \
  TENSOR(page_table, "page_table", "B pages", 0)                     \
  NUMBER(dropout, "dropout", RATE)                                   \
  NUMBER(seed, "seed", INTEGER)                                      \
  TENSOR(seeds, "seed", "B?", 0)                                     \
  NUMBER(dropout_origin, "", ORIGIN)                                 \
  TENSOR(dropout_origins, "", "indices", 0)                          \
  NUMBER(dropout_steps, "", STEPS)                                   \
  NUMBER(deterministic, "deterministic", FLAG)                       \
  NUMBER(allow_tf32, "", FLAG)                                       \
  NUMBER(backend, "backend", BACKEND)                                \
  NUMBER(disabled_backends, "", BACKENDS)                            \
  NUMBER(precise_gradients, "precise_gradients", OPTIONAL_FLAG)      \
  NUMBER(batch_invariant, "batch_invariant", OPTIONAL_FLAG)          \
  TENSOR(kv_indices, "kv_indices", "B H T/index_block_rows K", 0)    \
  PAIR(index_block, rows, keys, Block)                               \
  TENSOR(q_scale, "q_scale", "B? Hk", 0)                             \
  TENSOR(k_scale, "k_scale", "B? Hk", 0)                             \
  TENSOR(v_scale, "v_scale", "B? Hk", 0)                             \
  TENSOR(lookback, "lookback", "B?", 0)
/* clang-format on */

#ifdef __cplusplus
extern "C" {
#endif

/* The type of a field. */
typedef int32_t heedful_kind;
enum {
  HEEDFUL_KIND_TENSOR = 0,
  HEEDFUL_KIND_INTEGER = 1,       /* heedful_optional_int */
  HEEDFUL_KIND_REAL = 2,          /* heedful_optional_real */
  HEEDFUL_KIND_RATE = 3,          /* double */
  HEEDFUL_KIND_FLAG = 4,          /* int32_t */
  HEEDFUL_KIND_OPTIONAL_FLAG = 5, /* heedful_optional_int */
  HEEDFUL_KIND_ORIGIN = 6,        /* int64_t[4] */
  HEEDFUL_KIND_STEPS = 7,         /* heedful_optional_int[3] */
  HEEDFUL_KIND_BACKEND = 8,       /* heedful_backend */
  HEEDFUL_KIND_BACKENDS = 9       /* uint32_t */
};

typedef struct heedful_field {
  const char* name;
  const char* keyword;
  const char* axes; /* empty for a number */
  heedful_kind kind;
  int32_t has_gradient;
  size_t offset; /* in heedful_problem, in bytes */
  size_t size;
} heedful_field;

/* The table at run time: q, k and v, then a field for each row, and two for a pair. NULL past the last. */
HEEDFUL_API const heedful_field* heedful_problem_field(size_t index);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif /* HEEDFUL_OPTIONS_H_ */
