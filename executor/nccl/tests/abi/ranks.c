// Usage: abi CHECK RANKS threads|processes
#include "ranks.h"

#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_CHECKS = 64, MOST_RANKS = 64, HANG_SECONDS = 600 };

static struct {
  const char* name;
  Check* check;
} checks[MOST_CHECKS];
static int check_count, rank_count;
static Check* chosen;
static struct {
  pthread_barrier_t barrier;
  ncclUniqueId id;
}* shared;

void add_check(const char* name, Check* check) {
  checks[check_count].name = name;
  checks[check_count++].check = check;
}

void fail(const char* file, int line, const char* condition) {
  fprintf(stderr, "%s:%d: not so: %s\nlast error: %s\n", file, line, condition, ncclGetLastError(NULL));
  _exit(1);
}

void barrier(void) { pthread_barrier_wait(&shared->barrier); }

ncclUniqueId id_of(int giver, int rank, ncclUniqueId own) {
  if (rank == giver) shared->id = own;
  barrier();
  own = shared->id;
  barrier();
  return own;
}

ncclUniqueId shared_id(int rank) {
  ncclUniqueId id = {{0}};
  if (rank == 0) OK(ncclGetUniqueId(&id));
  return id_of(0, rank, id);
}

ncclComm_t join(int rank, int ranks) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, ranks, shared_id(rank), rank));
  return comm;
}

static void* run_rank(void* rank) {
  chosen((intptr_t)rank, rank_count);
  return NULL;
}

static void run_threads(void) {
  pthread_t threads[MOST_RANKS];
  for (int rank = 1; rank < rank_count; rank++) {
    EXPECT(pthread_create(&threads[rank], NULL, run_rank, (void*)(intptr_t)rank) == 0);
  }
  run_rank(0);
  for (int rank = 1; rank < rank_count; rank++) pthread_join(threads[rank], NULL);
}

static void run_processes(void) {
  EACH(rank, rank_count) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    chosen(rank, rank_count);
    exit(0);
  }
  int status;
  EACH(rank, rank_count) EXPECT(wait(&status) > 0 && status == 0);
}

int main(int count, char** words) {
  EXPECT(count == 4);
  EACH(at, check_count) if (!strcmp(checks[at].name, words[1])) chosen = checks[at].check;
  rank_count = atoi(words[2]);
  EXPECT(chosen && rank_count <= MOST_RANKS);
  alarm(HANG_SECONDS);

  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &between_processes, rank_count);
  strcmp(words[3], "threads") ? run_processes() : run_threads();
}
