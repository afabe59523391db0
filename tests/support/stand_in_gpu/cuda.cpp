// One library in place of the CUDA runtime, the driver, cuBLAS, cuDNN and NVML, loaded with LD_PRELOAD.
// Device memory is host memory, kernels compute nothing, and launches and graphs are reported to a hook.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

using std::string;
using std::to_string;

struct Function {
  string name;
  std::map<int, int> parameter_sizes;  // By position.
};
struct Node {
  CUgraphNodeType type;
  Function* function;  // Null for a library's kernel.
  int edge_type;       // Of the edge from the node before it, or -1 while there is none.
};
using Graph = std::vector<Node*>;

static void (*hook)(const char*);
static Graph* capturing;
static cudaStream_t captured_stream;
static unsigned long long captures;
static size_t memory_limit = 80ull << 30;

static void report(const string& line) {
  if (hook) hook(line.c_str());
}

static int capability() { return atoi(getenv("STAND_IN_CAPABILITY")); }
static int shared_memory() { return capability() == 90 || capability() == 100 ? 232448 : 101376; }
static bool is_captured(cudaStream_t stream) { return capturing && stream == captured_stream; }

static cudaError_t enqueue(cudaStream_t stream, CUgraphNodeType type, Function* function = nullptr) {
  if (is_captured(stream)) capturing->push_back(new Node{type, function, 0});
  return cudaSuccess;
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory();
    default: return 65536;
  }
}

// The sizes of a kernel's parameters are among the attributes in its section of the cubin.
static Function* read_function(const char* cubin, const string& name) {
  auto header = (const Elf64_Ehdr*)cubin;
  auto sections = (const Elf64_Shdr*)(cubin + header->e_shoff);
  for (auto section = sections; section < sections + header->e_shnum; ++section) {
    if (".nv.info." + name != cubin + sections[header->e_shstrndx].sh_offset + section->sh_name) continue;
    auto function = new Function{name};
    auto entry = (const uint16_t*)(cubin + section->sh_offset), end = entry + section->sh_size / 2;
    for (; entry < end; entry += 2 + ((entry[0] & 0xff) == 4 ? entry[1] / 2 : 0)) {
      if (entry[0] == 0x1704) function->parameter_sizes[entry[4]] = entry[7] >> 2;
      if (entry[0] == 0x4504) function->parameter_sizes[entry[4]] = entry[6];
    }
    return function;
  }
  return nullptr;
}

static int not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

static void* entry_point(const string& name) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  for (auto suffix : {"_v2", ""}) {
    if (void* found = dlsym(library, (name + suffix).c_str())) return found;
  }
  return (void*)not_supported;
}

// The generated names.cpp adds the calls that only have to succeed.
#define SET(where, value) { *(where) = value; return {}; }
extern "C" {

void stand_in_set_hook(void (*function)(const char*)) { hook = function; }

// Devices
cudaError_t cudaGetDeviceCount(int* count) SET(count, 1)
cudaError_t cudaGetDevice(int* device) SET(device, 0)
cudaError_t cudaDriverGetVersion(int* version) SET(version, 13020)
cudaError_t cudaRuntimeGetVersion(int* version) SET(version, CUDART_VERSION)
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) SET(value, attribute(which))
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0; SET(greatest, -3) }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  snprintf(device->name, sizeof device->name, "Stand-in sm_%d", capability());
  device->major = capability() / 10;
  device->minor = capability() % 10;
  device->totalGlobalMem = memory_limit;
  device->l2CacheSize = 1 << 20;
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = device->sharedMemPerMultiprocessor = shared_memory();
  for (int axis = 0; axis < 3; ++axis) {
    device->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
    device->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
  }
  return cudaSuccess;
}
const char* cudaGetErrorString(cudaError_t) { return "an error of the stand-in"; }
CUresult cuGetErrorString(CUresult, const char** text) SET(text, "an error of the stand-in")
CUresult cuDriverGetVersion(int* version) SET(version, 13020)
CUresult cuDeviceGet(CUdevice* device, int) SET(device, 0)
CUresult cuCtxGetDevice(CUdevice* device) SET(device, 0)
CUresult cuCtxGetCurrent(CUcontext* context) SET(context, (CUcontext)1)
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) SET(active, 1)
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) SET(value, attribute(which))
CUresult cuGetProcAddress(const char* name, void** found, int, cuuint64_t, CUdriverProcAddressQueryResult* status) {
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  SET(found, entry_point(name))
}
cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** found, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  SET(found, entry_point(name))
}

// Memory
cudaError_t cudaMalloc(void** pointer, size_t size) SET(pointer, aligned_alloc(512, size))
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return cudaMalloc(pointer, size); }
cudaError_t cudaFree(void* pointer) { free(pointer); return cudaSuccess; }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = memory_limit; SET(total, memory_limit) }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) SET(attributes, {})
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) SET((CUdeviceptr*)value, pointer)
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  memmove(to, from, size);
  return enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  memset(to, value, size);
  return enqueue(stream, CU_GRAPH_NODE_TYPE_MEMSET);
}

