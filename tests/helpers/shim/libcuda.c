// A stand-in for the CUDA driver library, which records the last launch. It runs nothing.

#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

typedef struct { int id, padding, value; char rest[60]; } Attribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned attribute_count;
} Config;

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, INVALID_CLUSTER_SIZE = 912 };
static __thread int depth;  // of the context stack
static __thread void* contexts[8];
static int shared_limit = 48 << 10;
int64_t last_launch[10];
void* last_contexts[2];  // of the last launch's function, and the one that was current
int major = 9, largest_cluster = 8, launches, carveout;

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit)
// A context, and whatever is loaded in it, is 100 plus the index of its device.
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(int64_t* context, int device) { return *context = 100 + device, 0; }
int cuModuleGetFunction(void** function, void* module) { return *function = module, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "Stand-in"), 0; }
int cuDeviceGetAttribute(int* value, int which) {
  *value = which == 75 ? major : which == 76 ? 0 : which == 16 ? 132
      : which == 82 ? 65536 : which == 39 ? 2048 : 227 << 10;
  return 0;
}
int cuGetErrorString(int error, const char** text) { return *text = "refused", 0; }
int cuGetErrorName(int error, const char** text) { return *text = "INVALID", 0; }
int cuCtxPushCurrent(void* context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent() { return --depth, 0; }
int cuCtxGetCurrent(void** context) { return *context = depth ? contexts[depth] : 0, 0; }
int cuCtxSetCurrent(void* context) { return contexts[depth = 1] = context, 0; }
int cuModuleLoadData(void** module, const char* image) {
  *module = contexts[depth];
  return !depth ? INVALID_CONTEXT : memcmp(image, "\177ELF", 4) ? INVALID_VALUE : 0;
}
int cuFuncSetAttribute(void* function, int which, int value) { return *(which == 9 ? &carveout : &shared_limit) = value, 0; }
int cuFuncGetAttribute(int* value) { return *value = 0, 0; }

int cuModuleGetGlobal(int64_t* address, size_t* bytes) { return *address = 4096, *bytes = 64 * 16, 0; }
int cuStreamIsCapturing(int64_t stream, int* status) { return *status = stream == 13, 0; }
int cuStreamGetId(int64_t stream, int64_t* id) { return *id = stream, 0; }

int cuLaunchKernelEx(const Config* c, void* function, int64_t** parameters) {
  if (!depth) return INVALID_CONTEXT;
  if (c->shared_bytes > shared_limit || c->block[0] > 1024) return INVALID_VALUE;
  if (c->attribute_count > 1 && c->attributes[1].value > largest_cluster) return INVALID_CLUSTER_SIZE;
  ++launches;
  last_contexts[0] = function, last_contexts[1] = contexts[depth];
  const int64_t seen[10] = {
      c->grid[0], c->block[0], c->shared_bytes, (int64_t)c->stream,
      c->attribute_count ? c->attributes->id : 0, c->attribute_count ? c->attributes->value : 0,
      c->attribute_count > 1 && c->attributes[1].id == 4 ? c->attributes[1].value : 0,
      parameters[0][0], parameters[0][1], parameters[0][2]};
  return memcpy(last_launch, seen, sizeof(seen)), 0;
}

int cuGetProcAddress_v2(const char* name, void** function) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return *function ? 0 : NOT_FOUND;
}
