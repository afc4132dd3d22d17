/* A program on vramscope.h, with no Python. Its argument names a scenario. It is C and C++. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vramscope.h>

#define MIB ((size_t)1 << 20)
#define CHECK(condition)                                                                     \
  do {                                                                                       \
    if (!(condition)) {                                                                      \
      fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, vramscope_last_error());   \
      _exit(1);                                                                              \
    }                                                                                        \
  } while (0)
#define SAYS(words) (strstr(vramscope_last_error(), words) != NULL)

/* Calls the driver, or a control of the stand-in's, which saves needing their headers. */
typedef uintptr_t word;
static int call(const char* name, word a, word b, word c, word d) {
  int (*function)(word, word, word, word);
  void* address = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  CHECK(address);
  memcpy(&function, &address, sizeof address);
  return function(a, b, c, d);
}
#define CALL(name, a, b, c, d) CHECK(call(name, (word)(a), (word)(b), (word)(c), (word)(d)) == 0)

static vramscope_stream new_stream(int device) {
  void* context;
  vramscope_stream stream;
  CALL("cuInit", 0, 0, 0, 0);
  CALL("cuDevicePrimaryCtxRetain", &context, device, 0, 0);
  CALL("cuCtxSetCurrent", context, 0, 0, 0);
  CALL("cuStreamCreate", &stream, 1 /* non-blocking */, 0, 0);
  return stream;
}

static void* keep_result(void) {
  return vramscope_malloc(MIB, 0, NULL); /* leaked */
}

static void loop(int marks_steps) {
  for (int step = 0; step < 100; step++) {
    void* scratch = vramscope_malloc(3 * MIB, 0, NULL);
    CHECK(keep_result()); /* leaked, one frame up */
    vramscope_free(scratch, 3 * MIB, 0, NULL);
    if (marks_steps) vramscope_step();
    if (marks_steps && step == 49) {
      vramscope_epoch();
      CHECK(vramscope_report() == VRAMSCOPE_OK);
    }
  }
}
static void leak(void) { loop(1); }
static void unmarked(void) { loop(0); }

static void values(void) {
  unsigned char seen[2] = {0, 0};
  vramscope_stream stream = new_stream(0);
  void* first = vramscope_malloc(1000, 0, stream);
  void* second = vramscope_malloc(1000, 0, stream);
  CHECK(first && (word)first % 256 == 0 && (word)second % 256 == 0);
  CALL("cuMemsetD8Async", first, 7, 1000, stream);
  CALL("cuMemsetD8Async", second, 9, 1000, stream);
  CALL("cuStreamSynchronize", stream, 0, 0, 0);
  CALL("cuMemcpyDtoH_v2", &seen[0], (char*)first + 999, 1, 0);
  CALL("cuMemcpyDtoH_v2", &seen[1], second, 1, 0);
  CHECK(seen[0] == 7 && seen[1] == 9);
  vramscope_free(first, 1000, 0, stream);
  CHECK(vramscope_malloc(1000, 0, NULL) != first);
  CHECK(vramscope_malloc(1000, 0, stream) == first);
  printf("%s\n", vramscope_version());
}

static void full(void) {
  void* block = &block;
  CHECK(vramscope_try_malloc(&block, MIB << 20, 0, NULL) == VRAMSCOPE_OUT_OF_MEMORY && !block);
  printf("%s\n", vramscope_last_error());
  CHECK(vramscope_try_malloc(&block, SIZE_MAX, 0, NULL) == VRAMSCOPE_OUT_OF_MEMORY);
  CHECK(vramscope_malloc(MIB << 20, 0, NULL) == NULL);
}

static void misuse(void) {
  void* block;
  CHECK(!vramscope_malloc(0, 0, NULL) && !*vramscope_last_error());
  CHECK(vramscope_configure("colour:red") == VRAMSCOPE_INVALID && SAYS("`colour` is not"));
  CHECK(vramscope_configure(NULL) == VRAMSCOPE_INVALID);
  CHECK(vramscope_configure("report_dir:chosen") == VRAMSCOPE_OK);
  CHECK(vramscope_try_malloc(NULL, 1, 0, NULL) == VRAMSCOPE_INVALID);
  CHECK(vramscope_try_malloc(&block, 1, 99, NULL) == VRAMSCOPE_INVALID && SAYS("no device 99"));
  CHECK(vramscope_try_malloc(&block, 1, -1, NULL) == VRAMSCOPE_INVALID && SAYS("no device -1"));
  CHECK(vramscope_try_malloc(&block, 1, 0, (vramscope_stream)2) == VRAMSCOPE_UNSUPPORTED);
  CHECK(vramscope_try_malloc(&block, 1024, 0, NULL) == VRAMSCOPE_OK);
  CHECK(vramscope_configure("driver:host") == VRAMSCOPE_INVALID && SAYS("cannot change"));
  CHECK(vramscope_record_stream((char*)block + 512, NULL) == VRAMSCOPE_INVALID);
  vramscope_free(NULL, 0, 0, NULL);
  vramscope_free(block, 1024, 0, NULL);
  vramscope_free(block, 1024, 0, NULL);
  CHECK(vramscope_malloc(1024, 0, (vramscope_stream)1 /* the legacy stream */) == block);
  CHECK(vramscope_malloc(1024, 0, NULL) != block);
}

