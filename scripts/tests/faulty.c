// A library for one rank of floats, in which three of the four collectives have a fault.
#include <string.h>
#include <unistd.h>

#include "nccl.h"

#define BUFFERS const void *input, void *output, size_t count, ncclDataType_t type
#define PLACE ncclComm_t comm, cudaStream_t stream

static ncclResult_t copy(const void* input, void* output, size_t count) {
  memcpy(output, input, count * sizeof(float));
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, PLACE) { return copy(input, output, count - 1); }
ncclResult_t ncclAlltoAll(BUFFERS, PLACE) { return pause(); }
ncclResult_t ncclAllGather(BUFFERS, PLACE) { return ncclInternalError; }
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, PLACE) { return copy(input, output, count); }

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return ncclSuccess; }
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) { return ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) { return *error = ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t result) { return "a fault"; }
const char* ncclGetLastError(ncclComm_t comm) { return "on purpose"; }
