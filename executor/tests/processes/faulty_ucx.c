// Stands in front of the UCX at REAL_UCX. While the working directory has a file FAULT.RANK-fails, that
// rank's operation fails as it would at the limit of locked memory, and the connection stays up.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { NO_MEMORY = -4 };

// Every function here takes at most seven integers or pointers, which are all passed alike.
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g
#define REAL(name) ((long (*)(PARAMETERS))dlsym(dlopen(REAL_UCX, RTLD_NOW), #name))(a, b, c, d, e, f, g)
#define FORWARD(name) \
  long name(PARAMETERS) { return REAL(name); }

static int has_fault(const char* name) {
  char path[64];
  snprintf(path, sizeof path, "%s.%s-fails", name, getenv("TEST_RANK"));
  return access(path, F_OK) == 0;
}

// Its address is the request of a receive that starts, and fails later.
static char doomed;

long ucp_am_recv_data_nbx(PARAMETERS) {
  if (has_fault("receive")) return NO_MEMORY;
  return has_fault("completion") ? (long)&doomed : REAL(ucp_am_recv_data_nbx);
}
long ucp_request_check_status(PARAMETERS) { return a == (long)&doomed ? NO_MEMORY : REAL(ucp_request_check_status); }
long ucp_request_free(PARAMETERS) { return a == (long)&doomed ? 0 : REAL(ucp_request_free); }
// `f` is the length of the body.
long ucp_am_send_nbx(PARAMETERS) { return f > 0 && has_fault("send") ? NO_MEMORY : REAL(ucp_am_send_nbx); }
long ucp_worker_arm(PARAMETERS) { return has_fault("arm") ? NO_MEMORY : REAL(ucp_worker_arm); }
long ucp_mem_map(PARAMETERS) { return has_fault("register") ? NO_MEMORY : REAL(ucp_mem_map); }
// A put that is lost reports success, as one does that an IOMMU blocks.
long ucp_put_nbx(PARAMETERS) { return has_fault("put") ? NO_MEMORY : has_fault("lose") ? 0 : REAL(ucp_put_nbx); }

FORWARD(ucp_get_version)
FORWARD(ucs_status_string)
FORWARD(ucp_config_read)
FORWARD(ucp_config_modify)
FORWARD(ucp_config_release)
FORWARD(ucp_init_version)
FORWARD(ucp_cleanup)
FORWARD(ucp_context_query)
FORWARD(ucp_mem_unmap)
FORWARD(ucp_rkey_pack)
FORWARD(ucp_rkey_buffer_release)
FORWARD(ucp_ep_rkey_unpack)
FORWARD(ucp_rkey_destroy)
FORWARD(ucp_worker_create)
FORWARD(ucp_worker_destroy)
FORWARD(ucp_worker_query)
FORWARD(ucp_worker_release_address)
FORWARD(ucp_worker_set_am_recv_handler)
FORWARD(ucp_worker_progress)
FORWARD(ucp_worker_flush_nbx)
FORWARD(ucp_worker_get_efd)
FORWARD(ucp_ep_create)
FORWARD(ucp_ep_print_info)
FORWARD(ucp_ep_flush_nbx)
FORWARD(ucp_ep_close_nbx)