static void capture(void) {
  void *graph, *other;
  vramscope_stream stream = new_stream(0);
  void* block = vramscope_malloc(MIB, 0, NULL);
  CHECK(vramscope_record_stream(block, stream) == VRAMSCOPE_OK);
  CALL("cuStreamBeginCapture_v2", stream, 0, 0, 0);
  CHECK(vramscope_try_malloc(&other, 1, 0, stream) == VRAMSCOPE_UNSUPPORTED && SAYS("graph"));
  CALL("cuMemsetD8Async", block, 1, 8, stream);
  vramscope_free(block, MIB, 0, NULL);
  CHECK(vramscope_try_malloc(&other, MIB, 0, NULL) == VRAMSCOPE_OK && other != block);
  CALL("cuStreamEndCapture", stream, &graph, 0, 0);
  vramscope_malloc(30 * MIB, 0, NULL);
  CALL("cuCtxSynchronize", 0, 0, 0, 0);
  CHECK(vramscope_malloc(MIB, 0, NULL) == block);
}

/* A block that a held stream uses is not reused, whichever way the stream was named. */
static void waits_for(int device, vramscope_stream stream, int by_free) {
  void* block = vramscope_malloc(16 * MIB, 0, NULL);
  CALL("standin_hold", device, stream, 0, 0);
  void* own = vramscope_malloc(8, device, stream);
  CALL("cuMemsetD8Async", device ? own : block, 1, 8, stream);
  if (!by_free) CHECK(vramscope_record_stream(block, stream) == VRAMSCOPE_OK);
  vramscope_free(block, 0, 0, by_free ? stream : NULL);
  CHECK(vramscope_malloc(16 * MIB, 0, NULL) != block);
  CALL("standin_release", device, stream, 0, 0);
  CHECK(vramscope_malloc(16 * MIB, 0, NULL) == block);
}
static void streams(void) {
  waits_for(0, new_stream(0), 0);
  waits_for(0, new_stream(0), 1);
}
static void default_stream_of_another_device(void) {
  new_stream(1);
  waits_for(1, NULL, 0);
}

static void stream_of_another_device(void) {
  vramscope_stream stream = new_stream(1);
  void* block = vramscope_malloc(16 * MIB, 0, NULL);
  CALL("standin_hold", 1, stream, 0, 0);
  CALL("cuMemsetD8Async", vramscope_malloc(8, 1, stream), 1, 8, stream);
  CHECK(vramscope_record_stream(block, stream) == VRAMSCOPE_OK);
  vramscope_free(block, 0, 0, NULL);
  void* next = vramscope_malloc(16 * MIB, 0, NULL);
  CHECK(next && (next != block || call("cuStreamQuery", (word)stream, 0, 0, 0) == 0));
}

static void emptying(void) {
  size_t used;
  vramscope_free(vramscope_malloc(32 * MIB, 1, NULL), 0, 1, NULL);
  CALL("standin_used", 1, &used, 0, 0);
  CHECK(used == 32 * MIB && vramscope_empty_cache() == VRAMSCOPE_OK);
  CALL("standin_used", 1, &used, 0, 0);
  CHECK(used == 0);
}

static void* scribble(void* mark) {
  for (size_t round = 0; round < 2000; round++) {
    size_t size = 1 + round * 37 % 5000;
    unsigned char* block = (unsigned char*)vramscope_malloc(size, 0, NULL);
    memset(block, (int)(word)mark, size);
    sched_yield();
    for (size_t at = 0; at < size; at++) CHECK(block[at] == (word)mark);
    vramscope_free(block, size, 0, NULL);
  }
  return NULL;
}

/* For the host driver. */
static void threads_and_forks(void) {
  pthread_t threads[4];
  CHECK(vramscope_malloc(1, 0, NULL));
  for (word at = 0; at < 4; at++) pthread_create(&threads[at], NULL, scribble, (void*)at);
  for (int child = 0; child < 10; child++) {
    int status;
    if (fork() == 0) exit(child % 2 && !vramscope_malloc(1, 0, NULL));
    CHECK(wait(&status) > 0 && status == 0);
  }
  for (int at = 0; at < 4; at++) pthread_join(threads[at], NULL);
}

/* Calls into a library that is loaded after the first stack was read. */
static void plug_in(void) {
  void* (*allocate)(size_t, int, vramscope_stream);
  CHECK(vramscope_malloc(1, 0, NULL));
  void* address = dlsym(dlopen(getenv("SHIM"), RTLD_NOW), "shim_malloc");
  memcpy(&allocate, &address, sizeof address);
  CHECK(address && !allocate(MIB << 20, 0, NULL));
}

static void once(void) {
  void* block;
  vramscope_status status = vramscope_try_malloc(&block, 1, 0, NULL);
  if (status == VRAMSCOPE_OK) status = vramscope_report();
  printf("%d %s\n", status, vramscope_last_error());
}

int main(int count, char** arguments) {
#define SCENARIO(name) \
  if (count == 2 && !strcmp(arguments[1], #name)) return name(), 0
  CHECK(!dlsym(dlopen(NULL, RTLD_LAZY), "Py_IsInitialized"));
  SCENARIO(leak);
  SCENARIO(unmarked);
  SCENARIO(values);
  SCENARIO(full);
  SCENARIO(misuse);
  SCENARIO(capture);
  SCENARIO(streams);
  SCENARIO(default_stream_of_another_device);
  SCENARIO(stream_of_another_device);
  SCENARIO(emptying);
  SCENARIO(plug_in);
  SCENARIO(threads_and_forks);
  SCENARIO(once);
  return 2;
}
