/* heedful: fused scaled-dot-product attention. docs/contract.md says what is computed.
 *
 * Zero-initialise every struct and set its struct_size to sizeof(the struct): zero is the default of every
 * other field. Structs with a struct_size may grow at their end, and a program built with an earlier header
 * keeps working; the others never change.
 *
 * The caller owns all memory. A GPU call is queued on the caller's stream, and neither allocates nor
 * synchronises. Every function may be called from any thread.
 *
 * Axes: B batch, T queries, S keys, H query heads, Hk key heads, D and Dv head sizes. B stands for none, one
 * or two axes, as many as q has. Packed tensors have one fewer: their sequences are the last batch axis.
 */
#ifndef HEEDFUL_HEEDFUL_H_
#define HEEDFUL_HEEDFUL_H_

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#include "heedful/function.h"

#define HEEDFUL_VERSION_MAJOR 0
#define HEEDFUL_VERSION_MINOR 1
#define HEEDFUL_VERSION_PATCH 0

#define HEEDFUL_API __attribute__((visibility("default")))
#define HEEDFUL_MAX_RANK 5

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t heedful_status;
enum {
  HEEDFUL_OK = 0,
  HEEDFUL_INVALID_ARGUMENT = 1, /* the call breaks the contract */
  HEEDFUL_UNSUPPORTED = 2,      /* the call is valid, but no allowed back end can serve it */
  HEEDFUL_MISSING_LIBRARY = 3,  /* the CUDA driver or NVRTC could not be loaded */
  HEEDFUL_OUT_OF_MEMORY = 4,
  HEEDFUL_RUNTIME_ERROR = 5, /* the driver, a compiler or the system failed */
  HEEDFUL_STOPPED = 6        /* should_stop asked for it; the results are undefined */
};

typedef int32_t heedful_dtype;
enum {
  HEEDFUL_ABSENT = 0, /* the tensor is not given */
  HEEDFUL_BOOL = 1,   /* one byte; not zero is true */
  HEEDFUL_INT32 = 2,
  HEEDFUL_INT64 = 3,
  HEEDFUL_FLOAT16 = 4,
  HEEDFUL_BFLOAT16 = 5,
  HEEDFUL_FLOAT32 = 6,
  HEEDFUL_FLOAT64 = 7,
  HEEDFUL_FLOAT8_E4M3FN = 8,
  HEEDFUL_FLOAT8_E5M2 = 9
};

typedef int32_t heedful_device_type;
enum { HEEDFUL_DEVICE_CPU = 0, HEEDFUL_DEVICE_CUDA = 1 };

typedef int32_t heedful_backend;
enum {
  HEEDFUL_BACKEND_AUTO = 0,
  HEEDFUL_BACKEND_CPU = 1,
  HEEDFUL_BACKEND_HOPPER = 2,
  HEEDFUL_BACKEND_PORTABLE = 3,
  HEEDFUL_BACKEND_CUDNN = 4
};

/* A strided view. All tensors of a call are on one device. Results must not overlap themselves or anything
 * else. Where no work is done, data may be NULL, and then counts as well aligned. */
typedef struct heedful_tensor {
  void* data;
  heedful_dtype dtype;
  int32_t rank;
  heedful_device_type device_type;
  int32_t device_index;
  int64_t sizes[HEEDFUL_MAX_RANK];
  int64_t strides[HEEDFUL_MAX_RANK]; /* in elements; only an input's may be zero or negative */
} heedful_tensor;

typedef struct heedful_optional_int {
  int64_t given;
  int64_t value;
} heedful_optional_int;

typedef struct heedful_optional_real {
  int64_t given;
  double value;
} heedful_optional_real;

