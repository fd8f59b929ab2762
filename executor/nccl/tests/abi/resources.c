// What the library takes of the system. The allocator here stands in front of glibc's, and counts.
#include <dirent.h>
#include <malloc.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ranks.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void*);

static _Thread_local long allocations;
static atomic_long heap_bytes;

static void* counted(void* memory) {
  allocations++;
  heap_bytes += malloc_usable_size(memory);
  return memory;
}

void* malloc(size_t bytes) { return counted(__libc_malloc(bytes)); }
void* calloc(size_t count, size_t bytes) { return counted(__libc_calloc(count, bytes)); }

int posix_memalign(void** memory, size_t alignment, size_t bytes) {
  return !(*memory = counted(__libc_memalign(alignment, bytes)));
}

void* realloc(void* memory, size_t bytes) {
  heap_bytes -= malloc_usable_size(memory);
  return counted(__libc_realloc(memory, bytes));
}

void free(void* memory) {
  heap_bytes -= malloc_usable_size(memory);
  __libc_free(memory);
}

// The CPU back end's device memory. glibc's own mappings do not come this way.
static atomic_long mapped_bytes;

void* mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) {
  allocations++;
  mapped_bytes += bytes;
  return (void*)syscall(SYS_mmap, at, bytes, access, flags, file, offset);
}

int munmap(void* at, size_t bytes) {
  mapped_bytes -= bytes;
  return syscall(SYS_munmap, at, bytes);
}

static void call_everything(ncclComm_t comm, int rank, int ranks, float* in, float* out, size_t n) {
  size_t counts[8], offsets[8];
  EACH(peer, ranks) counts[peer] = n, offsets[peer] = peer * n;
  OK(ncclAllReduce(in, out, n, ncclFloat, ncclSum, comm, NULL));
  OK(ncclAllReduce(out, out, n, ncclFloat, ncclAvg, comm, NULL));
  OK(ncclAllReduceWithBias(in, out, n, ncclFloat, ncclSum, comm, NULL, in));
  OK(ncclReduceScatter(in, out, n, ncclFloat, ncclMax, comm, NULL));
  OK(ncclReduce(in, out, n, ncclFloat, ncclSum, 1, comm, NULL));
  OK(ncclAlltoAll(in, out, n, ncclFloat, comm, NULL));
  OK(ncclAllToAllv(in, counts, offsets, out, counts, offsets, ncclFloat, comm, NULL));
  OK(ncclGather(in, out, n, ncclFloat, 1, comm, NULL));
  OK(ncclScatter(in, out, n, ncclFloat, 1, comm, NULL));
  OK(rank % 2 ? ncclRecv(out, n, ncclFloat, rank - 1, comm, NULL) : ncclSend(in, n, ncclFloat, rank + 1, comm, NULL));
  OK(ncclGroupStart());
  OK(ncclAllGather(in, out, n, ncclFloat, comm, NULL));
  OK(ncclBroadcast(in, out, n, ncclFloat, 1, comm, NULL));
  OK(ncclGroupEnd());
}

CHECK(later_calls_allocate_nothing) {
  enum { MOST = 200000 };
  const ncclComm_t comm = join(rank, ranks);
  float *in = calloc(MOST * ranks, sizeof(float)), *out = calloc(MOST * ranks, sizeof(float));
  const long before_first = allocations;
  call_everything(comm, rank, ranks, in, out, 100);
  const long before_later = allocations;
  for (size_t n = 1; n < MOST; n = n * 11 + 1) call_everything(comm, rank, ranks, in + 1, out + 3, n);
  EXPECT(before_later > before_first && allocations == before_later);
  OK(ncclCommDestroy(comm));
}