// Streams and events
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) SET(stream, (cudaStream_t) new int)
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) SET(event, (cudaEvent_t) new int)
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) SET(milliseconds, 10)
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t stream) {
  if (is_captured(stream)) report("event-in-capture");
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// The libraries' kernels
static cudaStream_t configured_stream;
void** __cudaRegisterFatBinary(void*) { return new void*; }
int __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) SET(&configured_stream, stream)
int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) SET(stream, configured_stream)
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return enqueue(stream, CU_GRAPH_NODE_TYPE_KERNEL);
}
int __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return enqueue(stream, CU_GRAPH_NODE_TYPE_KERNEL);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  SET(&attributes->binaryVersion, capability())
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned)
    SET(blocks, 1)
int cublasCreate_v2(void** handle) SET(handle, new int)
int cublasLtCreate(void** handle) SET(handle, new int)
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) SET(found, 1)

int cudnnCreate(void** handle) SET(handle, new int)
int cudnnGetConvolutionForwardAlgorithm_v7(void*, void*, void*, void*, void*, int, int* found, char* results) {
  memset(results, 0, 48);  // One cudnnConvolutionFwdAlgoPerf_t: the first algorithm, with no workspace.
  results[28] = 3;         // Its mathType is CUDNN_FMA_MATH.
  SET(found, 1)
}

// Triton's kernels
CUresult cuModuleLoadData(CUmodule* module, const void* cubin) SET(module, (CUmodule)cubin)
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)read_function((const char*)module, name);
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuFuncGetName(const char** name, CUfunction function) {
  if (!function) return CUDA_ERROR_INVALID_HANDLE;
  SET(name, ((Function*)function)->name.c_str())
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  SET(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
}
// The map holds its own description, as 64-bit words: launches.py reads it.
CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* address, const cuuint64_t* shape,
    const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (rank > 4 || (size_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
  *map = {(cuuint64_t)address, 0, swizzle, rank};  // Callers change a bit of the second word.
  for (unsigned axis = 0; axis < rank; ++axis) {
    if (box[axis] > 256 || (axis && strides[axis - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
    map->opaque[4 + axis] = shape[axis];
    map->opaque[8 + axis] = axis ? strides[axis - 1] : 0;
    map->opaque[12 + axis] = box[axis];
  }
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(
    CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
    unsigned shared, CUstream stream, void** parameters, void**) {
  if (shared > (unsigned)shared_memory() || y > 65535 || z > 65535) return CUDA_ERROR_INVALID_VALUE;
  auto function = (Function*)handle;
  string line = "launch " + function->name;
  for (unsigned number : {x, y, z, threads}) line += " " + to_string(number);
  for (auto [position, size] : function->parameter_sizes) {
    line += ' ';
    for (auto byte = (unsigned char*)parameters[position]; size--; ++byte) {
      line += {"0123456789abcdef"[*byte >> 4], "0123456789abcdef"[*byte & 15]};
    }
  }
  report(line);
  return (CUresult)enqueue(stream, CU_GRAPH_NODE_TYPE_KERNEL, function);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void**) {
  return cuLaunchKernel(
      function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, 1, 1, c->sharedMemBytes, c->hStream,
      parameters, nullptr);
}

// Graphs, each a chain of nodes
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  captured_stream = stream;
  ++captures;
  SET(&capturing, new Graph)
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = (cudaGraph_t)capturing;
  SET(&capturing, nullptr)
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  SET(status, is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone)
}
cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (id) *id = captures;
  if (graph) *graph = (cudaGraph_t)capturing;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) SET(count, ((Graph*)graph)->size())
CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData*, size_t* count) {
  auto& nodes = *(Graph*)graph;
  for (size_t edge = 0; from && edge < *count; ++edge) {
    from[edge] = (CUgraphNode)nodes[edge];
    to[edge] = (CUgraphNode)nodes[edge + 1];
  }
  SET(count, nodes.empty() ? 0 : nodes.size() - 1)
}
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) SET(type, ((Node*)node)->type)
CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* parameters)
    SET(parameters, {(CUfunction)((Node*)node)->function})
CUresult cuGraphRemoveDependencies(CUgraph, const CUgraphNode*, const CUgraphNode* to, const CUgraphEdgeData*, size_t)
    SET(&((Node*)*to)->edge_type, -1)
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode*, const CUgraphNode* to, const CUgraphEdgeData* data, size_t)
    SET(&((Node*)*to)->edge_type, data->type)
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  string line = "graph";
  for (auto node : *(Graph*)graph) {
    string name = node->function ? node->function->name : node->type == CU_GRAPH_NODE_TYPE_KERNEL ? "library" : "copy";
    line += " " + name + ":" + to_string(node->edge_type);
  }
  report(line);
  SET(executable, (cudaGraphExec_t)graph)
}

// NVML
int nvmlDeviceGetCount_v2(unsigned* count) SET(count, 1)
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** device) SET(device, &memory_limit)
int nvmlSystemGetCudaDriverVersion_v2(int* version) SET(version, 13020)
int nvmlDeviceGetMemoryInfo(void*, size_t* memory) { memory[0] = memory_limit; SET(memory + 1, memory_limit) }
}
