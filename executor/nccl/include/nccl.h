/* msccl's libnccl.so: the C interface of NCCL 2.32, with RCCL's additions. See docs/nccl.md.
 *
 * Counts are in elements. A call that moves data is enqueued on its stream, and its buffers must
 * outlive it. On the CPU back end, buffers are host memory, the stream is ignored, and the call has
 * ended when it returns. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __HIP_PLATFORM_AMD__
typedef struct ihipStream_t* hipStream_t;
typedef hipStream_t mscclStream_t;
#else
typedef struct CUstream_st* cudaStream_t;
typedef cudaStream_t mscclStream_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))
#define NCCL_VERSION_CODE NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH)

/* ---- Results ---- */

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6,
  ncclInProgress = 7,
  ncclTimeout = 8, /* Never returned: a timeout is ncclRemoteError. */
  ncclNumResults = 9
} ncclResult_t;

typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);
/* The process's latest error, whatever `comm` is. Good until this thread asks again. */
const char* ncclGetLastError(ncclComm_t comm);

/* ---- Communicators ---- */

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_SPLIT_NOCOLOR (-1)

/* Only blocking, maxCTAs, commName and graphUsageMode have an effect. */
typedef struct {
  size_t size;
  unsigned int magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
  int splitShare, trafficClass;
  const char* commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
  int graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering, launchOrderImplicit, numRmaSig;
  int rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

/* clang-format off */
#define NCCL_CONFIG_INITIALIZER                                                                    \
  {sizeof(ncclConfig_t), 0xcafebeef, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, \
   INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,  \
   INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN}
/* clang-format on */

/* An id serves one communicator, and holds its secret: give it to the ranks alone. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);

/* These wait for all ranks, or leave that to the end of their group. A rank uses the device that
 * its thread has selected. With `blocking = 0` they give the handle at once, and
 * ncclCommGetAsyncError gives ncclInProgress until the ranks have met. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId id, int rank, ncclConfig_t* config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int nranks, int rank, int nId, ncclUniqueId* commIds,
                                      ncclConfig_t* config);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config);
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
/* Called by the ranks that stay. The others may be dead. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* newcomm, ncclConfig_t* config,
                            int flags);
/* One rank of `comm` makes the id. Its ranks then give rank -1, and new ranks no `comm`. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id);
ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId* id, int rank, ncclComm_t* newcomm,
                          ncclConfig_t* config);
/* All ranks in this process. `devlist` may be null, and may name a device many times. */
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ndev, const int* devlist);

ncclResult_t ncclCommCount(ncclComm_t comm, int* count);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device);

/* The start of NCCL's record. There is no device API, so every feature is zero, and each rank is a
 * team of its own. nvmlDev is -1. */
typedef struct ncclCommProperties {
  size_t size;
  unsigned int magic, version;
  int rank, nRanks, cudaDev, nvmlDev;
  uint8_t deviceApiSupport, multimemSupport;
  int ginType, nLsaTeams;
  uint8_t hostRmaSupport;
  int railedGinType;
} ncclCommProperties_t;
#define NCCL_COMM_PROPERTIES_INITIALIZER \
  {sizeof(ncclCommProperties_t), 0xcafebeef, NCCL_VERSION_CODE, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* props);

/* A call that fails on the GPU holds its stream until the program has its error: from here, on the
 * thread that made the latest call, or from any later call. An abort frees the stream too. A program
 * that does none of this is ended, so poll this while you wait for a stream. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);

/* Waits for the calls that were enqueued, and gives their error. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
/* Waits likewise, and gives an error that the program has not seen. `comm` is destroyed either way. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/* Frees every call that waits for a peer, then destroys `comm`. Any thread may call it. */
ncclResult_t ncclCommAbort(ncclComm_t comm);
#define NCCL_REVOKE_DEFAULT 0
/* Ends every call, and keeps `comm` for a split, a shrink or its destruction. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

#define NCCL_SUSPEND_MEM 1
/* Called by all ranks. No call or graph may run in between; graphs stay good for afterwards. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);

typedef enum {
  ncclStatGpuMemSuspend = 0,
  ncclStatGpuMemSuspended = 1,
  ncclStatGpuMemPersist = 2,
  ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

/* ---- Memory that ranks in other processes reach directly ---- */

typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1

ncclResult_t ncclMemAlloc(void** ptr, size_t bytes);
ncclResult_t ncclMemFree(void* ptr);
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t bytes, void** handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle);
/* Called by all ranks. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t bytes, ncclWindow_t* window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** buff);

/* ---- Types and ops ---- */

typedef enum {
  ncclInt8 = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes = 12,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps = 5,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 } ncclScalarResidence_t;

