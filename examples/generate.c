/* Generates text, as token ids, with the package of export_llm.py, on the CPU or a GPU:
 *
 *     cc examples/generate.c -I PACKAGE -L PACKAGE -lspotweld_model -Wl,-rpath,PACKAGE -o generate
 *     ./generate PACKAGE COUNT TOKEN...
 *
 * It prints the COUNT tokens that follow the given ones. */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "spotweld.h"

static void check(int status) {
  if (status != SPOTWELD_OK) fprintf(stderr, "%s\n", spotweld_error()), exit(status);
}

static spotweld_tensor tokens_on_the_device(spotweld_model* model, int64_t count) {
  spotweld_tensor made = {.bytes = count * sizeof(int64_t), .dtype = SPOTWELD_INT64, .rank = 2, .shape = {1, count}};
  check(spotweld_allocate(model, made.bytes, &made.data));
  return made;
}

int main(int count, char** words) {
  if (count < 4) return fprintf(stderr, "usage: generate PACKAGE COUNT TOKEN...\n"), 10;
  const spotweld_settings settings = {.cuda_graphs = 1};
  spotweld_model *model, *prefill, *decode;
  spotweld_session* session;
  check(spotweld_create(words[1], &settings, &model));
  check(spotweld_entry(model, "prefill", &prefill));
  check(spotweld_entry(model, "decode", &decode));
  check(spotweld_create_session(model, &session));

  spotweld_tensor prompt = tokens_on_the_device(model, count - 3);
  for (int at = 3; at < count; ++at) {
    const int64_t token = strtoll(words[at], NULL, 10);
    check(spotweld_copy(model, (int64_t*)prompt.data + at - 3, &token, sizeof(token), NULL));
  }
  /* Each step's output is the next one's input, so two buffers take turns. */
  spotweld_tensor latest[2] = {tokens_on_the_device(model, 1), tokens_on_the_device(model, 1)};
  for (int step = 0; step < atoi(words[2]); ++step) {
    spotweld_tensor *input = step ? &latest[1 - step % 2] : &prompt, *output = &latest[step % 2];
    int64_t token;
    check(spotweld_run_session(step ? decode : prefill, session, input, 1, output, 1, NULL));
    check(spotweld_copy(model, &token, output->data, sizeof(token), NULL));
    printf("%" PRId64 "\n", token), fflush(stdout);
  }
  spotweld_destroy_session(session);
  spotweld_destroy(model);
  return 0;
}
