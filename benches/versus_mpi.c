// Times the CPU back end and MPI in one job, turn and turn about, and checks both. Out of place,
// f32 sum. `shared_memory` and `cluster` in this folder build and start it.
//
//   versus_mpi MIN_BYTES MAX_BYTES FACTOR [registered]
#include <mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 15 };
enum Collective { ALL_REDUCE, ALL_TO_ALL };
enum Library { MSCCL, MPI };

static int rank, ranks;
static ncclComm_t comm;
static float *input, *output;

static void require(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "rank %d: %s\n", rank, ncclGetLastError(comm));
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void call(enum Library library, enum Collective collective, size_t count) {
  const size_t share = count / ranks;
  if (library == MSCCL && collective == ALL_REDUCE)
    require(ncclAllReduce(input, output, count, ncclFloat32, ncclSum, comm, NULL));
  else if (library == MSCCL) require(ncclAllToAll(input, output, share, ncclFloat32, comm, NULL));
  else if (collective == ALL_REDUCE) MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  else MPI_Alltoall(input, share, MPI_FLOAT, output, share, MPI_FLOAT, MPI_COMM_WORLD);
}

// Small integers, whose sum is exact in any order.
static float element(int owner, size_t index) { return (index * 31 + owner * 977) % 4093; }

static long wrong_elements(enum Library library, enum Collective collective, size_t count) {
  const size_t share = count / ranks;
  long wrong = 0;
  memset(output, 0xff, count * sizeof(float));
  call(library, collective, count);
  for (size_t at = 0; at < count; at++) {
    float expected = collective == ALL_TO_ALL ? element(at / share, rank * share + at % share) : 0;
    for (int peer = 0; collective == ALL_REDUCE && peer < ranks; peer++) expected += element(peer, at);
    wrong += output[at] != expected;
  }
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  return wrong;
}

// The slowest rank's microseconds for one call.
static double round_time(enum Library library, enum Collective collective, size_t count) {
  const int calls = 2 + (1 << 21) / (count + 2048);
  call(library, collective, count);
  const double start = MPI_Wtime();
  for (int made = 0; made < calls; made++) call(library, collective, count);
  double micros = (MPI_Wtime() - start) * 1e6 / calls;
  MPI_Allreduce(MPI_IN_PLACE, &micros, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return micros;
}

static int ascending(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static long report(enum Collective collective, size_t bytes) {
  const size_t count = bytes / sizeof(float) / ranks * ranks;
  const long wrong = wrong_elements(MSCCL, collective, count) + wrong_elements(MPI, collective, count);
  double times[2][ROUNDS];
  for (int turn = 0; turn < 2 * ROUNDS; turn++) times[turn % 2][turn / 2] = round_time(turn % 2, collective, count);
  for (int library = 0; library < 2; library++) qsort(times[library], ROUNDS, sizeof(double), ascending);
  const double ours = times[MSCCL][ROUNDS / 2], theirs = times[MPI][ROUNDS / 2];
  const char* name = collective == ALL_REDUCE ? "allreduce" : "alltoall";
  if (rank == 0) printf("%-10s %10zu %11.2f %11.2f %8.2f %6ld\n", name, bytes, ours, theirs, theirs / ours, wrong);
  return wrong;
}

static float* allocate(size_t bytes, int registered) {
  void* memory = NULL;
  if (registered) require(ncclMemAlloc(&memory, bytes));
  else if (posix_memalign(&memory, 4096, bytes)) MPI_Abort(MPI_COMM_WORLD, 1);
  return memory;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (argc < 4 || atol(argv[1]) < 4 * ranks || atol(argv[3]) < 2) {
    fprintf(stderr, "usage: versus_mpi MIN_BYTES MAX_BYTES FACTOR [registered]\n");
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  const size_t least = atol(argv[1]), most = atol(argv[2]), factor = atol(argv[3]);

  ncclUniqueId id;
  if (rank == 0) require(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  require(ncclCommInitRank(&comm, ranks, id, rank));
  input = allocate(most, argc > 4);
  output = allocate(most, argc > 4);
  for (size_t at = 0; at < most / sizeof(float); at++) input[at] = element(rank, at);

  long wrong = 0;
  if (rank == 0) printf("collective      bytes  msccl (us)    MPI (us) speed-up  wrong\n");
  for (int collective = ALL_REDUCE; collective <= ALL_TO_ALL; collective++) {
    for (size_t bytes = least; bytes <= most; bytes *= factor) wrong += report(collective, bytes);
  }
  require(ncclCommDestroy(comm));
  MPI_Finalize();
  return wrong != 0;
}
