// Times the uneven calls through the C interface, with 8 ranks on one GPU and a thread for each.
//
//   nvcc -std=c++20 -O2 -arch=sm_90 -Iexecutor/nccl/include benches/uneven.cu -o uneven \
//       -Ltarget/release -lnccl
//   LD_PRELOAD=target/release/libnccl.so ./uneven < cases
//
// A case is a line of a kind and a size. It prints the median over rounds of the slowest rank's
// microseconds in a graph's replay, and the wrong elements of the last call.
//
//   alltoall, sendrecv, alltoallv, device   The bytes of a rank's buffer, in equal shares. `device` has
//                                           its counts in device memory.
//   pair                                    As `device`, but all the bytes go from rank 0 to rank 1.
//   dispatch, experts                       A rank's tokens, dispatched or also combined: 7168 bf16, 8 of
//                                           256 experts at random. An empty kernel precedes each call.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <cstdio>
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "nccl.h"

#define CHECK(call) \
  if (const int code = (call)) fprintf(stderr, "%s: %d %s\n", #call, code, ncclGetLastError(nullptr)), _Exit(1)

constexpr int RANKS = 8, ROUNDS = 7, HIDDEN = 7168, TOP_K = 8, EXPERTS = 256;
using Number = __nv_bfloat16;
using Work = std::function<void()>;

struct Case {
  std::string kind;
  size_t size;

  bool has_tokens() const { return kind == "dispatch" || kind == "experts"; }
  size_t bytes() const { return has_tokens() ? size * HIDDEN * sizeof(Number) : size; }
};

// Eight of these add up exactly in bf16.
__device__ float value(int rank, size_t at) { return (at * 2654435761u >> 13 ^ rank * 5) % 31 + 1; }

__global__ void nothing() {}

__global__ void fill(Number* to, size_t count, int rank) {
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
    to[at] = value(rank, at);
}

// With `copies`, element `at` is a sum of that many of the rank's own. Without, it is part of a share.
__global__ void count_wrong(const Number* found, size_t count, int rank, size_t share, const int* copies,
                            unsigned* wrong) {
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    const size_t start = share == count ? 0 : rank * share;
    const float expected = copies ? copies[at / HIDDEN] * value(rank, at) : value(at / share, start + at % share);
    if (float(found[at]) != expected) atomicAdd(wrong, 1);
  }
}

std::barrier meeting(RANKS);
float times[RANKS];
std::atomic<unsigned> all_wrong;

class Rank {
  const int rank;
  ncclComm_t comm;
  cudaStream_t stream;
  cudaEvent_t began, ended;
  Number *input, *output, *rows;
  int *ids, *row_ids, *copies;
  float *weights, *row_weights;
  int64_t *sent, *received;
  unsigned* wrong;
  void* handle;

  template <class T> static void allocate(T*& pointer, size_t count) { CHECK(cudaMalloc(&pointer, count * sizeof(T))); }
  template <class T> void upload(T* to, const std::vector<T>& values) {
    CHECK(cudaMemcpyAsync(to, values.data(), values.size() * sizeof(T), cudaMemcpyDefault, stream));
    CHECK(cudaStreamSynchronize(stream));
  }

  void settle() {
    CHECK(cudaStreamSynchronize(stream));
    meeting.arrive_and_wait();
  }

