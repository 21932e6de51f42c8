/* Runs a saved model from C99. The model takes one float32 matrix and returns one.
 *
 *   predict model.ferrule 0.5 -1 2 0.25     (the matrix, row by row)
 */
#include <ferrule/runtime.h>
#include <stdio.h>
#include <stdlib.h>

static int is_float_matrix(const ferrule_model* model, ferrule_role role) {
  const ferrule_tensor_info* info = ferrule_model_info(model, role, 0);
  return ferrule_model_count(model, role) == 1 && info->ndim == 2 && info->dtype.code == kDLFloat &&
         info->dtype.bits == 32;
}

static int read_numbers(char** texts, int count, float* values) {
  for (int i = 0; i < count; ++i) {
    char* end = NULL;
    values[i] = strtof(texts[i], &end);
    if (end == texts[i] || *end != '\0') return 0;
  }
  return 1;
}

/* An output has the strides that PyTorch would give it, which need not be those of C order. */
static void print_matrix(const DLTensor* matrix) {
  const float* first = (const float*)((const char*)matrix->data + matrix->byte_offset);
  for (int64_t row = 0; row < matrix->shape[0]; ++row) {
    for (int64_t column = 0; column < matrix->shape[1]; ++column) {
      const float value = first[row * matrix->strides[0] + column * matrix->strides[1]];
      printf("%s%.7g", column > 0 ? " " : "", value);
    }
    printf("\n");
  }
}

/* Returns NULL, or what went wrong. Ferrule's own account of a failure is left in `message`. */
static const char* predict(const ferrule_model* model, float* values, int count, char** message) {
  if (!is_float_matrix(model, FERRULE_INPUT) || !is_float_matrix(model, FERRULE_OUTPUT)) {
    return "the model must take one float32 matrix and return one";
  }
  const int64_t columns = ferrule_model_info(model, FERRULE_INPUT, 0)->shape[1];
  int64_t shape[2] = {1, columns > 0 ? columns : count}; /* a size that varies is -1 */
  if (count % shape[1] != 0) return "the numbers do not fill whole rows";
  shape[0] = count / shape[1];
  const DLTensor input = {
      .data = values, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};

  ferrule_runner* runner = NULL;
  DLManagedTensorVersioned* output = NULL;
  ferrule_status status = ferrule_runner_create(model, 0, &runner, message);
  if (status == FERRULE_OK)
    status = ferrule_runner_run(runner, &input, 1, &output, 1, NULL, message);
  if (status == FERRULE_OK) print_matrix(&output->dl_tensor);
  ferrule_tensor_free(output);
  ferrule_runner_free(runner);
  return status == FERRULE_OK ? NULL : "cannot run the model";
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: predict MODEL NUMBER...\n");
    return 2;
  }
  const int count = argc - 2;
  float* values = malloc(count * sizeof(float));
  ferrule_model* model = NULL;
  char* message = NULL;
  const char* problem = NULL;

  if (ferrule_abi_version() < FERRULE_ABI_VERSION) {
    problem = "the library is older than its header";
  } else if (values == NULL || !read_numbers(argv + 2, count, values)) {
    problem = "cannot read the numbers";
  } else if (ferrule_model_open(argv[1], 0, &model, &message) != FERRULE_OK) {
    problem = "cannot open the model";
  } else {
    problem = predict(model, values, count, &message);
  }

  if (problem != NULL) fprintf(stderr, "predict: %s\n", message != NULL ? message : problem);
  ferrule_message_free(message);
  ferrule_model_free(model);
  free(values);
  return problem != NULL;
}
