// Misuse and absent peers give errors that say what happened.
#include <pthread.h>
#include <unistd.h>

#include "ranks.h"

CHECK(bad_arguments_are_errors) {
  const ncclResult_t BAD = ncclInvalidArgument;
  ncclComm_t comm = join(0, 1), other;
  ncclUniqueId id = {{0}};
  ncclConfig_t config = {0};
  int number = 5, version;
  void* memory;
  OK(ncclGetVersion(&version));
  EXPECT(version == NCCL_VERSION_CODE);

  FAILS(ncclGetVersion(NULL), BAD, "ncclGetVersion: `version` is null");
  FAILS(ncclGetUniqueId(NULL), BAD, "null");
  FAILS(ncclCommInitRank(&other, 1, id, 0), BAD, "not made by this version");
  FAILS(ncclCommInitRank(&other, 1, shared_id(0), 1), BAD, "rank 1 is not one of 1 ranks");
  FAILS(ncclCommInitRankConfig(&other, 1, shared_id(0), 0, &config), BAD, "NCCL_CONFIG_INITIALIZER");
  EXPECT(other == NULL);
  FAILS(ncclCommInitAll(&other, INT_MAX, NULL), BAD, "too many");
  FAILS(ncclCommInitAll(&other, -1, NULL), BAD, "below 0");
  FAILS(ncclCommCount(NULL, &number), BAD, "null");
  FAILS(ncclCommCount((ncclComm_t)&config, &number), BAD, "did not make it");
  FAILS(ncclAllReduce(&number, &number, 1, ncclNumTypes, ncclSum, comm, NULL), BAD, "not a data type");
  FAILS(ncclAllReduce(&number, &number, 1, ncclInt, ncclNumOps, comm, NULL), BAD, "not an op");
  FAILS(ncclAllReduce(&number, &number, -1, ncclInt, ncclSum, comm, NULL), BAD, "past the limit");
  FAILS(ncclAllGather(NULL, &number, 1, ncclInt, comm, NULL), BAD, "no address");
  FAILS(ncclBcast(&number, 1, ncclInt, -1, comm, NULL), BAD, "`root` is -1");
  FAILS(ncclSend(&number, 1, ncclInt, 1, comm, NULL), BAD, "peer 1");
  FAILS(ncclAllToAllv(&number, 0, 0, &number, 0, 0, ncclInt, comm, NULL), BAD, "null");
  FAILS(ncclMemAlloc(&memory, -1), ncclSystemError, "cannot allocate");
  FAILS(ncclMemFree(&number), BAD, "not from ncclMemAlloc");
  FAILS(ncclCommDeregister(comm, &number), BAD, "no such handle");
  FAILS(mscclLoadAlgo("absent.xml", &number, 0), ncclInvalidUsage, "absent.xml");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");

  // One bad call keeps its whole group from running.
  int copy = 0;
  OK(ncclGroupStart());
  OK(ncclAllGather(&number, &copy, 1, ncclInt, comm, NULL));
  FAILS(ncclBcast(&number, 1, ncclInt, -1, comm, NULL), BAD, "root");
  FAILS(ncclGroupEnd(), BAD, "root");
  EXPECT(copy == 0);

  OK(ncclAllGather(&number, &copy, 1, ncclInt, comm, NULL));
  EXPECT(copy == 5);
  OK(ncclCommDestroy(comm));
  FAILS(ncclCommDestroy(comm), BAD, "was destroyed");
}

CHECK(the_properties_show_no_device_api) {
  ncclComm_t comm = join(rank, ranks);
  ncclCommProperties_t all = NCCL_COMM_PROPERTIES_INITIALIZER, older = all, unset = {0};
  all.deviceApiSupport = all.hostRmaSupport = all.railedGinType = 1;
  OK(ncclCommQueryProperties(comm, &all));
  EXPECT(all.rank == rank && all.nRanks == ranks && all.cudaDev == 0 && all.nLsaTeams == ranks);
  EXPECT(!all.deviceApiSupport && !all.hostRmaSupport && !all.railedGinType);
  older.size = offsetof(ncclCommProperties_t, nLsaTeams);
  older.nLsaTeams = older.railedGinType = 77;
  OK(ncclCommQueryProperties(comm, &older));
  EXPECT(older.nRanks == ranks && older.nLsaTeams == 77 && older.railedGinType == 77);
  FAILS(ncclCommQueryProperties(comm, &unset), ncclInvalidArgument, "PROPERTIES_INITIALIZER");
  barrier();
  FAILS(ncclCommQueryProperties(comm, NULL), ncclInvalidArgument, "`props` is null");
  OK(ncclCommDestroy(comm));
}

// The header leaves these out, and they read no argument.
ncclResult_t ncclPutSignal(void), ncclParamBind(void), ncclGroupSimulateEnd(void), pncclSignal(void);
ncclResult_t ncclDevCommCreate(void), ncclDevCommDestroy(void);
ncclResult_t ncclSetEncryption(const void*), pncclGetVersion(int*);