static int entries(const char* path) {
  DIR* folder = opendir(path);
  int count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

static void make_use_and_end(int rank, int ranks, int turn) {
  const ncclComm_t comm = join(rank, ranks);
  int* numbers;
  ncclWindow_t window;
  OK(ncclMemAlloc((void**)&numbers, ranks * sizeof(int)));
  OK(ncclCommWindowRegister(comm, numbers, ranks * sizeof(int), &window, NCCL_WIN_DEFAULT));
  numbers[rank] = turn;
  OK(ncclGather(numbers + rank, numbers, 1, ncclInt, 0, comm, NULL));
  EXPECT(rank != 0 || numbers[1] == turn);
  OK(turn % 2 ? ncclCommAbort(comm) : ncclCommDestroy(comm));
  OK(ncclMemFree(numbers));
}

// The library's threads end a little after the last communicator does.
static void await_threads(int count) {
  for (int tries = 0; entries("/proc/self/task") > count; usleep(10000)) EXPECT(tries++ < 6000);
}

CHECK(a_thousand_communicators_leak_nothing) {
  enum { TURNS = 1000 };
  const int threads = entries("/proc/self/task"), descriptors = entries("/proc/self/fd");
  const long mapped = mapped_bytes;
  make_use_and_end(rank, ranks, 0);
  await_threads(threads);
  const long heap = heap_bytes;
  EACH(turn, TURNS) make_use_and_end(rank, ranks, turn);
  await_threads(threads);
  EXPECT(entries("/proc/self/fd") == descriptors);
  EXPECT(mapped_bytes == mapped);
  // The least leak would be 24 bytes a turn. glibc keeps a little for the stacks that it reuses.
  EXPECT(heap_bytes - heap < TURNS * 12);
}

static void load_run_and_unload(ncclComm_t comm, int rank, int turn) {
  mscclAlgoHandle_t schedule;
  size_t counts[] = {1, 1}, offsets[] = {0, 1};
  int in[2] = {turn + rank, turn + rank}, out[2];
  OK(mscclLoadAlgo(turn % 2 ? "alltoall_bruck" : "alltoall_direct", &schedule, rank));
  EACH(uneven, 2) {
    size_t* lists = uneven ? counts : NULL;
    out[0] = out[1] = -1;
    OK(mscclRunAlgo(in, lists, offsets, out, lists, offsets, 1, ncclInt, 0, 0, ncclSum, schedule, comm, NULL));
    EXPECT(out[0] == turn && out[1] == turn + 1);
  }
  OK(mscclUnloadAlgo(schedule));
}

CHECK(loading_and_unloading_schedules_leaks_nothing) {
  enum { TURNS = 300 };
  const ncclComm_t comm = join(rank, ranks);
  EACH(turn, 4) load_run_and_unload(comm, rank, turn);
  const long heap = heap_bytes, mapped = mapped_bytes;
  EACH(turn, TURNS) load_run_and_unload(comm, rank, turn);
  // The least leak would be 24 bytes a turn.
  EXPECT(heap_bytes - heap < TURNS * 12 && mapped_bytes == mapped);
  OK(ncclCommDestroy(comm));
}

CHECK(unused_ids_cost_no_thread_or_descriptor) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  const int threads = entries("/proc/self/task"), descriptors = entries("/proc/self/fd");
  EACH(turn, 200) OK(ncclGetUniqueId(&id));
  EXPECT(entries("/proc/self/task") == threads && entries("/proc/self/fd") == descriptors);
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, 1, id, 0));
  OK(ncclCommDestroy(comm));
}

// As threads, all ranks' descriptors count against one limit.
// Past a device's few workers, a communicator costs one descriptor however many ranks it has.
CHECK(hosts_share_sockets_among_communicators) {
  enum { FIRST = 4, COMMUNICATORS = 16, COUNT = 300000 };
  setenv("NCCL_HOSTID", rank < ranks / 2 ? "a" : "b", 1);
  ncclComm_t comms[COMMUNICATORS];
  EACH(at, FIRST) comms[at] = join(rank, ranks);
  const int before = entries("/proc/self/fd");
  for (int at = FIRST; at < COMMUNICATORS; at++) comms[at] = join(rank, ranks);
  const int most = before + COMMUNICATORS - FIRST;
  for (int tries = 0; entries("/proc/self/fd") > most; usleep(10000)) EXPECT(tries++ < 3000);
  // Each one's end, by either way, must leave those that share its sockets working.
  int* numbers = malloc(COUNT * sizeof(int));
  EACH(at, COMMUNICATORS) {
    EACH(k, COUNT) numbers[k] = k + at;
    OK(ncclAllReduce(numbers, numbers, COUNT, ncclInt, ncclSum, comms[at], NULL));
    EACH(k, COUNT) EXPECT(numbers[k] == ranks * (int)(k + at));
    barrier();
    OK(at % 2 ? ncclCommAbort(comms[at]) : ncclCommDestroy(comms[at]));
  }
}

CHECK(many_communicators_hold_no_descriptors) {
  enum { COMMUNICATORS = 16 };
  struct rlimit limit = {256, 256};
  EXPECT(setrlimit(RLIMIT_NOFILE, &limit) == 0);
  const int before = entries("/proc/self/fd");
  ncclComm_t comms[COMMUNICATORS];
  EACH(at, COMMUNICATORS) comms[at] = join(rank, ranks);
  barrier();
  // The listener's last connections may still be closing.
  for (int tries = 0; rank == 0 && entries("/proc/self/fd") > before + 1; usleep(10000)) EXPECT(tries++ < 6000);
  barrier();
  int number = 1;
  OK(ncclAllReduce(&number, &number, 1, ncclInt, ncclSum, comms[0], NULL));
  EXPECT(number == ranks);
  EACH(at, COMMUNICATORS) OK(ncclCommDestroy(comms[at]));
}
