// Communicators that start in the background, shrink, grow, sleep, and are inherited by a child.
#include <netinet/in.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ranks.h"

static ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  return state;
}

static ncclResult_t outcome_of(ncclComm_t comm) {
  while (state_of(comm) == ncclInProgress) usleep(1000);
  return state_of(comm);
}

// Every member gives its old rank, and `members` lists those in the new order.
static void expect_members(ncclComm_t comm, int old_rank, int count, const int* members) {
  int found[8], ranks;
  OK(ncclCommCount(comm, &ranks));
  OK(ncclAllGather(&old_rank, found, 1, ncclInt, comm, NULL));
  EXPECT(ranks == count && !memcmp(found, members, count * sizeof(int)));
}

CHECK(a_non_blocking_start_can_be_aborted) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm, child;
  EXPECT(ncclCommInitRankConfig(&comm, 3, shared_id(rank), rank, &config) == ncclInProgress && comm);
  usleep(300000);
  EXPECT(state_of(comm) == ncclInProgress);
  barrier();
  if (rank == 1) FAILS(outcome_of(comm), ncclRemoteError, "rank 0 was aborted");
  OK(ncclCommAbort(comm));

  // A split that a peer never makes.
  EXPECT(ncclCommInitRankConfig(&comm, ranks, shared_id(rank), rank, &config) == ncclInProgress);
  OK(outcome_of(comm));
  if (rank == 1) {
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    EXPECT(state_of(comm) == ncclInProgress && state_of(child) == ncclInProgress);
    OK(ncclCommAbort(child));
  }
  barrier();
  OK(ncclCommAbort(comm));
}

CHECK(non_blocking_communicators_work) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.maxCTAs = 4 + rank;
  ncclComm_t comm, child;
  const ncclUniqueId id = shared_id(rank);
  OK(ncclGroupStart());
  OK(ncclCommInitRankConfig(&comm, ranks, id, rank, &config));
  EXPECT(ncclGroupEnd() == ncclInProgress);
  OK(outcome_of(comm));
  OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 0, -rank, &child, NULL));
  // A call waits for a communicator that is still starting.
  if (rank != 1) expect_members(child, rank, 2, (int[]){2, 0});
  OK(outcome_of(comm));
  EXPECT(ncclCommFinalize(comm) == ncclInProgress);
  OK(outcome_of(comm));
  OK(ncclCommDestroy(comm));
  OK(ncclCommDestroy(child));
}

// Rank 0 made the id and leads the meetings, so its death is the hardest to survive.
CHECK(survivors_shrink_past_a_dead_rank) {
  ncclComm_t comm = join(rank, ranks), smaller, smallest;
  int number = 0;
  barrier();
  if (rank == 0) _exit(0);
  FAILS(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError, "lost rank 0");
  FAILS(ncclCommShrink(comm, &rank, 1, &smaller, NULL, 0), ncclInvalidArgument, "is excluded");
  FAILS(ncclCommShrink(comm, &ranks, 1, &smaller, NULL, 0), ncclInvalidArgument, "is not one of");
  OK(ncclCommShrink(comm, (int[]){0}, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  expect_members(smaller, rank, 3, (int[]){1, 2, 3});
  if (rank != 2) {
    OK(ncclCommShrink(smaller, (int[]){1}, 1, &smallest, NULL, NCCL_SHRINK_DEFAULT));
    expect_members(smallest, rank, 2, (int[]){1, 3});
    OK(ncclCommDestroy(smallest));
  }
  OK(ncclCommDestroy(smaller));
}

CHECK(a_revoked_communicator_still_splits) {
  ncclComm_t comm = join(rank, ranks), child;
  int number = 0;
  if (rank == 0) FAILS(ncclRecv(&number, 1, ncclInt, 1, comm, NULL), ncclRemoteError, "lost rank 1");
  FAILS(ncclCommRevoke(comm, 1), ncclInvalidArgument, "revokeFlags");
  OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  OK(state_of(comm));
  EXPECT(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL) != ncclSuccess);
  OK(ncclCommSplit(comm, 0, -rank, &child, NULL));
  expect_members(child, rank, 2, (int[]){1, 0});
  OK(ncclCommDestroy(comm));
  OK(ncclCommDestroy(child));
}

CHECK(new_ranks_join_a_grown_communicator) {
  ncclComm_t small = NULL, grown;
  ncclUniqueId id = shared_id(rank);
  if (rank < 2) OK(ncclCommInitRank(&small, 2, id, rank));
  if (rank == 1) OK(ncclCommGetUniqueId(small, &id));
  id = id_of(1, rank, id);
  if (rank < 2) OK(ncclCommGrow(small, ranks, NULL, -1, &grown, NULL));
  else OK(ncclCommGrow(NULL, ranks, &id, 5 - rank, &grown, NULL));
  expect_members(grown, rank, 4, (int[]){0, 1, 3, 2});
  OK(ncclCommDestroy(small));
  OK(ncclCommDestroy(grown));
}

static long shared_kibibytes(void) {
  char line[256];
  long found = -1;
  FILE* status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status)) sscanf(line, "RssShmem: %ld", &found);
  fclose(status);
  return found;
}

static uint64_t stat_of(ncclComm_t comm, ncclCommMemStat_t stat) {
  uint64_t value;
  OK(ncclCommMemStats(comm, stat, &value));
  return value;
}

