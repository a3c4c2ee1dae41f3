// A stand-in for the CUDA driver library that runs a package on the host's machine. A module's image
// is a kernel's text, which is compiled when it is loaded. All work ends before its call returns.

#include <dlfcn.h>

#include <complex>
#include <fstream>
#include <functional>
#include <map>
#include <string>

#include "machine.cpp"

namespace {

enum { INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700, NOT_WHILE_CAPTURING = 900 };
enum { INVALID_CLUSTER_SIZE = 912 };
struct Attribute { unsigned id, padding, values[16]; };
struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned attribute_count;
};
using Graph = std::vector<std::function<int()>>;

thread_local int depth;  // of the context stack
std::map<char*, size_t> allocated;
std::map<void*, Graph*> capturing;
uintptr_t handles = 16;

int run_kernel(void* module, const Config& c, int cluster, const std::string& parameters) {
  std::vector<Range> ranges;
  for (const auto& [start, bytes] : allocated) ranges.push_back({uintptr_t(start), uintptr_t(start + bytes)});
  long counts[3] = {};
  const int status = launch((void (*)(const void*))dlsym(module, "enter"), parameters.data(), c.grid[0], c.block[0],
                            cluster, c.shared_bytes, ranges.data(), ranges.size(), counts, dlsym(module, "await_count"));
  return status ? ILLEGAL_ADDRESS + status : 0;
}

}  // namespace

extern "C" {

int major = 9, graph_launches = 0, largest_cluster = 8, refused_clusters = 0;

#define SUCCEEDS(name) int name() { return 0; }
#define NEEDS_A_CONTEXT(name) int name() { return depth ? 0 : INVALID_CONTEXT; }
#define MAKES_A_HANDLE(name) int name(uintptr_t* made) { return *made = ++handles, depth ? 0 : INVALID_CONTEXT; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventQuery)
SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuEventDestroy_v2)
NEEDS_A_CONTEXT(cuFuncSetAttribute) NEEDS_A_CONTEXT(cuStreamWaitEvent) NEEDS_A_CONTEXT(cuEventRecord)
MAKES_A_HANDLE(cuStreamCreate) MAKES_A_HANDLE(cuEventCreate)

int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name) { return std::strcpy(name, "Stand-in"), 0; }
int cuDeviceGetAttribute(int* value, int which) { return *value = which == 75 ? major : which == 76 ? 0 : 227 << 10, 0; }
int cuDevicePrimaryCtxRetain(uintptr_t* context) { return *context = 1, 0; }
int cuCtxGetCurrent(uintptr_t* context) { return *context = depth > 0, 0; }
int cuCtxPushCurrent_v2() { return ++depth, 0; }
int cuCtxPopCurrent_v2() { return --depth, 0; }
int cuGetErrorName() { return INVALID_VALUE; }
int cuGetErrorString() { return INVALID_VALUE; }

int cuMemAlloc_v2(char** data, size_t bytes) {
  if (!depth || !capturing.empty()) return depth ? NOT_WHILE_CAPTURING : INVALID_CONTEXT;
  posix_memalign((void**)data, 256, bytes);
  return std::memset(*data, 0xff, allocated[*data] = bytes), 0;
}
// The memory is never used again, so a kernel that still reads it is caught.
int cuMemFree_v2(char* data) { return !allocated.erase(data); }
int cuMemcpyAsync(void* to, const void* from, size_t bytes) { return std::memcpy(to, from, bytes), 0; }
int cuMemsetD8Async(void* to, int value, size_t bytes) { return std::memset(to, value, bytes), 0; }
int cuPointerGetAttribute(void**, int, char* data) {
  auto found = allocated.upper_bound(data);
  return found == allocated.begin() || (--found, data >= found->first + found->second);
}

int cuModuleLoadData(void** module, const char* text) {
  const std::string name = "./kernel" + std::to_string(std::hash<std::string>()(text));
  std::ofstream(name + ".cpp") << text;
  const std::string command = std::getenv("KERNEL_COMPILER") + (" " + name + ".cpp -o " + name);
  if (!std::ifstream(name) && std::system(command.c_str())) return INVALID_IMAGE;
  return (*module = dlopen(name.c_str(), RTLD_NOW)) ? 0 : INVALID_IMAGE;
}
int cuModuleGetFunction(void** function, void* module) { return *function = module, 0; }

int cuLaunchKernelEx(const Config* c, void* module, char** parameters) {
  int cluster = 1;
  for (unsigned at = 0; at < c->attribute_count; ++at)
    if (c->attributes[at].id == 4) cluster = c->attributes[at].values[0];
  if (!depth || c->shared_bytes > 227 << 10 || c->block[0] > 1024 || c->grid[0] % cluster) return INVALID_VALUE;
  if (cluster > largest_cluster) return ++refused_clusters, INVALID_CLUSTER_SIZE;
  const std::string words(parameters[0], ((int (*)())dlsym(module, "parameter_bytes"))());
  const auto work = [=, config = *c] { return run_kernel(module, config, cluster, words); };
  return capturing.count(c->stream) ? capturing[c->stream]->push_back(work), 0 : work();
}

