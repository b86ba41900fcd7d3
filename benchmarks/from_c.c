/* The C loader as a contender: from_c MODE ARTIFACT BATCHES
 *
 * BATCHES is a safetensors file with the artifact's inputs, each with a further first axis that counts the batches.
 * The modes `time` and `memory` answer as worker.py does, and `serve` as language_model.py's workers do.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <trainexport.h>

enum { MAX_INPUTS = 8, MAX_STEPS = 1 << 16, LINE = 256 };

static trainexport_trainer* trainer;
static trainexport_tensors* batches;

static void check(trainexport_status status) {
  if (status == TRAINEXPORT_OK) return;
  fprintf(stderr, "Error: %s\n", trainexport_message());
  exit(1);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double megabytes(const char* field) {
  char line[LINE];
  double found = 0;
  FILE* status = fopen("/proc/self/status", "r");
  while (fgets(line, LINE, status)) {
    if (strncmp(line, field, strlen(field)) == 0) found = strtod(line + strlen(field) + 1, NULL) * 1024 / 1e6;
  }
  fclose(status);
  return found;
}

static double step(size_t number) {
  trainexport_tensor batch[MAX_INPUTS];
  for (size_t at = 0; at < batches->count; ++at) {
    const trainexport_tensor all = batches->items[at];
    const size_t bytes = all.bytes / all.shape[0];
    const char* data = (const char*)all.data + number % all.shape[0] * bytes;
    batch[at] = (trainexport_tensor){all.name, all.dtype, all.rank - 1, all.shape + 1, data, bytes};
  }
  trainexport_result result;
  check(trainexport_step(trainer, batch, batches->count, &result));
  return result.loss;
}

static int ascending(const void* one, const void* other) {
  return (*(const double*)one > *(const double*)other) - (*(const double*)one < *(const double*)other);
}

static double median_step(double seconds) {
  static double times[MAX_STEPS];
  size_t count = 0;
  for (const double end = now() + seconds; count < 2 || (count < MAX_STEPS && now() < end); ++count) {
    const double started = now();
    step(count);
    times[count] = now() - started;
  }
  qsort(times, count, sizeof *times, ascending);
  return times[count / 2];
}

int main(int argc, char** argv) {
  char line[LINE];
  if (argc != 4) return 2;
  setvbuf(stdout, NULL, _IOLBF, 0);
  check(trainexport_load(argv[2], NULL, &trainer));
  check(trainexport_read_tensors(argv[3], &batches));
  if (strcmp(argv[1], "time") == 0) {
    const double started = now();
    const double first = step(0);
    printf("%.9f\n[%.9g", now() - started, first);
    for (int again = 0; again < 3; ++again) printf(", %.9g", step(0));
    printf("]\n");
    while (fgets(line, LINE, stdin)) printf("%.9f\n", median_step(strtod(line, NULL)));
  } else if (strcmp(argv[1], "memory") == 0) {
    for (size_t number = 0; number < 4; ++number) step(number);
    printf("{\"resting\": %f, \"peak\": %f}\n", megabytes("VmRSS"), megabytes("VmHWM"));
  } else {
    for (size_t number = 0; fgets(line, LINE, stdin); ++number) {
      const double started = now();
      const double loss = step(number);
      const double seconds = now() - started;
      const double peak = megabytes("VmHWM");
      printf("{\"loss\": %.9g, \"seconds\": %f, \"peak\": %f, \"unmapped\": %f}\n", loss, seconds, peak,
             peak - megabytes("RssFile"));
    }
  }
  return 0;
}