CHECK(suspending_frees_the_arena) {
  enum { COUNT = 1 << 20 };
  const ncclComm_t comm = join(rank, ranks);
  float *in = malloc(COUNT * sizeof(float)), *out = malloc(COUNT * sizeof(float));
  EXPECT(stat_of(comm, ncclStatGpuMemSuspend) > stat_of(comm, ncclStatGpuMemPersist));
  EXPECT(stat_of(comm, ncclStatGpuMemTotal) ==
         stat_of(comm, ncclStatGpuMemSuspend) + stat_of(comm, ncclStatGpuMemPersist));
  FAILS(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
  EACH(turn, 3) {
    EACH(at, COUNT) in[at] = value(rank, at + turn);
    OK(ncclAllReduce(in, out, COUNT, ncclFloat, ncclSum, comm, NULL));
    EACH(at, COUNT) EXPECT(out[at] == total(ranks, at + turn));
    OK(rank ? ncclRecv(out, COUNT, ncclFloat, 0, comm, NULL) : ncclSend(in, COUNT, ncclFloat, 1, comm, NULL));
    EXPECT(rank == 0 || out[COUNT - 1] == value(0, COUNT - 1 + turn));
    const long awake = shared_kibibytes();
    barrier();
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    EXPECT(stat_of(comm, ncclStatGpuMemSuspended) == 1 && shared_kibibytes() < awake / 4);
    FAILS(ncclAllReduce(in, out, 1, ncclFloat, ncclSum, comm, NULL), ncclInvalidUsage, "is suspended");
    OK(ncclCommResume(comm));
    EXPECT(stat_of(comm, ncclStatGpuMemSuspended) == 0);
  }
  OK(ncclCommDestroy(comm));
}

CHECK(ranks_meet_at_nccl_comm_id) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  // It stays bound, so that no other connection is given its port. A listener may still share it.
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  EXPECT(!setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
  EXPECT(!bind(probe, (void*)&address, sizeof address) &&
         !getsockname(probe, (void*)&address, &(socklen_t){sizeof address}));
  ncclUniqueId place, id;
  sprintf(place.internal, "127.0.0.1:%d", ntohs(address.sin_port));
  place = id_of(0, rank, place);
  setenv("NCCL_COMM_ID", place.internal, 1);
  EACH(turn, 3) {
    ncclComm_t comm;
    OK(ncclGetUniqueId(&id));
    if (rank == turn) usleep(100000);
    OK(ncclCommInitRank(&comm, ranks, id, rank));
    expect_members(comm, rank, 3, (int[]){0, 1, 2});
    OK(ncclCommDestroy(comm));
  }
  setenv("NCCL_COMM_ID", "no port", 1);
  FAILS(ncclGetUniqueId(&id), ncclInvalidArgument, "NCCL_COMM_ID: `no port`");
}

static void fork_and_end(ncclComm_t comm, int rank) {
  EACH(aborts, 2) {
    int status, number = 0;
    if (fork() == 0) {
      FAILS(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comm, NULL), ncclInvalidUsage, "forked child");
      OK(aborts ? ncclCommAbort(comm) : ncclCommDestroy(comm));
      ncclUniqueId id;
      OK(ncclGetUniqueId(&id));
      OK(ncclCommInitRank(&comm, 1, id, 0));
      expect_members(comm, 7, 1, (int[]){7});
      exit(0);
    }
    EXPECT(wait(&status) > 0 && status == 0);
    // A wait shows whether the child has told the peers that this rank is gone.
    if (rank == aborts) usleep(600000);
    expect_members(comm, rank, 2, (int[]){0, 1});
  }
  ncclComm_t child;
  OK(ncclCommSplit(comm, 0, 0, &child, NULL));
  OK(ncclCommDestroy(child));
  OK(ncclCommDestroy(comm));
}

CHECK(a_forked_child_harms_nobody) { fork_and_end(join(rank, ranks), rank); }

CHECK(hosts_survive_a_fork_and_leave_signals_alone) {
  // Under nohup it starts out ignored.
  signal(SIGHUP, SIG_DFL);
  setenv("NCCL_HOSTID", rank ? "b" : "a", 1);
  const ncclComm_t comm = join(rank, ranks);
  EXPECT(signal(SIGHUP, SIG_DFL) == SIG_DFL && signal(SIGSEGV, SIG_DFL) == SIG_DFL);
  fork_and_end(comm, rank);
}

CHECK(configured_calls_are_the_plain_ones) {
  const ncclComm_t comm = join(rank, ranks);
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER, blank = {0};
  config.algSelection = "NVLS";
  int in[] = {1 + rank, 10 + rank}, out[2];
  FAILS(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, &blank), ncclInvalidArgument,
        "NCCL_COLLCONFIG_INITIALIZER");
  OK(ncclReduceConfig(in, out, 2, ncclInt, ncclProd, 1, comm, NULL, &config));
  EXPECT(rank == 0 || (out[0] == 2 && out[1] == 110));
  OK(ncclAlltoAllConfig(in, out, 1, ncclInt, comm, NULL, NULL));
  EXPECT(out[1] == 2 + 9 * rank);
  OK(ncclCommDestroy(comm));
}