/* The inputs and options of one attention call. Each B axis of an option may be 1. */
typedef struct heedful_problem {
  size_t struct_size;

  heedful_tensor q; /* (B, T, H, D); packed: (total, H, D) */
  heedful_tensor k; /* (B, S, Hk, D); packed: (total, Hk, D); paged: (pool, page size, Hk, D) */
  heedful_tensor v; /* like k, with Dv; absent for scores */

  heedful_optional_real scale; /* default 1 / sqrt(D) */
  heedful_optional_real softcap;
  heedful_tensor bias;  /* (B, H or Hk, T, S), any axis 1; q's dtype or fp32 */
  heedful_tensor alibi; /* (H) or (B, H); fp32 */
  heedful_tensor sinks; /* (H) or (B, H); q's dtype or fp32 */

  int32_t causal;
  int32_t deterministic;
  heedful_optional_int window_left;
  heedful_optional_int window_right;
  heedful_optional_int diagonal; /* default: each sequence's key count minus its query count */
  heedful_tensor diagonals;      /* () or (B), integers; instead of diagonal */
  heedful_tensor mask;           /* (B, H or Hk, T, S), any axis 1; bool */
  heedful_optional_int mask_block_rows;
  heedful_optional_int mask_block_keys;

  heedful_tensor q_lengths; /* (B); these and the following tensors are int32 or int64 */
  heedful_tensor kv_lengths;
  heedful_tensor kv_starts;
  heedful_tensor q_segments;  /* (B, T); packed: (total) */
  heedful_tensor kv_segments; /* (B, S); packed: (total) */
  heedful_tensor q_offsets;   /* (B), with one more entry on the last axis */
  heedful_tensor kv_offsets;
  heedful_optional_int max_q_len; /* hints; a wrong one changes no result */
  heedful_optional_int max_kv_len;
  heedful_tensor page_table; /* (B, pages) */

  double dropout;
  heedful_optional_int seed; /* dropout needs this or seeds */
  heedful_tensor seeds;      /* () or (B), read on the device */
  /* The mask is drawn at sequence = origin[0] + steps[0] * outer + steps[1] * inner, head = origin[1] +
   * steps[2] * h, query = origin[2] + i and key = origin[3] + j, where outer and inner index the batch axes.
   * An origin lets a shard draw its part of the unsplit mask; a step of 0 shares one mask along an axis. */
  int64_t dropout_origin[4];
  heedful_tensor dropout_origins;        /* (4), read on the device and added to dropout_origin */
  heedful_optional_int dropout_steps[3]; /* defaults: the inner batch size, 1, 1 */

  heedful_backend backend;    /* forces one */
  uint32_t disabled_backends; /* bit (1 << backend) keeps it from being chosen */
  int32_t allow_tf32;         /* fp32 products may round their operands to TF32 */
  int32_t reserved;           /* zero */

  /* Flags, 0 or 1. One that is not given follows its HEEDFUL_ variable in the environment. */
  heedful_optional_int precise_gradients; /* the backward pass does not rely on the rounded out */
  heedful_optional_int batch_invariant;   /* a row's bits do not depend on the rest of the call */

  /* (B, H or Hk or 1, T / rows, K), int32 or int64: the blocks of keys that each block of queries sees.
   * Packed, with blocks of one row: (H or Hk or 1, total, K). */
  heedful_tensor kv_indices;
  heedful_optional_int index_block_rows; /* default 1 */
  heedful_optional_int index_block_keys;

  heedful_function score_mod;     /* replaces the scaled score, before softcap, bias and alibi */
  heedful_function mask_mod;      /* true attends */
  const heedful_tensor* captured; /* what the two functions index; any dtype but fp8 */
  int64_t captured_count;

  /* (), (Hk) or (B, Hk); fp32. The true value of an fp8 element is the stored one times its scale. */
  heedful_tensor q_scale;
  heedful_tensor k_scale;
  heedful_tensor v_scale;

  heedful_tensor lookback; /* () or (B), integers: as window_left, and beside it; negative is unbounded */
} heedful_problem;

/* What the forward pass writes, and the backward pass reads again. */
typedef struct heedful_results {
  size_t struct_size;
  heedful_tensor out;          /* (B, T, H, Dv); q's dtype or fp32 */
  heedful_tensor lse;          /* (B, H, T); packed: (H, total); fp32, or fp64 for fp64; optional forward */
  heedful_tensor lse_residual; /* like lse: what lse lost in rounding; optional */
  heedful_backend backend;     /* set by the forward pass; AUTO lets the backward pass choose */
  int32_t for_backward;        /* a backward pass will follow: choose a back end that has one */
  heedful_tensor max_logits;   /* like lse: each row's largest logit, without the sink; optional */
} heedful_results;

/* Each d_x is shaped like x. The results are overwritten, and any of them may be absent. */
typedef struct heedful_gradients {
  size_t struct_size;
  heedful_tensor d_out; /* input; q's dtype or fp32 */
  heedful_tensor d_lse; /* input; optional */
  heedful_tensor d_q;   /* results; x's dtype or fp32 */
  heedful_tensor d_k;
  heedful_tensor d_v;
  heedful_tensor d_bias;
  heedful_tensor d_sinks;
  /* NULL, or captured_count results: each absent, or compact and with the dtype of lse. */
  const heedful_tensor* d_captured;
} heedful_gradients;

/* Attention over disjoint key sets, to be merged. */
typedef struct heedful_parts {
  size_t struct_size;
  int64_t count;
  const heedful_tensor* outs;   /* (B, T, H, Dv), of one dtype */
  const heedful_tensor* lses;   /* (B, H, T) */
  const heedful_tensor* d_outs; /* results of the backward pass, like outs and lses */
  const heedful_tensor* d_lses;
} heedful_parts;