int cuTensorMapEncodeTiled(int64_t* map, int, unsigned rank, int64_t address, const int64_t* sizes, const int64_t* strides,
                           const unsigned* box) {
  if (!depth) return INVALID_CONTEXT;
  const bool has_sizes = std::all_of(sizes, sizes + 4, [](int64_t n) { return n > 0 && n <= int64_t(1) << 32; });
  const bool is_aligned = (address | strides[0] | strides[1] | strides[2]) % 16 == 0 && uintptr_t(map) % 64 == 0;
  if (rank != 4 || !has_sizes || !is_aligned || box[1] > 256) return INVALID_VALUE;
  map[0] = -1, map[1] = address, map[9] = box[1];
  return std::copy_n(sizes, 4, map + 2), std::copy_n(strides, 3, map + 6), 0;
}

// cuBLASLt, for bfloat16 without an activation. Each of its objects is a table of attributes.
using Attributes = std::map<int, int64_t>;
enum { TRANSPOSES = 3, BATCHES = 5, BATCH_STRIDE = 6, EPILOGUE = 7, BIAS = 8, ROWS = -1, COLUMNS = -2, LEADING = -3 };
#define SETS_ONE(name) \
  int name(Attributes* own, int which, const void* value, size_t bytes) { return std::memcpy(&((*own)[which] = 0), value, bytes), 0; }
SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatrixLayoutDestroy) SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceCreate) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute) MAKES_A_HANDLE(cublasLtCreate)
SETS_ONE(cublasLtMatmulDescSetAttribute) SETS_ONE(cublasLtMatrixLayoutSetAttribute)
const char* cublasLtGetStatusString() { return "the stand-in has only bfloat16"; }
int cublasLtMatmulDescCreate(Attributes** made) { return *made = new Attributes, 0; }
int cublasLtMatrixLayoutCreate(Attributes** made, int type, int64_t rows, int64_t columns, int64_t leading) {
  return *made = new Attributes{{ROWS, rows}, {COLUMNS, columns}, {LEADING, leading}, {BATCHES, 1}}, type != 14;
}
int cublasLtMatmulAlgoGetHeuristic(void*, Attributes& operation, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = operation[EPILOGUE] == 1 || operation[EPILOGUE] == 4, 0;
}
int cublasLtMatmul(void*, Attributes& operation, const float* alpha, const uint16_t* a, Attributes& of_a, const uint16_t* b,
                   Attributes& of_b, const float* beta, const uint16_t* c, Attributes& of_c, uint16_t* d, Attributes& of_d,
                   void*, void*, size_t, void* stream) {
  auto work = [=, alpha = *alpha, beta = *beta]() mutable {
    const bool turns_a = operation[TRANSPOSES], turns_b = operation[TRANSPOSES + 1];
    const int64_t depth = of_a[turns_a ? ROWS : COLUMNS], lead_a = of_a[LEADING], lead_b = of_b[LEADING];
    for (int64_t batch = 0; batch < of_d[BATCHES]; ++batch)
      for (int64_t at = 0; at < of_d[ROWS] * of_d[COLUMNS]; ++at) {
        const int64_t i = at % of_d[ROWS], j = at / of_d[ROWS];
        const auto place = [&](Attributes& own) { return batch * own[BATCH_STRIDE] + j * own[LEADING] + i; };
        const uint16_t *left = a + batch * of_a[BATCH_STRIDE], *right = b + batch * of_b[BATCH_STRIDE];
        float sum = 0;
        for (int64_t k = 0; k < depth; ++k)
          sum += element(left + (turns_a ? i * lead_a + k : k * lead_a + i), BF16) *
                 element(right + (turns_b ? k * lead_b + j : j * lead_b + k), BF16);
        sum = alpha * sum + (beta ? beta * element(c + place(of_c), BF16) : 0);
        if (operation[BIAS]) sum += element((uint16_t*)operation[BIAS] + batch * operation[BIAS + 2] + i, BF16);
        uint32_t bits;
        std::memcpy(&bits, &sum, 4), d[place(of_d)] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      }
    return 0;
  };
  return capturing.count(stream) ? capturing[stream]->push_back(work), 0 : work();
}

// cuFFT, by the definition of the transform. The library is also installed under these two's names.
std::vector<std::pair<int, int>> transforms;
int cufftPlan1d(int* plan, int length, int type, int count) {
  return *plan = transforms.size(), transforms.emplace_back(length, count), type != 0x29 || !depth;
}
SUCCEEDS(cufftSetStream) SUCCEEDS(cufftDestroy)
int cufftExecC2C(int plan, const std::complex<float>* from, std::complex<float>* to, int sign) {
  const auto [length, count] = transforms.at(plan);
  for (int at = 0; at < length * count; ++at) {
    to[at] = 0;
    for (int n = 0; n < length; ++n)
      to[at] += from[at - at % length + n] * std::polar(1.f, float(sign * 2 * M_PI * (n * at % length) / length));
  }
  return 0;
}

int cuStreamSynchronize(void* stream) { return capturing.count(stream) ? NOT_WHILE_CAPTURING : 0; }
int cuStreamIsCapturing(void* stream, int* state) { return *state = capturing.count(stream), 0; }
int cuStreamBeginCapture_v2(void* stream) { return stream ? capturing[stream] = new Graph, 0 : INVALID_VALUE; }
int cuStreamEndCapture(void* stream, Graph** graph) { return *graph = capturing[stream], !capturing.erase(stream); }
int cuGraphInstantiateWithFlags(Graph** instance, Graph* graph) { return *instance = graph, 0; }
int cuGraphExecDestroy(Graph* instance) { return delete instance, 0; }
int cuGraphLaunch(Graph* instance) {
  for (const auto& work : *instance)
    if (const int status = work()) return status;
  return ++graph_launches, 0;
}

}
