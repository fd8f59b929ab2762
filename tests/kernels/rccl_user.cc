// A program that was linked against RCCL. Each of two threads sums a byte on a GPU of its own.

#include <hip/hip_runtime_api.h>

#include <cassert>
#include <cstdio>
#include <thread>

struct ncclUniqueId { char internal[128]; };
constexpr int ncclUint8 = 1, ncclSum = 0;

extern "C" {
int ncclGetUniqueId(ncclUniqueId*);
int ncclCommInitRank(void** comm, int ranks, ncclUniqueId, int rank);
int ncclCommCuDevice(void* comm, int* device);
int ncclAllReduce(const void* input, void* output, size_t count, int type, int op, void* comm, hipStream_t);
int ncclCommDestroy(void* comm);
}

static void run(ncclUniqueId id, int rank) {
  void *comm, *buffer;
  hipStream_t stream;
  int device;
  unsigned char value = 20 + rank;
  assert(hipSetDevice(rank) == 0 && hipMalloc(&buffer, 1) == 0 && hipStreamCreateWithPriority(&stream, 0, 0) == 0);
  assert(ncclCommInitRank(&comm, 2, id, rank) == 0 && ncclCommCuDevice(comm, &device) == 0);
  assert(hipMemcpyAsync(buffer, &value, 1, hipMemcpyHostToDevice, stream) == 0);
  assert(ncclAllReduce(buffer, buffer, 1, ncclUint8, ncclSum, comm, stream) == 0);
  assert(hipMemcpyAsync(&value, buffer, 1, hipMemcpyDeviceToHost, stream) == 0 && hipStreamSynchronize(stream) == 0);
  printf("GPU %d has %d\n", device, value);
  assert(ncclCommDestroy(comm) == 0);
}

int main() {
  ncclUniqueId id;
  assert(ncclGetUniqueId(&id) == 0);
  std::thread other(run, id, 1);
  run(id, 0);
  other.join();
}