/* Runs task(state, i) once for each i in [0, count), in any order on any threads, and then returns. */
typedef void (*heedful_parallel_for)(void* executor, int32_t count, void (*task)(void* state, int32_t i),
                                     void* state);

typedef int32_t heedful_action;
enum {
  HEEDFUL_RUN = 0,
  HEEDFUL_MEASURE = 1, /* validate, choose a back end and set workspace_bytes; no data is touched */
  HEEDFUL_PREPARE = 2  /* the same, and compile and load the kernels, so that a later run does not */
};

/* Where and how a call runs. */
typedef struct heedful_context {
  size_t struct_size;
  heedful_action action;
  int32_t threads; /* CPU: at most this many; default: OpenMP's count. The workspace depends on it */
  void* workspace; /* on the tensors' device; any alignment, any content; free again when the call is done */
  size_t workspace_bytes;
  void* stream;                      /* CUDA: a CUstream or cudaStream_t */
  heedful_parallel_for parallel_for; /* CPU: used instead of OpenMP; needs threads */
  void* executor;
  /* CPU: asked often during a long call, and only on the calling thread. Not zero ends the call. */
  int32_t (*should_stop)(void* stop_state);
  void* stop_state;
  /* Lets a run do without HEEDFUL_MEASURE. If `workspace` proves too small, this gives another, or NULL if it
   * cannot; both are then in use. It is called at most once, on the calling thread, and must leave the
   * current CUDA context as it is. The run sets workspace_bytes to what would have been enough. */
  void* (*allocate)(void* allocator, size_t bytes);
  void* allocator;
} heedful_context;

HEEDFUL_API heedful_status heedful_forward(const heedful_problem* problem, heedful_results* results,
                                           heedful_context* context);

HEEDFUL_API heedful_status heedful_backward(const heedful_problem* problem, const heedful_results* results,
                                            const heedful_gradients* gradients, heedful_context* context);

/* The attention weights after dropout, (B, H, T, S), in q's dtype or fp32. For packed sequences the caller
 * chooses T and S, which no sequence may exceed. */
HEEDFUL_API heedful_status heedful_scores(const heedful_problem* problem, const heedful_tensor* weights,
                                          heedful_context* context);

/* gradients->d_out is the gradient of the weights; d_lse and d_v are absent. */
HEEDFUL_API heedful_status heedful_scores_backward(const heedful_problem* problem,
                                                   const heedful_gradients* gradients,
                                                   heedful_context* context);

/* Writes merged->out, which is fp64 exactly if the parts are, and merged->lse if that is given. */
HEEDFUL_API heedful_status heedful_merge(const heedful_parts* parts, const heedful_results* merged,
                                         heedful_context* context);

/* Reads gradients->d_out and d_lse; writes parts->d_outs and d_lses. */
HEEDFUL_API heedful_status heedful_merge_backward(const heedful_parts* parts,
                                                  const heedful_gradients* gradients,
                                                  heedful_context* context);

/* Validates the problem alone and says what out and lse must look like: dtype, device, sizes and compact
 * strides. Without v, out describes the weights. It needs no device, so a tracer can call it. */
HEEDFUL_API heedful_status heedful_describe_results(const heedful_problem* problem, heedful_results* results);

/* Sets *chosen to the back end that would run, or to AUTO if there is none. *text gets a line
 * "name: reason\n" for each of the others, and lasts until this thread's next call. results and gradients
 * may be NULL, and an absent out, lse or d_out counts as compact; with gradients, a back end must serve both
 * passes. */
HEEDFUL_API heedful_status heedful_explain(const heedful_problem* problem, const heedful_results* results,
                                           const heedful_gradients* gradients, heedful_backend* chosen,
                                           const char** text);

/* NULL for an unknown number. */
HEEDFUL_API const char* heedful_backend_name(heedful_backend backend);
HEEDFUL_API heedful_status heedful_backend_from_name(const char* name, heedful_backend* backend);

/* How many forward passes the back end has run in this process. A CUDA graph's replay is not counted. */
HEEDFUL_API uint64_t heedful_call_count(heedful_backend backend);

/* Devices, libraries, instruction set and kernel cache, for people to read. Lasts as explain's text does. */
HEEDFUL_API heedful_status heedful_info(const char** text);

/* Why this thread's last failed call failed. */
HEEDFUL_API const char* heedful_last_error(void);

/* major * 10000 + minor * 100 + patch */
HEEDFUL_API int32_t heedful_version(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif /* HEEDFUL_HEEDFUL_H_ */
