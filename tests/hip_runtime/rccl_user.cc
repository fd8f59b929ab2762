// A program that was linked against RCCL. Each of two threads sums a byte on a GPU of its own, with
// and without an error of its own that it has yet to ask HIP for.

#include <hip/hip_runtime_api.h>

#include <cassert>
#include <cstdio>
#include <string>
#include <thread>
#include <unordered_map>

struct ncclUniqueId {
  char internal[128];
};
typedef struct ncclComm* ncclComm_t;
constexpr int ncclUint8 = 1, ncclSum = 0;

extern "C" {
int ncclGetUniqueId(ncclUniqueId*);
int ncclCommInitRank(ncclComm_t*, int ranks, ncclUniqueId, int rank);
int ncclCommCuDevice(ncclComm_t, int* device);
int ncclAllReduce(const void* input, void* output, size_t count, int type, int op, ncclComm_t, hipStream_t);
int ncclCommDestroy(ncclComm_t);
}
int ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&);

static void run(ncclUniqueId id, int rank, hipError_t own_error, hipError_t last_error) {
  ncclComm_t comm;
  void* buffer;
  hipStream_t stream;
  int device;
  unsigned char value = 20 + rank;
  std::unordered_map<std::string, std::string> dump;
  assert(hipSetDevice(rank) == 0 && hipMalloc(&buffer, 1) == 0);
  assert(hipStreamCreateWithPriority(&stream, hipStreamNonBlocking, 0) == 0);
  if (own_error) assert(hipSetDevice(99) == own_error);
  assert(ncclCommInitRank(&comm, 2, id, rank) == 0 && ncclCommCuDevice(comm, &device) == 0);
  assert(hipMemcpyAsync(buffer, &value, 1, hipMemcpyHostToDevice, stream) == 0);
  assert(ncclAllReduce(buffer, buffer, 1, ncclUint8, ncclSum, comm, stream) == 0);
  assert(hipMemcpyAsync(&value, buffer, 1, hipMemcpyDeviceToHost, stream) == 0 && hipStreamSynchronize(stream) == 0);
  printf("GPU %d has %d\n", device, value);
  assert(ncclCommDump(comm, dump) == 0 && ncclCommDestroy(comm) == 0);
  assert(hipGetLastError() == last_error);
}

int main() {
  // After the first round a call of the library's fails, since peer access is enabled already. That
  // replaces the code of the program's own error, but must not leave the program thinking all is well.
  const hipError_t rounds[][2] = {{hipErrorInvalidDevice, hipErrorInvalidDevice},
                                  {hipSuccess, hipSuccess},
                                  {hipErrorInvalidDevice, hipErrorPeerAccessAlreadyEnabled}};
  for (const auto& [own_error, last_error] : rounds) {
    ncclUniqueId id;
    assert(ncclGetUniqueId(&id) == 0);
    std::thread other(run, id, 1, own_error, last_error);
    run(id, 0, own_error, last_error);
    other.join();
  }
}
