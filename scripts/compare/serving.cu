// Puts a model server's all-reduce kernel behind the part of NCCL's interface that bench.cc uses.
//
// The kernels are headers of the flashinfer-python package: vLLM's with -DVLLM, and otherwise
// TensorRT-LLM's one-shot. MOST_BYTES is the largest call. All ranks are threads of this process.
#ifdef VLLM
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>
#else
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#endif

#include <algorithm>
#include <barrier>
#include <bit>
#include <cstdio>
#include <mutex>
#include <optional>
#include <vector>

#include "nccl.h"

// Runs no destructor, since other ranks may be waiting for this one.
#define CUDA(call)                                                \
  if (cudaError_t code = (call)) {                                \
    fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(code)); \
    _Exit(1);                                                     \
  }

constexpr int MOST_RANKS = 8;

struct ncclComm {
  int rank, ranks, device, most_blocks;
  // What peers store to, and a table on the device of what this rank needs of them.
  void *shared, *table;
  const void* input;
};

static ncclComm comms[MOST_RANKS];
static std::optional<std::barrier<>> meeting;

template <class T> static T* upload(const std::vector<T>& values) {
  T* memory;
  CUDA(cudaMalloc(&memory, values.size() * sizeof(T)));
  CUDA(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyDefault));
  CUDA(cudaDeviceSynchronize());
  return memory;
}

#ifdef VLLM
// As vLLM launches it, but for the limit on blocks.
constexpr int MOST_BLOCKS = vllm::kMaxBlocks, THREADS = 512;

// Partial sums follow the flags.
static void* allocate_shared(int) { return upload(std::vector<char>(sizeof(vllm::Signal) + MOST_BYTES)); }

static void* make_table(const ncclComm& comm) {
  std::vector<vllm::RankData> inputs(1);
  for (int peer = 0; peer < comm.ranks; peer++) inputs[0].ptrs[peer] = (void*)comms[peer].input;
  return upload(inputs);
}

template <class T, int RANKS> static void launch(const ncclComm& comm, T* output, int count, cudaStream_t stream) {
  vllm::RankSignals signals;
  for (int peer = 0; peer < RANKS; peer++) signals.signals[peer] = (vllm::Signal*)comms[peer].shared;
  const int bytes = count * sizeof(T), lines = bytes / 16;
  const bool one_stage = RANKS == 2 || bytes < (RANKS <= 4 ? 512 : 256) << 10;
  const auto kernel =
      one_stage ? vllm::cross_device_reduce_1stage<T, RANKS> : vllm::cross_device_reduce_2stage<T, RANKS>;
  const int blocks = std::min(comm.most_blocks, (lines + THREADS - 1) / THREADS);
  kernel<<<blocks, THREADS, 0, stream>>>((vllm::RankData*)comm.table, signals, signals.signals[comm.rank], output,
                                         comm.rank, lines);
}
#else
namespace trtllm = flashinfer::trtllm_allreduce_fusion;
constexpr int MOST_BLOCKS = 128;

// Three buffers take turns. Negative zero stands for "not arrived".
static void* allocate_shared(int ranks) {
  return upload(std::vector<float>(3 * ranks * MOST_BYTES / sizeof(float), -0.0f));
}

static void* make_table(const ncclComm& comm) {
  std::vector<void*> workspace(3 * comm.ranks + 1);
  for (int peer = 0; peer < comm.ranks; peer++) workspace[2 * comm.ranks + peer] = comms[peer].shared;
  workspace.back() = upload(std::vector<int>{0, 0, 0, int(comm.ranks * MOST_BYTES), 0});
  return upload(workspace);
}

// A block takes what the kernel calls a token. As in its own launcher, blocks start at 128 threads,
// and a launch may overlap the one before.
template <class T, int RANKS> static void launch(const ncclComm& comm, T* output, int count, cudaStream_t stream) {
  const int lines = count * sizeof(T) / 16;
  const int threads = std::min(lines, std::clamp<int>(std::bit_ceil<unsigned>(lines / comm.most_blocks), 128, 512));
  trtllm::AllReduceFusionParams<T> params = {
      RANKS, comm.rank, count, int(threads * 16 / sizeof(T)), (void**)comm.table, (void*)comm.input, output};
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      dim3(std::min(comm.most_blocks, (lines + threads - 1) / threads)), dim3(threads), 0, stream, &overlap, 1};
  constexpr auto PLAIN = trtllm::AllReduceFusionPattern::kAllReduce;
  CUDA(cudaLaunchKernelEx(&config, trtllm::allreduce_fusion_kernel_oneshot_lamport<PLAIN, T, RANKS, false, false>,
                          params));
}
#endif

template <class T> static void launch_on(const ncclComm& comm, void* output, int count, cudaStream_t stream) {
  (comm.ranks == 2 ? launch<T, 2> : comm.ranks == 4 ? launch<T, 4> : launch<T, 8>)(comm, (T*)output, count, stream);
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId, int rank) {
  static std::once_flag once;
  std::call_once(once, [&] { meeting.emplace(ranks); });
  ncclComm& comm = *(*made = &comms[rank]) = {rank, ranks};
  CUDA(cudaGetDevice(&comm.device));
  comm.shared = allocate_shared(ranks);
  meeting->arrive_and_wait();
  int multiprocessors, sharing = 0;
  for (int peer = 0; peer < ranks; peer++) {
    if (comms[peer].device == comm.device) sharing++;
    // Another rank of this GPU may have enabled it, and a missing path shows as a fault of the kernel.
    else if (cudaDeviceEnablePeerAccess(comms[peer].device, 0)) cudaGetLastError();
  }
  // Ranks that share a GPU wait for each other, so all their blocks must be resident. Both libraries get the
  // multiprocessors that msccl takes on an H100.
  CUDA(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, comm.device));
  comm.most_blocks = std::min<int>({MOST_BLOCKS, 16, int(std::bit_floor<unsigned>(multiprocessors / sharing))});
  return ncclSuccess;
}

// The first call registers the input, which must then stay the same.
ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t,
                           ncclComm_t comm, cudaStream_t stream) {
  if (!comm->input) {
    comm->input = input;
    meeting->arrive_and_wait();
    comm->table = make_table(*comm);
    meeting->arrive_and_wait();
  }
  if (input != comm->input) return ncclInvalidUsage;
  (type == ncclBfloat16 ? launch_on<nv_bfloat16> : launch_on<float>)(*comm, output, count, stream);
  return ncclSuccess;
}

ncclResult_t ncclGetVersion(int* version) { return *version = 0, ncclSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId*) { return ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "invalid usage"; }
const char* ncclGetLastError(ncclComm_t) { return "the input is not the one that was registered"; }
