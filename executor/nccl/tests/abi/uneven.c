// Shares of uneven length, and dispatch and combine.
#include <stdint.h>

#include "ranks.h"

static int share(int from, int to) { return (2 * from + to) % 4 * 30011; }

CHECK(counts_on_the_device_are_right) {
  enum { ROWS = 300000, WIDTH = 2 };
  const ncclComm_t comm = join(rank, ranks);
  float *in = malloc(ROWS * WIDTH * sizeof(float)), *out = malloc(ROWS * WIDTH * sizeof(float));
  int64_t sent[3], counts[3], offsets[3];
  int rows = 0;
  EACH(peer, ranks) {
    EACH(i, (sent[peer] = share(rank, peer)) * WIDTH) in[rows * WIDTH + i] = value(rank, i + peer);
    rows += sent[peer];
  }
  OK(mscclAllToAllvDevice(in, rows, sent, NULL, out, ROWS, counts, offsets, WIDTH, ncclFloat, comm, NULL));
  rows = 0;
  EACH(peer, ranks) {
    EXPECT(counts[peer] == share(peer, rank) && offsets[peer] == rows);
    EACH(i, counts[peer] * WIDTH) EXPECT(out[rows * WIDTH + i] == value(peer, i + rank));
    rows += counts[peer];
  }
  OK(ncclCommDestroy(comm));
}

CHECK(a_loaded_all_to_all_carries_uneven_shares) {
  enum { STRIDE = 100000 };
  const ncclComm_t comm = join(rank, ranks);
  float *in = malloc(4 * STRIDE * sizeof(float)), *out = calloc(4 * STRIDE, sizeof(float));
  size_t sent[4], received[4], offsets[4];
  EACH(i, 4 * STRIDE) in[i] = value(rank, i);
  EACH(peer, ranks) sent[peer] = share(rank, peer), received[peer] = share(peer, rank), offsets[peer] = peer * STRIDE;
  mscclAlgoHandle_t bruck;
  OK(mscclLoadAlgo("alltoall_bruck", &bruck, rank));
  OK(mscclRunAlgo(in, sent, offsets, out, received, offsets, 0, ncclFloat, 0, 0, ncclSum, bruck, comm, NULL));
  EACH(peer, ranks) EACH(i, STRIDE) {
    EXPECT(out[peer * STRIDE + i] == (i < share(peer, rank) ? value(peer, rank * STRIDE + i) : 0));
  }
  OK(ncclCommDestroy(comm));
}

// Each rank has two experts. The first token stays with rank 0's, the second has one on rank 2 and
// one on rank 0, and the third has none.
CHECK(tokens_go_to_their_experts_and_back) {
  enum { TOKENS = 3, ROWS = 9 };
  const ncclComm_t comm = join(rank, ranks);
  mscclDispatcherConfig_t config = {sizeof config, TOKENS, 0, 8, 1, 6, 2, ncclInt64};
  mscclDispatcher_t dispatcher;
  size_t handle_bytes;
  OK(mscclDispatcherCreate(&config, comm, &dispatcher, &handle_bytes));
  void* handle = malloc(handle_bytes);

  const int64_t ids[TOKENS][2] = {{1, 0}, {5, 1}, {-1, -1}};
  const float weights[TOKENS][2] = {{0.5, 0.25}, {2, 4}, {8, 8}};
  const float tokens[TOKENS][2] = {{rank, 1}, {rank, 2}, {rank, 3}};
  const char scales[TOKENS] = "abc";
  float rows[ROWS][2], row_weights[ROWS][2], sums[TOKENS][2];
  char row_scales[ROWS];
  int64_t row_ids[ROWS][2], counts[3];
#define DISPATCH()                                                                                                    \
  mscclDispatch(tokens, scales, ids, *weights, TOKENS, 8, 1, rows, row_scales, row_ids, *row_weights, counts, handle, \
                dispatcher, comm, NULL)
  OK(DISPATCH());
  const int each = (int[]){2, 0, 1}[rank];
  EACH(peer, ranks) EXPECT(counts[peer] == each);
  EACH(row, ranks * each) {
    const int token = rank == 2 ? 1 : row % 2;
    EXPECT(rows[row][0] == row / each && rows[row][1] == token + 1 && row_scales[row] == scales[token]);
    EACH(k, 2) {
      const int is_here = ids[token][k] / 2 == rank;
      EXPECT(row_ids[row][k] == (is_here ? ids[token][k] % 2 : -1) &&
             row_weights[row][k] == is_here * weights[token][k]);
    }
    rows[row][1] *= rank + 1;
  }
  EXPECT(row_ids[ranks * each][0] == -1 && row_ids[ROWS - 1][1] == -1);

  OK(mscclCombine(rows, NULL, sums, TOKENS, 2, ncclFloat, handle, dispatcher, comm, NULL));
  EXPECT(sums[0][0] == rank && sums[0][1] == 1 && sums[1][0] == 2 * rank && sums[1][1] == 6 + 2 && sums[2][1] == 0);
  OK(mscclCombine(rows, *weights, sums, TOKENS, 2, ncclFloat, handle, dispatcher, comm, NULL));
  EXPECT(sums[0][1] == 0.75 && sums[1][1] == 2 * 6 + 4 * 2);

  OK(mscclDispatcherDestroy(dispatcher, comm));
  FAILS(DISPATCH(), ncclInvalidArgument, "not a dispatcher that this communicator made");
  barrier();
  config.size--;
  FAILS(mscclDispatcherCreate(&config, comm, &dispatcher, &handle_bytes), ncclInvalidArgument, "`config.size` is");
  OK(ncclCommDestroy(comm));
}

