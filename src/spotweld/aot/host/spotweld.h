/* The C interface of a spotweld package, formats 1 and 2. Link with the package's libspotweld_model.so.
 *
 * Functions that return an int return a spotweld_status, and leave its text in spotweld_error().
 * Any number of threads may call them on one model at once, except those that destroy. */
#ifndef SPOTWELD_H
#define SPOTWELD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define SPOTWELD_FORMAT 2
#define SPOTWELD_MAX_RANK 12

typedef enum {
  SPOTWELD_OK,
  SPOTWELD_BAD_PACKAGE,   /* missing, damaged, or of a newer format */
  SPOTWELD_WRONG_MACHINE, /* the processor, the GPU or a library does not suit the package */
  SPOTWELD_BAD_ARGUMENT,  /* a wrong type, shape or position, or a buffer that is too small */
  SPOTWELD_FAILED         /* no memory, an index out of range, or an error of a library */
} spotweld_status;

typedef enum {
  SPOTWELD_BOOL, SPOTWELD_UINT8, SPOTWELD_INT8, SPOTWELD_INT16, SPOTWELD_INT32, SPOTWELD_INT64,
  SPOTWELD_FLOAT8_E4M3FN, SPOTWELD_FLOAT8_E5M2, SPOTWELD_FLOAT16, SPOTWELD_BFLOAT16,
  SPOTWELD_FLOAT32, SPOTWELD_FLOAT64
} spotweld_dtype;

typedef enum { SPOTWELD_INPUT, SPOTWELD_OUTPUT, SPOTWELD_WEIGHT, SPOTWELD_STATE } spotweld_role;

typedef struct spotweld_model spotweld_model;
typedef struct spotweld_session spotweld_session;

/* All zeros are the defaults. */
typedef struct {
  int32_t gpu;         /* the index of the GPU */
  int32_t cuda_graphs; /* replay a CUDA graph when a call's shapes and buffers come again */
  int32_t threads;     /* of each call on the CPU; 0 is OpenMP's default */
  const char* blas;    /* a CBLAS library to use in place of the package's or the system's */
} spotweld_settings;

/* Elements without gaps, in the order that the tensor's description gives. */
typedef struct {
  void* data;   /* on the package's device */
  size_t bytes; /* of the buffer, which may be larger than the tensor */
  int32_t dtype, rank;
  int64_t shape[SPOTWELD_MAX_RANK];
} spotweld_tensor;

typedef struct {
  const char* name; /* lives as long as the model */
  int32_t dtype, rank;
  int64_t smallest[SPOTWELD_MAX_RANK];
  int64_t largest[SPOTWELD_MAX_RANK]; /* -1 where no bound was declared */
  int32_t order[SPOTWELD_MAX_RANK];   /* dimensions from slowest to fastest; row-major is 0, 1, ... */
  size_t largest_bytes;               /* 0 where there is no bound */
  int32_t is_overwritten;             /* an input that the model changes in place */
} spotweld_description;

/* `folder` is the package, and `settings` may be null. */
int spotweld_create(const char* folder, const spotweld_settings* settings, spotweld_model** model);
/* Waits for the model's work on the GPU. */
void spotweld_destroy(spotweld_model* model);
/* The text of this thread's latest error. */
const char* spotweld_error(void);

/* The names of the entry points, from index 0, and null after the last. */
const char* spotweld_entry_name(const spotweld_model* model, int32_t index);
/* The same model, but with this entry point's inputs, outputs and calls in place of the first's. It
 * is no copy: destroy the model once, through any of them. */
int spotweld_entry(spotweld_model* model, const char* name, spotweld_model** entry);

int32_t spotweld_count(const spotweld_model* model, spotweld_role role);
int spotweld_describe(const spotweld_model* model, spotweld_role role, int32_t index,
                      spotweld_description* description);
size_t spotweld_element_bytes(int32_t dtype);

/* Sets each output's dtype, rank, shape and bytes for these inputs, whose data it does not read. A size
 * that depends on data is at its largest here, and as it turned out after a call. */
int spotweld_output_shapes(spotweld_model* model, const spotweld_tensor* inputs, int32_t input_count,
                           spotweld_tensor* outputs, int32_t output_count);

/* Each output brings data and bytes, and gets its dtype, rank and shape. On a GPU this queues the
 * work on `stream`, a cudaStream_t or null, and returns. On the CPU `stream` is ignored. */
int spotweld_run(spotweld_model* model, const spotweld_tensor* inputs, int32_t input_count,
                 spotweld_tensor* outputs, int32_t output_count, void* stream);

/* A session holds one copy of the model's state, such as a KV cache, and a random number generator.
 * It starts with the state that was exported, and with a seed from the operating system. Calls in
 * one session take turns, also across streams. Calls in different sessions run at once. */
int spotweld_create_session(spotweld_model* model, spotweld_session** session);
/* Waits for its work on the GPU. The model's weights stay in memory until its last session ends. */
void spotweld_destroy_session(spotweld_session* session);
/* Like spotweld_run, which is this with a null session. A call that changes state first checks its
 * positions, and on a GPU waits for that check. After SPOTWELD_BAD_ARGUMENT the state is as it was.
 * After SPOTWELD_FAILED the session may refuse calls until it is reset or copied into. */
int spotweld_run_session(spotweld_model* model, spotweld_session* session, const spotweld_tensor* inputs,
                         int32_t input_count, spotweld_tensor* outputs, int32_t output_count, void* stream);
/* These four wait for the session's work. A reset leaves the generator as it is; a copy includes it. */
int spotweld_reset_session(spotweld_session* session);
int spotweld_seed_session(spotweld_session* session, uint64_t seed);
int spotweld_copy_session(spotweld_session* to, spotweld_session* from);
/* Copies one tensor of the state, row-major, to a buffer of `bytes` on the host or the device. */
int spotweld_read_state(spotweld_session* session, const char* name, void* to, size_t bytes);

/* Copies some or all weights, which are row-major, finished, and in the host's or the device's
 * memory. Calls go on meanwhile; each uses only the old weights or only the new. After an error the
 * old ones stay. */
int spotweld_replace_weights(spotweld_model* model, const char* const* names,
                             const spotweld_tensor* weights, int32_t count);
/* The same, from a safetensors file. */
int spotweld_load_weights(spotweld_model* model, const char* path);

/* Memory on the package's device, for programs that do not use CUDA themselves. */
int spotweld_allocate(spotweld_model* model, size_t bytes, void** data);
int spotweld_free(spotweld_model* model, void* data);
/* Between the host and the device, either way, after the work on `stream`. It waits for the end. */
int spotweld_copy(spotweld_model* model, void* to, const void* from, size_t bytes, void* stream);
int spotweld_synchronize(spotweld_model* model, void* stream);

/* A DLManagedTensor on memory from spotweld_allocate. That memory then lives until it has been
 * freed, or the model destroyed, and every such tensor deleted. `strides` count elements. */
int spotweld_to_dlpack(spotweld_model* model, const spotweld_tensor* tensor, const int64_t* strides,
                       void** managed);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
