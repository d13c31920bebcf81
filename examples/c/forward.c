/* Causal attention on the CPU, from C. With q = 0, each row is the mean of the values that it sees. */
#include <heedful/heedful.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 4, kHeadSize = 8 };

/* (T, H, D), with one head and no batch axis. */
static heedful_tensor rows_of(void* data) {
  const heedful_tensor tensor = {.data = data,
                                 .dtype = HEEDFUL_FLOAT32,
                                 .rank = 3,
                                 .sizes = {kTokens, 1, kHeadSize},
                                 .strides = {kHeadSize, kHeadSize, 1}};
  return tensor;
}

int main(void) {
  static float q[kTokens][kHeadSize];
  static float k[kTokens][kHeadSize];
  static float v[kTokens][kHeadSize] = {{1}, {2}, {3}, {4}};
  static float out[kTokens][kHeadSize];

  const heedful_problem problem = {
      .struct_size = sizeof problem, .q = rows_of(q), .k = rows_of(k), .v = rows_of(v), .causal = 1};
  heedful_results results = {.struct_size = sizeof results, .out = rows_of(out)};
  heedful_context context = {.struct_size = sizeof context, .action = HEEDFUL_MEASURE};

  heedful_status status = heedful_forward(&problem, &results, &context);
  if (status == HEEDFUL_OK) {
    context.action = HEEDFUL_RUN;
    context.workspace = malloc(context.workspace_bytes);
    status = heedful_forward(&problem, &results, &context);
    free(context.workspace);
  }
  if (status != HEEDFUL_OK) {
    fprintf(stderr, "%s\n", heedful_last_error());
    return 1;
  }
  printf("%s: %.2f %.2f %.2f %.2f\n", heedful_backend_name(results.backend), out[0][0], out[1][0], out[2][0],
         out[3][0]);
  return 0;
}
