/* Train from a trainexport artifact on ONNX Runtime. The calls are those of Python's Trainer.
 *
 * Each call returns a status. After a failure, trainexport_message() says why, and the trainer is as it was.
 * A trainer is for one thread at a time. Different trainers share nothing.
 */
#ifndef TRAINEXPORT_H
#define TRAINEXPORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
  TRAINEXPORT_OK = 0,
  TRAINEXPORT_INPUT_ERROR = 1,    /* A batch or an argument is not what the artifact takes. */
  TRAINEXPORT_ARTIFACT_ERROR = 2, /* A file is missing or damaged, or the artifact cannot do what was asked. */
  TRAINEXPORT_SYSTEM_ERROR = 3    /* Memory ran out, or the system or ONNX Runtime failed in another way. */
} trainexport_status;

/* Why this thread's last call failed, as one line of UTF-8. Empty after a success. The next call replaces it. */
const char* trainexport_message(void);

/* Tensors */

typedef int32_t trainexport_dtype;
enum {
  TRAINEXPORT_BOOL = 1,
  TRAINEXPORT_UINT8,
  TRAINEXPORT_INT8,
  TRAINEXPORT_INT16,
  TRAINEXPORT_INT32,
  TRAINEXPORT_INT64,
  TRAINEXPORT_FLOAT16,
  TRAINEXPORT_BFLOAT16,
  TRAINEXPORT_FLOAT32,
  TRAINEXPORT_FLOAT64,
  TRAINEXPORT_COMPLEX64,
  TRAINEXPORT_COMPLEX128
};

/* A named, contiguous array in row-major order. The library never writes to one of yours, or keeps it. */
typedef struct {
  const char* name;
  trainexport_dtype dtype;
  size_t rank;
  const int64_t* shape;
  const void* data;
  size_t bytes; /* The size of data. It must be what the dtype and the shape need. */
} trainexport_tensor;

/* Tensors that belong to you until you pass them to trainexport_free_tensors. */
typedef struct {
  const trainexport_tensor* items;
  size_t count;
} trainexport_tensors;

void trainexport_free_tensors(trainexport_tensors* tensors);

/* The tensor of this name, or NULL. */
const trainexport_tensor* trainexport_find(const trainexport_tensor* tensors, size_t count, const char* name);

/* Read or write a plain safetensors file, such as one of data or of weights. Writing replaces it in one move. */
trainexport_status trainexport_read_tensors(const char* path, trainexport_tensors** tensors);
trainexport_status trainexport_write_tensors(const char* path, const trainexport_tensor* tensors, size_t count);

/* Loading */

typedef struct trainexport_trainer trainexport_trainer;

/* All zeros are the defaults. */
typedef struct {
  int64_t seed;          /* Starts the random stream that dropout and all other draws come from. */
  bool seed_from_system; /* Take the seed from the operating system instead. */
  int threads;           /* 0 uses one thread for a tiny model, and otherwise one for each core. */
} trainexport_options;

/* Open the folder of an artifact that was built with onnx=True. options may be NULL. */
trainexport_status trainexport_load(const char* folder, const trainexport_options* options,
                                    trainexport_trainer** trainer);
void trainexport_free(trainexport_trainer* trainer);

/* Running. A batch has one tensor for each of the artifact's inputs, in any order. result may be NULL. */

typedef struct {
  double loss;      /* From before the update. NaN where the call has none. */
  double grad_norm; /* From before clipping. NaN without clip_grad_norm, and in the middle of an accumulation. */
  bool updated;     /* Whether the optimizer took a step. */
  bool skipped;     /* Whether skip_nonfinite left the batch out. */
  /* They last until the trainer has run again or is freed, so they may be a part of its next batch. */
  const trainexport_tensor* outputs;
  size_t output_count;
} trainexport_result;

/* Forward, backward and update. */
trainexport_status trainexport_step(trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                                    trainexport_result* result);

/* The loss in eval mode. It changes nothing. */
trainexport_status trainexport_evaluate(trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                                        trainexport_result* result);

/* The model's outputs in eval mode, for a batch without its target. It changes nothing. */
trainexport_status trainexport_predict(trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                                       trainexport_result* result);

/* The gradients that the next step would find, as outputs under the parameters' names. It changes nothing. */
trainexport_status trainexport_gradients(trainexport_trainer* trainer, const trainexport_tensor* batch, size_t count,
                                         trainexport_result* result);

/* Run one of the methods that the build was given. It may change the state. */
trainexport_status trainexport_call(trainexport_trainer* trainer, const char* method, const trainexport_tensor* batch,
                                    size_t count, trainexport_result* result);

/* Update now with the gradients that have been accumulated. result->updated is false if none were waiting. */
trainexport_status trainexport_flush(trainexport_trainer* trainer, trainexport_result* result);

/* The optimizer */

/* The number of updates since the build or trainexport_reset_optimizer. */
trainexport_status trainexport_updates(trainexport_trainer* trainer, int64_t* updates);

/* The next update's learning rate for each parameter group. The array lasts until the next such call. */
trainexport_status trainexport_lr(trainexport_trainer* trainer, const double** rates, size_t* count);

/* Set one rate for all groups, or one for each. */
trainexport_status trainexport_set_lr(trainexport_trainer* trainer, const double* rates, size_t count);

/* Put the optimizer, the schedule and any accumulated gradients back as in a new trainer. The weights stay. */
trainexport_status trainexport_reset_optimizer(trainexport_trainer* trainer);

/* Weights and checkpoints */

/* Copy out the parameters and buffers under PyTorch's names. With trainable, only those that training changes. */
trainexport_status trainexport_state_dict(trainexport_trainer* trainer, bool trainable, trainexport_tensors** weights);

/* Replace parameters and buffers. Unless strict, names may be left out. */
trainexport_status trainexport_load_state_dict(trainexport_trainer* trainer, const trainexport_tensor* weights,
                                               size_t count, bool strict);

/* Write all that training has changed. A kill or a full disk leaves the earlier file whole.
 * notes is NULL, or a JSON object of your own, such as your place in the data. */
trainexport_status trainexport_save_checkpoint(trainexport_trainer* trainer, const char* path, const char* notes);

/* Continue from a checkpoint of this artifact, which any loader may have saved.
 * Unless notes is NULL, it gets the saved JSON object, which lasts until the next such call. */
trainexport_status trainexport_load_checkpoint(trainexport_trainer* trainer, const char* path, const char** notes);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