// Each rank has two slots. The table puts expert 0 in rank 2's second and expert 1 in its first.
CHECK(rows_by_expert_follow_a_table_in_two_halves) {
  enum { TOKENS = 2, ROWS = 12 };
  const ncclComm_t comm = join(rank, ranks);
  const mscclDispatcherConfig_t config = {sizeof config, TOKENS, 0, 4, 0, 2, 2, ncclInt32};
  mscclDispatcherOptions_t layout = {
      .size = sizeof layout, .slotsPerRank = 2, .alignment = 4, .crossing = mscclSummedPerHost};
  mscclDispatcher_t dispatcher;
  size_t handle_bytes;
  OK(mscclDispatcherCreateWith(&config, &layout, comm, &dispatcher, &handle_bytes));
  void* handle = malloc(handle_bytes);

  const int32_t slots[2] = {5, 4}, ids[TOKENS][2] = {{0, 1}, {-1, 0}};
  const float tokens[TOKENS] = {10 + rank, 20 + rank}, weights[TOKENS][2] = {{2, 4}, {8, 0.5}};
  float rows[ROWS], row_weights[ROWS], sums[TOKENS];
  int64_t counts[2], offsets[3];
  mscclExpertOptions_t options = {sizeof options, slots, rank == 2 ? ROWS : 0, offsets, 1};
  OK(mscclDispatchWith(tokens, NULL, ids, *weights, TOKENS, 4, 0, rows, NULL, NULL, row_weights, counts, handle,
                       &options, dispatcher, comm, NULL));
  OK(mscclDispatcherWait(handle, dispatcher, comm, NULL));
  if (rank == 2) {
    const float expected[ROWS] = {10, 11, 12, 0, 10, 20, 11, 21, 12, 22, 0, 0},
                weighted[ROWS] = {4, 4, 4, 0, 2, 0.5, 2, 0.5, 2, 0.5, 0, 0};
    EACH(row, ROWS) EXPECT(rows[row] == expected[row] && row_weights[row] == weighted[row]);
    EXPECT(counts[0] == 3 && counts[1] == 6 && offsets[0] == 0 && offsets[1] == 4 && offsets[2] == ROWS);
  } else {
    EXPECT(counts[0] == 0 && counts[1] == 0 && offsets[2] == 0);
  }
  OK(mscclCombineWith(rows, row_weights, sums, TOKENS, 1, ncclFloat, handle, &options, dispatcher, comm, NULL));
  OK(mscclDispatcherWait(handle, dispatcher, comm, NULL));
  EXPECT(sums[0] == 6 * tokens[0] && sums[1] == tokens[1] / 2);

  FAILS(mscclDispatcherWait(handle, dispatcher, comm, NULL), ncclInvalidArgument, "no send-only call under way");
  barrier();
  options.size--;
  FAILS(mscclCombineWith(rows, NULL, sums, TOKENS, 1, ncclFloat, handle, &options, dispatcher, comm, NULL),
        ncclInvalidArgument, "`options.size` is");
  barrier();
  layout.crossing = 3;
  FAILS(mscclDispatcherCreateWith(&config, &layout, comm, &dispatcher, &handle_bytes), ncclInvalidArgument,
        "which is no mscclCrossing_t");
  OK(ncclCommDestroy(comm));
}

CHECK(passing_the_capacity_is_an_error) {
  const ncclComm_t comm = join(rank, ranks);
  int in[5] = {1, 2, 3, 4, 5}, out[5] = {0};
  int64_t sent = 5, received;
  FAILS(mscclAllToAllvDevice(in, 5, &sent, NULL, out, 4, &received, NULL, 1, ncclInt, comm, NULL), ncclInvalidUsage,
        "rank 0 sends 5 rows to rank 0");
  EXPECT(received == 5 && out[4] == 0);
  OK(ncclCommAbort(comm));
}
