/* Trains the digits, and goes on from its checkpoint if there is one: train FOLDER
 * FOLDER is what `scripts/demo --backend onnx` leaves. */
#include <stdio.h>
#include <stdlib.h>
#include <trainexport.h>
#include <unistd.h>

enum { EPOCHS = 15, BATCH = 32, CLASSES = 10 };

static void check(trainexport_status status) {
  if (status == TRAINEXPORT_OK) return;
  fprintf(stderr, "Error: %s\n", trainexport_message());
  exit(1);
}

/* Some rows of a file's tensor, under the name of the artifact's input. Their shape goes into `shape`. */
static trainexport_tensor rows(const trainexport_tensor* all, const char* name, int64_t start, int64_t count,
                               int64_t* shape) {
  const size_t row_bytes = all->bytes / all->shape[0];
  for (size_t axis = 0; axis < all->rank; ++axis) shape[axis] = axis == 0 ? count : all->shape[axis];
  const char* data = (const char*)all->data + start * row_bytes;
  return (trainexport_tensor){name, all->dtype, all->rank, shape, data, count * row_bytes};
}

static void train_epoch(trainexport_trainer* trainer, const trainexport_tensors* data) {
  const trainexport_tensor* x = trainexport_find(data->items, data->count, "x");
  const trainexport_tensor* y = trainexport_find(data->items, data->count, "y");
  for (int64_t start = 0; start < x->shape[0]; start += BATCH) {
    const int64_t count = x->shape[0] - start < BATCH ? x->shape[0] - start : BATCH;
    int64_t x_shape[4], y_shape[1];
    const trainexport_tensor batch[] = {rows(x, "x", start, count, x_shape), rows(y, "target", start, count, y_shape)};
    check(trainexport_step(trainer, batch, 2, NULL));
  }
}

static double accuracy(trainexport_trainer* trainer, const trainexport_tensors* data) {
  const trainexport_tensor* x = trainexport_find(data->items, data->count, "x");
  const int64_t* labels = trainexport_find(data->items, data->count, "y")->data;
  trainexport_result result;
  check(trainexport_predict(trainer, x, 1, &result));
  double right = 0;
  for (int64_t row = 0; row < x->shape[0]; ++row) {
    const float* scores = (const float*)result.outputs[0].data + row * CLASSES;
    int best = 0;
    for (int digit = 1; digit < CLASSES; ++digit) best = scores[digit] > scores[best] ? digit : best;
    right += best == labels[row];
  }
  return right / (double)x->shape[0];
}

int main(int argc, char** argv) {
  if (argc != 2 || chdir(argv[1]) != 0) {
    fprintf(stderr, "Usage: train FOLDER\n");
    return 2;
  }
  trainexport_trainer* trainer = NULL;
  trainexport_tensors *data = NULL, *held_out = NULL;
  check(trainexport_load("digits", NULL, &trainer));
  check(trainexport_read_tensors("train.safetensors", &data));
  check(trainexport_read_tensors("test.safetensors", &held_out));
  if (access("c.safetensors", F_OK) == 0) check(trainexport_load_checkpoint(trainer, "c.safetensors", NULL));

  for (int epoch = 0; epoch < EPOCHS; ++epoch) {
    int64_t updates = 0;
    train_epoch(trainer, data);
    check(trainexport_save_checkpoint(trainer, "c.safetensors", NULL));
    check(trainexport_updates(trainer, &updates));
    printf("Step %lld: held-out accuracy %.1f%%\n", (long long)updates, 100 * accuracy(trainer, held_out));
  }
  trainexport_free_tensors(data);
  trainexport_free_tensors(held_out);
  trainexport_free(trainer);
  return 0;
}