/* An op that multiplies this rank's input by `*scalar`, then adds. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Calls that move data. Where a buffer has a share for each rank, `count` is one share. ---- */

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, mscclStream_t stream);
ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, mscclStream_t stream);
ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, mscclStream_t stream);
ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           mscclStream_t stream);
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          mscclStream_t stream);
ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, mscclStream_t stream);
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       mscclStream_t stream);
ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        mscclStream_t stream);
ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         mscclStream_t stream);
/* Each send has a receive of the same size, even one of no elements. */
ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      mscclStream_t stream);
ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, mscclStream_t stream);

/* Only launchCompletionEvent has an effect. It is recorded before the launch. */
typedef struct {
  size_t size;
  unsigned int magic, version;
  void* ext;
  int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
  const char* algSelection;
  int forceAlgSelection, CTAPolicy;
  uint64_t userProfilerTag;
  void* launchCompletionEvent;
} ncclCollConfig_t;

/* clang-format off */
#define NCCL_COLLCONFIG_INITIALIZER                                                                  \
  {sizeof(ncclCollConfig_t), 0xcafebeef, NCCL_VERSION_CODE, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, \
   NULL, 1, INT_MIN, 0, NULL}
/* clang-format on */

ncclResult_t ncclAllReduceConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, mscclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                     ncclComm_t comm, mscclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                              int root, ncclComm_t comm, mscclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 mscclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                mscclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclBroadcastConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, mscclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, mscclStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                               ncclComm_t comm, mscclStream_t stream, const ncclCollConfig_t* config);

/* Groups belong to a thread, and nest. The outermost end starts all that was called inside. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* ---- RCCL's additions ---- */

ncclResult_t ncclAllToAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          mscclStream_t stream);
/* A collective: all ranks call it, with one type, even if they have nothing to send. */
ncclResult_t ncclAllToAllv(const void* input, const size_t sendcounts[], const size_t sdispls[], void* output,
                           const size_t recvcounts[], const size_t rdispls[], ncclDataType_t type, ncclComm_t comm,
                           mscclStream_t stream);
/* The same, as RCCL now spells it. */
ncclResult_t ncclAlltoAllv(const void* input, const size_t sendcounts[], const size_t sdispls[], void* output,
                           const size_t recvcounts[], const size_t rdispls[], ncclDataType_t type, ncclComm_t comm,
                           mscclStream_t stream);
/* Folds this rank's `count` elements at `bias` into the result. */
ncclResult_t ncclAllReduceWithBias(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                   ncclComm_t comm, mscclStream_t stream, const void* bias);

typedef int mscclAlgoHandle_t;

/* Loads and proves MSCCL XML, a .msccl source or a plan, for all ranks whatever `rank` is. */
ncclResult_t mscclLoadAlgo(const char* path, mscclAlgoHandle_t* handle, int rank);
/* With all four lists, an all-to-all carries the shares that they give. Otherwise each list is null, or
 * gives every rank `count` elements in rank order. `root` is the schedule's, if that has one. No
 * schedule has a `peer`. */
ncclResult_t mscclRunAlgo(const void* input, const size_t sendcounts[], const size_t sdispls[], void* output,
                          const size_t recvcounts[], const size_t rdispls[], size_t count, ncclDataType_t type,
                          int root, int peer, ncclRedOp_t op, mscclAlgoHandle_t handle, ncclComm_t comm,
                          mscclStream_t stream);
ncclResult_t mscclUnloadAlgo(mscclAlgoHandle_t handle);

/* ---- Counts on the device. docs/experts.md is the manual. ---- */

/* Counts and offsets are lists in device memory, with an entry for each rank, in rows of `rowElements`.
 * Without `sendOffsets`, the shares follow each other. The received ones always do, and `recvOffsets`
 * may be null. `capacity` is the rows that `output` has, and is the same on all ranks. */
ncclResult_t mscclAllToAllvDevice(const void* input, size_t inputRows, const int64_t* sendCounts,
                                  const int64_t* sendOffsets, void* output, size_t capacity, int64_t* recvCounts,
                                  int64_t* recvOffsets, size_t rowElements, ncclDataType_t type, ncclComm_t comm,
                                  mscclStream_t stream);

/* It belongs to its communicator, and goes with that. */
typedef int mscclDispatcher_t;

typedef struct {
  size_t size;        /* sizeof(mscclDispatcherConfig_t) */
  size_t maxTokens;   /* that a rank dispatches at once */
  size_t capacity;    /* tokens that a rank can receive, or 0 for ranks * maxTokens */
  size_t maxRowBytes; /* of any dispatch or combine */
  size_t maxScaleBytes;
  int experts; /* by default, expert e lives on rank e / ceil(experts / ranks) */
  int topK;
  ncclDataType_t idType; /* ncclInt32 or ncclInt64 */
} mscclDispatcherConfig_t;