  Work all_to_all(const Case& it) {
    const size_t whole = it.size / sizeof(Number), share = whole / RANKS;
    std::vector<size_t> counts(RANKS, share), offsets(RANKS);
    std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), size_t(0));
    std::vector<int64_t> on_device(RANKS, it.kind == "pair" ? 0 : share);
    if (it.kind == "pair" && rank == 0) on_device[1] = whole;
    upload(sent, on_device);
    return [=, this] {
      if (it.kind == "alltoall") {
        CHECK(ncclAlltoAll(input, output, share, ncclBfloat16, comm, stream));
      } else if (it.kind == "alltoallv") {
        CHECK(ncclAllToAllv(input, counts.data(), offsets.data(), output, counts.data(), offsets.data(), ncclBfloat16,
                            comm, stream));
      } else if (it.kind == "sendrecv") {
        CHECK(ncclGroupStart());
        for (int peer = 0; peer < RANKS; peer++) {
          CHECK(ncclSend(input + offsets[peer], share, ncclBfloat16, peer, comm, stream));
          CHECK(ncclRecv(output + offsets[peer], share, ncclBfloat16, peer, comm, stream));
        }
        CHECK(ncclGroupEnd());
      } else {
        CHECK(mscclAllToAllvDevice(input, whole, sent, nullptr, output, whole, received, received + RANKS, 1,
                                   ncclBfloat16, comm, stream));
      }
    };
  }

  Work experts(const Case& it) {
    std::mt19937 random(rank);
    std::vector<int> all(EXPERTS), chosen, distinct;
    std::iota(all.begin(), all.end(), 0);
    for (size_t token = 0; token < it.size; token++) {
      std::shuffle(all.begin(), all.end(), random);
      chosen.insert(chosen.end(), all.begin(), all.begin() + TOP_K);
      const auto with = [](unsigned ranks, int id) { return ranks | 1u << id / (EXPERTS / RANKS); };
      distinct.push_back(std::popcount(std::accumulate(all.begin(), all.begin() + TOP_K, 0u, with)));
    }
    upload(ids, chosen);
    upload(copies, distinct);
    const size_t row_bytes = HIDDEN * sizeof(Number);
    const mscclDispatcherConfig_t config = {sizeof config, it.size, 0, row_bytes, 0, EXPERTS, TOP_K, ncclInt32};
    mscclDispatcher_t dispatcher;
    size_t handle_bytes;
    CHECK(mscclDispatcherCreate(&config, comm, &dispatcher, &handle_bytes));
    CHECK(cudaMalloc(&handle, handle_bytes));
    return [=, this] {
      nothing<<<1, 32, 0, stream>>>();
      CHECK(mscclDispatch(input, nullptr, ids, weights, it.size, row_bytes, 0, rows, nullptr, row_ids, row_weights,
                          received, handle, dispatcher, comm, stream));
      if (it.kind == "dispatch") return;
      nothing<<<1, 32, 0, stream>>>();
      CHECK(mscclCombine(rows, nullptr, output, it.size, HIDDEN, ncclBfloat16, handle, dispatcher, comm, stream));
    };
  }

  float time(const Work& call, int calls) {
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    for (int k = 0; k < calls; k++) call();
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    CHECK(cudaGraphUpload(ready, stream));
    std::vector<float> rounds;
    for (int round = 0; round <= ROUNDS; round++) {
      settle();
      CHECK(cudaEventRecord(began, stream));
      CHECK(cudaGraphLaunch(ready, stream));
      CHECK(cudaEventRecord(ended, stream));
      CHECK(cudaEventSynchronize(ended));
      CHECK(cudaEventElapsedTime(&times[rank], began, ended));
      meeting.arrive_and_wait();
      if (round > 0) rounds.push_back(*std::max_element(times, times + RANKS));
    }
    std::sort(rounds.begin(), rounds.end());
    return rounds[ROUNDS / 2] * 1e3 / calls;
  }

 public:
  Rank(int rank, ncclUniqueId id, size_t bytes, size_t tokens) : rank(rank) {
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&began));
    CHECK(cudaEventCreate(&ended));
    for (Number** it : {&input, &output}) allocate(*it, bytes / sizeof(Number));
    allocate(rows, RANKS * tokens * HIDDEN);
    for (int** it : {&ids, &row_ids, &copies}) allocate(*it, RANKS * tokens * TOP_K);
    for (float** it : {&weights, &row_weights}) allocate(*it, RANKS * tokens * TOP_K);
    for (int64_t** it : {&sent, &received}) allocate(*it, 2 * RANKS);
    allocate(wrong, 1);
    fill<<<256, 256, 0, stream>>>(input, bytes / sizeof(Number), rank);
    settle();
    CHECK(ncclCommInitRank(&comm, RANKS, id, rank));
  }

  void measure(const Case& it) {
    const Work call = it.has_tokens() ? experts(it) : all_to_all(it);
    settle();
    call();
    settle();
    CHECK(cudaMemsetAsync(output, 0, it.bytes(), stream));
    CHECK(cudaMemsetAsync(wrong, 0, sizeof *wrong, stream));
    const float microseconds = time(call, it.bytes() <= 1 << 20 ? 200 : 20);
    const size_t count = it.bytes() / sizeof(Number);
    if (it.kind != "dispatch" && (it.kind != "pair" || rank == 1)) {
      const size_t share = it.kind == "pair" ? count : count / RANKS;
      count_wrong<<<256, 256, 0, stream>>>(output, count, rank, share, it.has_tokens() ? copies : nullptr, wrong);
    }
    unsigned own;
    CHECK(cudaMemcpyAsync(&own, wrong, sizeof own, cudaMemcpyDefault, stream));
    CHECK(cudaStreamSynchronize(stream));
    all_wrong += own;
    ncclResult_t late;
    CHECK(ncclCommGetAsyncError(comm, &late));
    CHECK(late);
    meeting.arrive_and_wait();
    if (rank == 0)
      printf("%-10s %9zu %9.2f us  wrong %u\n", it.kind.c_str(), it.size, microseconds, all_wrong.exchange(0));
  }
};

int main() {
  // Ranks that share a GPU wait for each other, so each needs its own hardware queue.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setvbuf(stdout, nullptr, _IOLBF, 0);
  const std::vector<std::string> kinds = {"alltoall", "sendrecv", "alltoallv", "device", "pair", "dispatch", "experts"};
  std::vector<Case> cases;
  size_t bytes = 16, tokens = 1;
  for (Case it; std::cin >> it.kind >> it.size; cases.push_back(it)) {
    if (!std::count(kinds.begin(), kinds.end(), it.kind))
      return fprintf(stderr, "`%s` is no kind of case\n", it.kind.c_str()), 2;
    bytes = std::max(bytes, it.bytes());
    tokens = std::max(tokens, it.has_tokens() ? it.size : 0);
  }
  ncclUniqueId id;
  CHECK(ncclGetUniqueId(&id));
  std::vector<std::jthread> threads;
  for (int number = 0; number < RANKS; number++) {
    threads.emplace_back([&, number] {
      Rank rank(number, id, bytes, tokens);
      for (const Case& it : cases) rank.measure(it);
    });
  }
}
