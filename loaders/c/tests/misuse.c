/* What no conformance script can do, from plain C: misuse FOLDER, which has a copy of the script images. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <trainexport.h>
#include <unistd.h>

#define EXPECT(holds) expect(holds, __LINE__)
#define OK(call) EXPECT((call) == TRAINEXPORT_OK && !*trainexport_message())
#define REFUSED(call, words) EXPECT((call) == TRAINEXPORT_INPUT_ERROR && strstr(trainexport_message(), words))
#define FAILS(call, words) EXPECT((call) == TRAINEXPORT_ARTIFACT_ERROR && strstr(trainexport_message(), words))

static void expect(bool holds, int line) {
  if (holds) return;
  fprintf(stderr, "Line %d failed. The last message was: %s\n", line, trainexport_message());
  exit(1);
}

static float images[4 * 25];
static const int64_t labels[4] = {0, 1, 2, 3};
static const int64_t image_shape[] = {4, 1, 5, 5};
static const trainexport_tensor batch[] = {{"input", TRAINEXPORT_FLOAT32, 4, image_shape, images, sizeof images},
                                           {"target", TRAINEXPORT_INT64, 1, image_shape, labels, sizeof labels}};

static trainexport_status step_with(trainexport_trainer* trainer, trainexport_tensor input) {
  return trainexport_step(trainer, (trainexport_tensor[]){input, batch[1]}, 2, NULL);
}

static void bad_arguments(trainexport_trainer* trainer) {
  const trainexport_dtype float32 = TRAINEXPORT_FLOAT32;
  REFUSED(trainexport_step(NULL, batch, 2, NULL), "a trainer");
  REFUSED(trainexport_step(trainer, NULL, 2, NULL), "NULL");
  REFUSED(step_with(trainer, (trainexport_tensor){0}), "a name");
  REFUSED(step_with(trainer, batch[1]), "given twice");
  REFUSED(step_with(trainer, (trainexport_tensor){"input", 77, 4, image_shape, images, 400}), "dtypes");
  REFUSED(step_with(trainer, (trainexport_tensor){"input", float32, 4, NULL, images, 400}), "a shape");
  REFUSED(step_with(trainer, (trainexport_tensor){"input", float32, 4, image_shape, NULL, 400}), "data");
  REFUSED(step_with(trainer, (trainexport_tensor){"input", float32, 4, image_shape, images, 100}), "400 bytes");
  REFUSED(step_with(trainer, (trainexport_tensor){"input", float32, 1, (int64_t[]){-1}, images, 400}), "negative");
  REFUSED(step_with(trainer, (trainexport_tensor){"input", float32, 2, (int64_t[]){INT64_MAX, 4}, images, 0}), "huge");
  REFUSED(trainexport_call(trainer, "\033[2J", NULL, 0, NULL), "'?[2J'");
  REFUSED(step_with(trainer, (trainexport_tensor){"input", TRAINEXPORT_BOOL, 0, NULL, "\377", 1}), "0 and 1");
  REFUSED(trainexport_call(trainer, NULL, NULL, 0, NULL), "NULL");
  REFUSED(trainexport_set_lr(trainer, (double[]){NAN}, 1), "finite");
  REFUSED(trainexport_set_lr(trainer, NULL, 1), "NULL");
  REFUSED(trainexport_updates(trainer, NULL), "NULL");
  REFUSED(trainexport_state_dict(trainer, false, NULL), "NULL");
  REFUSED(trainexport_save_checkpoint(trainer, "run", "[1]"), "a JSON object");
  REFUSED(trainexport_save_checkpoint(trainer, "run", "{\"epoch\": "), "a JSON object");
  REFUSED(trainexport_save_checkpoint(trainer, ".", NULL), "is a folder");
  REFUSED(trainexport_save_checkpoint(trainer, "artifact/weights.safetensors", NULL), "part of an artifact");
  FAILS(trainexport_load_checkpoint(trainer, "absent", NULL), "does not exist");
  FAILS(trainexport_load_checkpoint(trainer, ".", NULL), "is not a file");
}

static void a_full_disk_leaves_the_earlier_checkpoint(trainexport_trainer* trainer) {
  const char* notes = NULL;
  struct rlimit usual;
  OK(trainexport_save_checkpoint(trainer, "runs/run", "{\"epoch\": 1}"));
  signal(SIGXFSZ, SIG_IGN);
  getrlimit(RLIMIT_FSIZE, &usual);
  setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, usual.rlim_max});
  FAILS(trainexport_save_checkpoint(trainer, "runs/run", "{\"epoch\": 2}"), "What was there before is unchanged");
  setrlimit(RLIMIT_FSIZE, &usual);
  OK(trainexport_load_checkpoint(trainer, "runs/run", &notes));
  EXPECT(strcmp(notes, "{\"epoch\":1}") == 0);
}

static void weights_go_through_a_file(trainexport_trainer* trainer) {
  trainexport_tensors* weights = NULL;
  trainexport_tensors* again = NULL;
  OK(trainexport_state_dict(trainer, false, &weights));
  OK(trainexport_write_tensors("model.safetensors", weights->items, weights->count));
  OK(trainexport_read_tensors("model.safetensors", &again));
  EXPECT(again->count == weights->count && !trainexport_find(again->items, again->count, "absent"));
  for (size_t at = 0; at < weights->count; ++at) {
    const trainexport_tensor* own = &weights->items[at];
    EXPECT(memcmp(trainexport_find(again->items, again->count, own->name)->data, own->data, own->bytes) == 0);
  }
  trainexport_free_tensors(weights);
  trainexport_free_tensors(again);
}

static double first_loss(trainexport_options options) {
  trainexport_trainer* trainer = NULL;
  trainexport_result result;
  OK(trainexport_load("artifact", &options, &trainer));
  OK(trainexport_step(trainer, batch, 2, &result));
  trainexport_free(trainer);
  return result.loss;
}

int main(int argc, char** argv) {
  trainexport_trainer* trainer = NULL;
  EXPECT(argc == 2 && chdir(argv[1]) == 0);
  for (int at = 0; at < 100; ++at) images[at] = (float)(at * at % 17) / 8;
  const trainexport_options from_system = {.seed_from_system = true};
  EXPECT(first_loss((trainexport_options){.seed = 5}) == first_loss((trainexport_options){.seed = 5}));
  EXPECT(first_loss(from_system) != first_loss(from_system) || first_loss(from_system) != first_loss(from_system));

  FAILS(trainexport_load("absent", NULL, &trainer), "does not exist");
  FAILS(trainexport_load("artifact/manifest.json", NULL, &trainer), "unpack it first");
  REFUSED(trainexport_load(NULL, NULL, &trainer), "NULL");
  REFUSED(trainexport_load("artifact", NULL, NULL), "NULL");
  REFUSED(trainexport_load("artifact", &(trainexport_options){.threads = -1}, &trainer), "threads");
  EXPECT(!trainer);
  OK(trainexport_load("artifact", NULL, &trainer));
  bad_arguments(trainer);
  EXPECT(rename("artifact", "moved") == 0); /* the trainer has all that it needs */
  OK(trainexport_evaluate(trainer, batch, 2, NULL));
  a_full_disk_leaves_the_earlier_checkpoint(trainer);
  weights_go_through_a_file(trainer);
  trainexport_free(trainer);
  trainexport_free(NULL);
  trainexport_free_tensors(NULL);
  return 0;
}
