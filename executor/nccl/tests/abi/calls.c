// Every call gives the right result.
#include <stdint.h>

#include "ranks.h"

// Nothing, less than the ranks, and more than a staging slot.
static const int COUNTS[] = {0, 1, 1001, 300007};
enum { ROOM = 3 * 300007 };

static float* filled(float* buffer, int rank, int count) {
  EACH(i, count) buffer[i] = value(rank, i);
  return buffer;
}

static float* input(int rank) { return filled(malloc(ROOM * sizeof(float)), rank, ROOM); }
static float* cleared(float* buffer) { return memset(buffer, 0, ROOM * sizeof(float)); }

CHECK(collectives_are_right) {
  const ncclComm_t comm = join(rank, ranks);
  const int root = 1;
  float *in = input(rank), *out = input(rank);
  EACH(at, sizeof COUNTS / sizeof *COUNTS) {
    const int n = COUNTS[at], own = rank * n;
    OK(ncclAllReduce(in, cleared(out), n, ncclFloat, ncclSum, comm, NULL));
    EACH(i, n + 1) EXPECT(out[i] == (i < n ? total(ranks, i) : 0));
    OK(ncclAllReduce(filled(out, rank, n), out, n, ncclFloat, ncclSum, comm, NULL));
    EACH(i, n) EXPECT(out[i] == total(ranks, i));
    OK(ncclAllReduceWithBias(in, cleared(out), n, ncclFloat, ncclSum, comm, NULL, in + 1));
    EACH(i, n) EXPECT(out[i] == total(ranks, i) + value(rank, i + 1));
    OK(ncclReduceScatter(in, cleared(out), n, ncclFloat, ncclSum, comm, NULL));
    EACH(i, n) EXPECT(out[i] == total(ranks, own + i));
    OK(ncclReduce(in, cleared(out), n, ncclFloat, ncclSum, root, comm, NULL));
    EACH(i, n) EXPECT(out[i] == (rank == root ? total(ranks, i) : 0));
    OK(ncclAllGather(filled(cleared(out) + own, rank, n), out, n, ncclFloat, comm, NULL));
    EACH(i, n * ranks) EXPECT(out[i] == value(i / n, i % n));
    OK(ncclAlltoAll(in, cleared(out), n, ncclFloat, comm, NULL));
    EACH(i, n * ranks) EXPECT(out[i] == value(i / n, own + i % n));
    OK(ncclAllToAll(filled(out, rank, n * ranks), out, n, ncclFloat, comm, NULL));
    EACH(i, n * ranks) EXPECT(out[i] == value(i / n, own + i % n));
    OK(ncclBroadcast(rank == root ? in : NULL, cleared(out), n, ncclFloat, root, comm, NULL));
    EACH(i, n) EXPECT(out[i] == value(root, i));
    OK(ncclBcast(filled(out, rank, n), n, ncclFloat, 2, comm, NULL));
    EACH(i, n) EXPECT(out[i] == value(2, i));
    OK(ncclGather(in, rank == root ? cleared(out) : NULL, n, ncclFloat, root, comm, NULL));
    EACH(i, rank == root ? n * ranks : 0) EXPECT(out[i] == value(i / n, i % n));
    OK(ncclScatter(rank == root ? in : NULL, cleared(out), n, ncclFloat, root, comm, NULL));
    EACH(i, n) EXPECT(out[i] == value(root, own + i));
  }
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
}

CHECK(transfers_are_right) {
  const ncclComm_t comm = join(rank, ranks);
  float *in = input(rank), *out = cleared(input(rank));
  const int next = (rank + 1) % ranks, before = (rank + ranks - 1) % ranks;

  // All ranks send first, and more than the queues hold, in more pieces than the lists have inline.
  const int pieces = 40, n = ROOM / pieces;
  OK(ncclGroupStart());
  EACH(at, pieces) OK(ncclSend(in + at * n, n, ncclFloat, next, comm, NULL));
  EACH(at, pieces) OK(ncclRecv(out + at * n, n, ncclFloat, before, comm, NULL));
  OK(ncclGroupEnd());
  EACH(i, pieces * n) EXPECT(out[i] == value(before, i));

  if (rank == 0) OK(ncclSend(in, 5, ncclFloat, 2, comm, NULL));
  if (rank == 2) OK(ncclRecv(cleared(out), 5, ncclFloat, 0, comm, NULL));
  EACH(i, rank == 2 ? 5 : 0) EXPECT(out[i] == value(0, i));

  enum { STRIDE = 200001 };
  size_t sent[3], received[3], offsets[3];
  EACH(peer, ranks) {
    sent[peer] = (2 * rank + peer + 1) % 3 * 100000;
    received[peer] = (2 * peer + rank + 1) % 3 * 100000;
    offsets[peer] = peer * STRIDE;
  }
  OK(ncclAllToAllv(in, sent, offsets, cleared(out), received, offsets, ncclFloat, comm, NULL));
  EACH(peer, ranks) EACH(i, STRIDE) {
    EXPECT(out[peer * STRIDE + i] == (i < (int)received[peer] ? value(peer, rank * STRIDE + i) : 0));
  }
  OK(ncclCommDestroy(comm));
}