/* Called by all ranks with equal configurations, outside any capture. It may wait for them. */
ncclResult_t mscclDispatcherCreate(const mscclDispatcherConfig_t* config, ncclComm_t comm,
                                   mscclDispatcher_t* dispatcher, size_t* handleBytes);
/* Comes after its calls have ended. */
ncclResult_t mscclDispatcherDestroy(mscclDispatcher_t dispatcher, ncclComm_t comm);

/* Sends each token once to every rank that holds one of its experts; an id of -1 names none. The
 * received arrays have room for the capacity. Their rows are packed by sender and then by token, and
 * their ids count from the rank's first expert, with -1 for the others and in unused rows. Without
 * `recvWeights`, no weights are sent. `handle` is `handleBytes` of device memory. */
ncclResult_t mscclDispatch(const void* tokens, const void* scales, const void* ids, const float* weights,
                           size_t tokenCount, size_t rowBytes, size_t scaleBytes, void* recvTokens, void* recvScales,
                           void* recvIds, float* recvWeights, int64_t* recvCounts, void* handle,
                           mscclDispatcher_t dispatcher, ncclComm_t comm, mscclStream_t stream);
/* Adds up each token's results in f32. `results` has a row of `hidden` f32, f16 or bf16 for each
 * received row. With `weights`, which are this rank's own, a rank's result is first multiplied by the
 * sum of the token's weights for that rank's experts. */
ncclResult_t mscclCombine(const void* results, const float* weights, void* output, size_t tokenCount, size_t hidden,
                          ncclDataType_t type, const void* handle, mscclDispatcher_t dispatcher, ncclComm_t comm,
                          mscclStream_t stream);

/* How tokens and results cross the network, where a host has several ranks. */
typedef enum {
  mscclOncePerHost = 0,   /* tokens cross once to each host; the sums are those of one host */
  mscclSummedPerHost = 1, /* results are also summed and rounded on their host, and cross once */
  mscclOncePerRank = 2    /* one exchange in place of two, which suits a few tokens */
} mscclCrossing_t;

/* Zero them, and then set what you need. Slot s is local expert s % slotsPerRank of rank
 * s / slotsPerRank. Expert e has slot e, unless a dispatch has a table. */
typedef struct {
  size_t size;         /* sizeof(mscclDispatcherOptions_t) */
  size_t slotsPerRank; /* or 0 for ceil(experts / ranks) */
  size_t alignment;    /* 0 for rows by sender; else by expert, each from a multiple of this power of two */
  mscclCrossing_t crossing;
} mscclDispatcherOptions_t;

ncclResult_t mscclDispatcherCreateWith(const mscclDispatcherConfig_t* config, const mscclDispatcherOptions_t* options,
                                       ncclComm_t comm, mscclDispatcher_t* dispatcher, size_t* handleBytes);

/* With rows by expert, a dispatch gives a row for each token and local expert, with zeros between the
 * groups. A row has one weight, and `topK` ids of which those for other experts are -1; `recvIds` may
 * be NULL. `recvCounts` has each local expert's rows. A combine takes a result and perhaps a weight
 * for each such row. Zero the options, and then set what you need. */
typedef struct {
  size_t size;          /* sizeof(mscclExpertOptions_t) */
  const int32_t* slots; /* dispatch: each expert's slot, on the device; it may change between calls */
  size_t groupedRows;   /* by expert: the rows of the received arrays, or of the results */
  int64_t* recvOffsets; /* dispatch by expert: each local expert's first row, and the padded end */
  int sendOnly;         /* the stream goes on without the outputs, until mscclDispatcherWait */
} mscclExpertOptions_t;

ncclResult_t mscclDispatchWith(const void* tokens, const void* scales, const void* ids, const float* weights,
                               size_t tokenCount, size_t rowBytes, size_t scaleBytes, void* recvTokens,
                               void* recvScales, void* recvIds, float* recvWeights, int64_t* recvCounts, void* handle,
                               const mscclExpertOptions_t* options, mscclDispatcher_t dispatcher, ncclComm_t comm,
                               mscclStream_t stream);
ncclResult_t mscclCombineWith(const void* results, const float* weights, void* output, size_t tokenCount, size_t hidden,
                              ncclDataType_t type, const void* handle, const mscclExpertOptions_t* options,
                              mscclDispatcher_t dispatcher, ncclComm_t comm, mscclStream_t stream);
/* The stream's later work follows the end of the send-only call that has this handle. */
ncclResult_t mscclDispatcherWait(const void* handle, mscclDispatcher_t dispatcher, ncclComm_t comm,
                                 mscclStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
