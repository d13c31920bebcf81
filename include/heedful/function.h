/* The functions score_mod and mask_mod, as data. docs/functions.md says what each operation means.
 *
 * A function is a list of steps, and its result is the last one's. An operand is the number of an earlier
 * step, counted from 0. A value is a bool, a 64-bit integer or a real, which has the dtype of lse. Operands
 * are promoted in that order, as in Python.
 */
#ifndef HEEDFUL_FUNCTION_H_
#define HEEDFUL_FUNCTION_H_

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include <stdint.h>

#define HEEDFUL_MAX_STEPS 1024       /* of one function */
#define HEEDFUL_MAX_CAPTURED 16      /* tensors, of both functions together */
#define HEEDFUL_MAX_CAPTURED_AXES 32 /* of all those tensors together */

/* Saved programs rely on the order, so add operations only at the end.
 *
 *   X(name, how many operands it has)
 */
/* clang-format off */
#define HEEDFUL_OPERATIONS(X)                                                                   \
  X(SCORE, 0) X(BATCH, 0) X(HEAD, 0) X(QUERY, 0) X(KEY, 0)                                      \
  X(BOOL, 0)       /* a is 0 or 1 */                                                            \
  X(INTEGER, 0) /* a is the value */                                                            \
  X(REAL, 0)       /* a has the bits of a double */                                             \
  X(TENSOR, 0)   /* captured[a]; a tensor with no axis left is a value */                       \
  X(INDEX, 2)     /* a[b], on the first axis that is left; a negative b counts from the end */  \
  X(TO_BOOL, 1) X(TO_INTEGER, 1) X(TO_REAL, 1)                                                  \
  X(STOP_GRADIENT, 1)                                                                           \
  X(NEGATE, 1) X(ABS, 1) X(NOT, 1) X(FLOOR, 1) X(ROUND, 1)                                      \
  X(EXP, 1) X(EXP2, 1) X(EXPM1, 1) X(LOG, 1) X(LOG2, 1)                                         \
  X(LOG1P, 1) X(SQRT, 1) X(TANH, 1) X(SIN, 1) X(COS, 1)                                         \
  X(ATAN, 1) X(ERF, 1)                                                                          \
  X(ADD, 2) X(SUBTRACT, 2) X(MULTIPLY, 2) X(DIVIDE, 2)                                          \
  X(FLOOR_DIVIDE, 2) X(REMAINDER, 2) X(POWER, 2)                                                \
  X(MINIMUM, 2) X(MAXIMUM, 2)                                                                   \
  X(AND, 2) X(OR, 2) X(XOR, 2) X(SHIFT_LEFT, 2) X(SHIFT_RIGHT, 2)                               \
  X(EQUAL, 2) X(NOT_EQUAL, 2) X(LESS, 2) X(LESS_EQUAL, 2)                                       \
  X(WHERE, 3)     /* b if a, else c */                                                          \
  X(LOG10, 1)

#define HEEDFUL_ENUMERATOR(name, operands) HEEDFUL_OP_##name,
enum { HEEDFUL_OPERATIONS(HEEDFUL_ENUMERATOR) HEEDFUL_OP_COUNT };
#undef HEEDFUL_ENUMERATOR
/* clang-format on */

/* Fields that the operation does not use are 0. */
typedef struct heedful_step {
  int64_t operation;
  int64_t a, b, c;
} heedful_step;

/* In host memory, and read only during the call. A count of 0 is no function. */
typedef struct heedful_function {
  const heedful_step* steps;
  int64_t count;
} heedful_function;
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif /* HEEDFUL_FUNCTION_H_ */