CHECK(ops_and_types_have_their_numbers) {
  const ncclComm_t comm = join(rank, ranks);
  const int results[] = {[ncclSum] = 8, [ncclProd] = 12, [ncclMax] = 6, [ncclMin] = 2, [ncclAvg] = 4};
  const int number = rank ? 6 : 2;
  int result;
  EACH(op, ncclNumOps) {
    OK(ncclAllReduce(&number, &result, 1, ncclInt, op, comm, NULL));
    EXPECT(result == results[op]);
  }

  // Floats add 1 and 1. Integers take the greater of 1 and all ones, which shows their sign.
  const struct {
    uint64_t one, two;
  } floats[] = {[ncclHalf] = {0x3c00, 0x4000},          [ncclBfloat16] = {0x3f80, 0x4000},
                [ncclFloat] = {0x3f800000, 0x40000000}, [ncclDouble] = {0x3ffull << 52, 1ull << 62},
                [ncclFloat8e4m3] = {0x38, 0x40},        [ncclFloat8e5m2] = {0x3c, 0x40}};
  const uint64_t ones[] = {0xff, 0xff, 0xffffffff, 0xffffffff, -1, -1};
  EACH(type, ncclNumTypes) {
    const int is_float = type >= ncclHalf, is_unsigned = type % 2;
    uint64_t in = is_float ? floats[type].one : rank ? ones[type] : 1, out = 0;
    OK(ncclAllReduce(&in, &out, 1, type, is_float ? ncclSum : ncclMax, comm, NULL));
    EXPECT(out == (is_float ? floats[type].two : is_unsigned ? ones[type] : 1));
  }

  // nccl-tests destroys the op before its group ends.
  EACH(residence, 2) {
    int scalar = rank + 10;
    ncclRedOp_t op;
    OK(ncclGroupStart());
    OK(ncclRedOpCreatePreMulSum(&op, &scalar, ncclInt, residence, comm));
    OK(ncclAllReduce(&number, &result, 1, ncclInt, op, comm, NULL));
    OK(ncclRedOpDestroy(op, comm));
    scalar = 1;
    OK(ncclGroupEnd());
    EXPECT(result == (residence == ncclScalarHostImmediate ? 2 * 10 + 6 * 11 : 2 + 6));
  }
  OK(ncclCommDestroy(comm));
}

CHECK(a_loaded_schedule_runs) {
  const ncclComm_t comm = join(rank, ranks);
  float in[7], out[7];
  mscclAlgoHandle_t ring;
  OK(mscclLoadAlgo("../../tests/formats/plans/ring.xml", &ring, rank));
#define RUN() mscclRunAlgo(filled(in, rank, 7), 0, 0, out, 0, 0, 7, ncclFloat, 0, 0, ncclSum, ring, comm, NULL)
  OK(RUN());
  EACH(i, 7) EXPECT(out[i] == total(ranks, i));
  OK(mscclUnloadAlgo(ring));
  FAILS(RUN(), ncclInvalidArgument, "not the handle of a loaded algorithm");
  OK(ncclCommDestroy(comm));
}

CHECK(split_orders_by_key) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm, pair;
  ncclUniqueId ids[] = {shared_id(rank), shared_id(rank)};
  OK(ncclCommInitRankScalable(&comm, ranks, rank, 2, ids, &config));
  OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 7, -rank, &pair, &config));
  OK(ncclCommDestroy(comm));
  EXPECT((pair == NULL) == (rank == 1));
  if (!pair) return;
  int count, place, members[2];
  OK(ncclCommCount(pair, &count));
  OK(ncclCommUserRank(pair, &place));
  OK(ncclAllGather(&rank, members, 1, ncclInt, pair, NULL));
  EXPECT(count == 2 && members[0] == 2 && members[1] == 0 && members[place] == rank);
  OK(ncclCommDestroy(pair));
}

// Freed and allocated again, a buffer often has its old address, and must not be taken for the old.
CHECK(registered_memory_is_right) {
  const ncclComm_t comm = join(rank, ranks);
  EACH(turn, 6) {
    const size_t bytes = ROOM * sizeof(float);
    float* buffer;
    void* handle = NULL;
    ncclWindow_t window = NULL;
    OK(ncclMemAlloc((void**)&buffer, bytes));
    if (turn % 3 == 1) OK(ncclCommRegister(comm, buffer, bytes, &handle));
    if (turn % 3 == 2) OK(ncclCommWindowRegister(comm, buffer, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    EACH(call, 4) {
      float* part = buffer + call * (rank + 1);
      OK(ncclAllReduce(filled(part, rank, ROOM - 8), part, ROOM - 8, ncclFloat, ncclSum, comm, NULL));
      EACH(i, ROOM - 8) EXPECT(part[i] == total(ranks, i));
    }
    OK(ncclCommDeregister(comm, handle));
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclMemFree(buffer));
  }
  OK(ncclCommDestroy(comm));
}

CHECK(one_thread_drives_all_ranks) {
  enum { RANKS = 3 };
  ncclComm_t comms[2][RANKS];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const ncclUniqueId id = shared_id(0);
  OK(ncclCommInitAll(comms[0], RANKS, NULL));
  OK(ncclGroupStart());
  EACH(r, RANKS) OK(ncclCommInitRankConfig(&comms[1][r], RANKS, id, r, &config));
  OK(ncclGroupEnd());
  EACH(which, 2) {
    float sums[RANKS][5], passed[RANKS];
    OK(ncclGroupStart());
    EACH(r, RANKS) {
      const ncclComm_t comm = comms[which][r];
      OK(ncclAllReduce(filled(sums[r], r, 5), sums[r], 5, ncclFloat, ncclSum, comm, NULL));
      OK(ncclRecv(&passed[r], 1, ncclFloat, (r + 1) % RANKS, comm, NULL));
      OK(ncclSend(&sums[r][r], 1, ncclFloat, (r + RANKS - 1) % RANKS, comm, NULL));
    }
    OK(ncclGroupEnd());
    EACH(r, RANKS) {
      EACH(i, 5) EXPECT(sums[r][i] == total(RANKS, i));
      EXPECT(passed[r] == total(RANKS, (r + 1) % RANKS));
      OK(ncclCommDestroy(comms[which][r]));
    }
  }
}
