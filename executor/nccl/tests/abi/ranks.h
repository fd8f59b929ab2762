// Defines checks, which ranks.c runs on every rank.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nccl.h"

typedef void Check(int rank, int ranks);
void add_check(const char* name, Check* check);

#define CHECK(name)                                                                     \
  static Check name;                                                                    \
  __attribute__((constructor)) static void add_##name(void) { add_check(#name, name); } \
  static void name(__attribute__((unused)) int rank, __attribute__((unused)) int ranks)

_Noreturn void fail(const char* file, int line, const char* condition);

#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) EXPECT((call) == ncclSuccess)
// The message is the whole process's, so ranks that are threads need a barrier between two different failures.
#define FAILS(call, result, words) EXPECT((call) == (result) && strstr(ncclGetLastError(NULL), words))
#define EACH(index, count) for (int index = 0; index < (int)(count); index++)

// All ranks call these together.
void barrier(void);
ncclUniqueId id_of(int giver, int rank, ncclUniqueId own);
ncclUniqueId shared_id(int rank);
ncclComm_t join(int rank, int ranks);

// A rank's input: small whole numbers, so that sums are exact.
static inline float value(int rank, int index) { return (index * 7 + rank * 131) % 1009 + 1; }

static inline float total(int ranks, int index) {
  float sum = 0;
  EACH(rank, ranks) sum += value(rank, index);
  return sum;
}
