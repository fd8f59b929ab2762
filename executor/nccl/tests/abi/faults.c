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

// The header leaves these out, and they read no argument.
ncclResult_t ncclCommShrink(void), ncclCommRevoke(void), ncclGroupSimulateEnd(void);
ncclResult_t ncclDevCommCreate(void), ncclDevCommDestroy(void), ncclCommQueryProperties(void);

CHECK(unsupported_calls_say_so) {
#define REFUSES(call) FAILS(call(), ncclInvalidUsage, #call ": msccl does not support")
  REFUSES(ncclCommShrink);
  REFUSES(ncclCommRevoke);
  REFUSES(ncclDevCommCreate);
  REFUSES(ncclDevCommDestroy);
  REFUSES(ncclCommQueryProperties);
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