CHECK(unsupported_calls_say_so) {
#define REFUSES(call) FAILS(call(), ncclInvalidUsage, #call ": msccl does not support")
  REFUSES(ncclPutSignal);
  REFUSES(ncclParamBind);
  REFUSES(ncclDevCommCreate);
  REFUSES(ncclDevCommDestroy);
  FAILS(pncclSignal(), ncclInvalidUsage, "ncclSignal: msccl does not support");
  int version = 0, encryption[8] = {0};
  OK(pncclGetVersion(&version));
  EXPECT(version == NCCL_VERSION_CODE);
  OK(ncclSetEncryption(encryption));
  encryption[4] = 1;
  FAILS(ncclSetEncryption(encryption), ncclInvalidUsage, "does not support encryption");
  OK(ncclGroupStart());
  REFUSES(ncclGroupSimulateEnd);
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
}

static ncclComm_t left_over[2];

static void destroy_left_over(void) {
  OK(ncclGroupStart());
  EACH(rank, 2) OK(ncclCommDestroy(left_over[rank]));
  OK(ncclGroupEnd());
}

// As in the destructor of a C++ global, which runs after those of the thread's own variables.
CHECK(groups_work_during_exit) {
  OK(ncclGroupStart());
  OK(ncclCommInitAll(left_over, 2, NULL));
  OK(ncclGroupEnd());
  atexit(destroy_left_over);
}

CHECK(a_mismatch_says_what_differs) {
  static const char* const said[][2] = {{"type i32", "type f32"},
                                        {"op sum", "op max"},
                                        {"root 0", "root 1"},
                                        {"collective allgather", "collective alltoall"},
                                        {"count 1 and type i32", "count 2 and type i8"},
                                        {"in-place", "out-of-place"}};
  EACH(turn, 6) {
    const ncclComm_t comm = join(rank, ranks);
    int in[8] = {0}, out[8];
    ncclResult_t result;
    switch (turn) {
      case 0: result = ncclAllReduce(in, out, 4, rank ? ncclFloat : ncclInt, ncclSum, comm, NULL); break;
      case 1: result = ncclAllReduce(in, out, 4, ncclInt, rank ? ncclMax : ncclSum, comm, NULL); break;
      case 2: result = ncclBroadcast(in, out, 4, ncclInt, rank, comm, NULL); break;
      case 3: result = (rank ? ncclAlltoAll : ncclAllGather)(in, out, 4, ncclInt, comm, NULL); break;
      case 4: result = ncclAllReduce(in, out, 1 + rank, rank ? ncclInt8 : ncclInt, ncclSum, comm, NULL); break;
      default: result = ncclAlltoAll(in, rank ? out : in, 4, ncclInt, comm, NULL);
    }
    char both[2][64];
    EACH(side, 2) sprintf(both[side], "%s%s", said[turn][side], side == rank ? ", in call 1" : "; rank");
    FAILS(result, ncclInvalidUsage, both[0]);
    EXPECT(strstr(ncclGetLastError(NULL), both[1]));
    barrier();
    OK(ncclCommAbort(comm));
  }
}

// Each is refused before the executor sees it, but the first.
static ncclResult_t refuse(int how, ncclComm_t comm) {
  int number = 1;
  switch (how) {
    case 0: return ncclAllReduce(NULL, &number, 1, ncclInt, ncclSum, comm, NULL);
    case 1: return ncclAllReduce(&number, &number, 1, ncclNumTypes, ncclSum, comm, NULL);
    case 2: return mscclDispatch(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7, comm, NULL);
    default:
      // The good call is refused with its group. The bad one has no peer to miss it.
      OK(ncclGroupStart());
      OK(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL));
      ncclSend(&number, 1, ncclInt, -1, comm, NULL);
      return ncclGroupEnd();
  }
}

CHECK(a_refused_call_is_not_answered_by_the_next) {
  EACH(how, 4) {
    const ncclComm_t comm = join(rank, ranks);
    int number = 1;
    EXPECT(refuse(how, comm) == ncclInvalidArgument);
    if (rank == 1) {
      // Neither of these was ever to meet a peer.
      EXPECT(ncclAllReduce(NULL, NULL, 0, ncclNumTypes, ncclSum, comm, NULL) == ncclInvalidArgument);
      OK(ncclGroupStart());
      OK(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL));
      EXPECT(ncclGroupSimulateEnd() == ncclInvalidUsage);
    }
    OK(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL));
    EXPECT(number == ranks);
    if (rank == 1) EXPECT(refuse(how, comm) == ncclInvalidArgument);
    FAILS(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL), ncclInvalidUsage,
          rank ? "rank 1 refused a call that rank 0 makes" : "rank 1 refused call 2 (allreduce of 1 i32");
    barrier();
    OK(ncclCommAbort(comm));
  }
}

CHECK(a_call_of_no_elements_needs_no_peer) {
  const ncclComm_t comm = join(rank, ranks);
  int number = 1;
  if (rank == 0) OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, NULL));
  if (rank == 1) OK(ncclAllGather(&number, &number, 0, ncclInt, comm, NULL));
  OK(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL));
  EXPECT(number == ranks);
  OK(ncclCommDestroy(comm));
}

CHECK(overlapping_buffers_are_right_or_refused) {
  enum { SHARE = 300000 };
  const ncclComm_t comm = join(rank, ranks);
  size_t counts[8], offsets[8];
  float* data = malloc((ranks * SHARE + 7) * sizeof(float));
  EACH(peer, ranks) counts[peer] = SHARE, offsets[peer] = peer * SHARE;
  EACH(turn, 6) {
    float* out = data + turn % 2 * 7;
    EACH(at, ranks * SHARE) data[at] = value(rank, at + turn);
    OK(ncclAllToAllv(data, counts, offsets, out, counts, offsets, ncclFloat, comm, NULL));
    EACH(at, ranks * SHARE) EXPECT(out[at] == value(at / SHARE, rank * SHARE + at % SHARE + turn));
  }
  size_t crowded[8] = {0, SHARE - 1, 2 * SHARE};
  FAILS(ncclAllToAllv(data, counts, offsets, data, counts, crowded, ncclFloat, comm, NULL), ncclInvalidArgument,
        "the receives from ranks 0 and 1 overlap");
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, data + 3, ncclFloat, ncclScalarDevice, comm));
  FAILS(ncclAllReduce(data, data, 4, ncclFloat, op, comm, NULL), ncclInvalidArgument, "the scalar lies in the output");
  OK(ncclCommDestroy(comm));
}

CHECK(a_loaded_schedule_refuses_what_it_would_not_obey) {
  const ncclComm_t comm = join(rank, ranks);
  mscclAlgoHandle_t exchange, broadcast;
  OK(mscclLoadAlgo("alltoall_direct", &exchange, rank));
  OK(mscclLoadAlgo("broadcast_direct", &broadcast, rank));
  int in[4] = {rank, rank, rank, rank}, out[4];
  size_t even[] = {2, 2}, uneven[] = {2, 1}, offsets[] = {0, 2}, swapped[] = {2, 0};
#define RUN(counts, offsets, root, algorithm) \
  mscclRunAlgo(in, counts, offsets, out, counts, offsets, 2, ncclInt, root, 0, ncclSum, algorithm, comm, NULL)
  FAILS(RUN(uneven, NULL, 0, exchange), ncclInvalidArgument, "`sendcounts[1]` is 1");
  FAILS(RUN(even, swapped, 0, broadcast), ncclInvalidArgument, "`sdispls[0]` is 2");
  FAILS(RUN(NULL, NULL, 1, broadcast), ncclInvalidArgument, "has root 0");
  OK(RUN(even, offsets, 0, exchange));
  EXPECT(out[1] == 0 && out[2] == 1);
  OK(ncclCommDestroy(comm));
}

CHECK(another_count_is_an_asynchronous_error) {
  const ncclComm_t comm = join(rank, ranks);
  ncclResult_t error;
  int numbers[9] = {0};
  OK(ncclCommGetAsyncError(comm, &error));
  OK(error);
  EXPECT(ncclAllReduce(numbers, numbers, 8 + rank, ncclInt, ncclSum, comm, NULL) == ncclInvalidUsage);
  OK(ncclCommGetAsyncError(comm, &error));
  FAILS(error, ncclInvalidUsage, "in a different call, with count");
  OK(ncclCommAbort(comm));
}

static void* abort_soon(void* comm) {
  usleep(100000);
  OK(ncclCommAbort(comm));
  return NULL;
}

// The default timeout outlasts the alarm that ends a test that hangs.
CHECK(abort_frees_a_waiting_call) {
  EACH(receives, 2) {
    const ncclComm_t comm = join(rank, ranks);
    int number = 0;
    pthread_t other;
    if (rank == 0) {
      // A call in a group holds its communicator, however early the abort comes.
      OK(ncclGroupStart());
      OK(receives ? ncclRecv(&number, 1, ncclInt, 1, comm, NULL)
                  : ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL));
      pthread_create(&other, NULL, abort_soon, comm);
      FAILS(ncclGroupEnd(), ncclInvalidUsage, "rank 0 was aborted");
      pthread_join(other, NULL);
    }
    barrier();
    if (rank == 1) OK(ncclCommDestroy(comm));
  }
}

CHECK(a_rank_that_cannot_start_tells_the_others) {
  ncclComm_t comm;
  if (rank == 1) setenv("NCCL_PROTO", "LL256", 1);
  const ncclResult_t result = ncclCommInitRank(&comm, ranks, shared_id(rank), rank);
  FAILS(result, rank == 1 ? ncclInvalidUsage : ncclRemoteError, "`LL256`");
  EXPECT(strstr(ncclGetLastError(NULL), "LL128"));
}
