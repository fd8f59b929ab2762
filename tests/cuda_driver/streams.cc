// Streams, events, graphs, and the work that goes into them.

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "driver.h"

using namespace stand_in;
using Work = std::function<void()>;
// Ready, with the time, once a stream has come to some point.
using Mark = std::shared_future<std::chrono::steady_clock::time_point>;

// What a node of a graph does to the stream that the graph is launched in.
using Step = std::function<void(CUstream)>;

// A node that was added by hand, and the count of captured steps that it follows.
struct CUgraphNode_st {
  Step step;
  size_t after;
};

struct CUuserObject_st {
  void* value;
  CUhostFn destroy;
  ~CUuserObject_st() { std::thread(destroy, value).detach(); }
};
// What a graph owns. Its instances and their pending launches share that.
using Owned = std::vector<std::shared_ptr<CUuserObject_st>>;

// A graph runs its steps in the order of capture, which keeps every dependency. The handle of a
// captured node is the count of steps up to it.
struct CUgraph_st {
  std::vector<Step> captured;
  std::list<CUgraphNode_st> added;
  Owned owned;
};
struct CUgraphExec_st {
  CUcontext context;
  Owned owned;
  std::vector<Step> steps;
};

struct Capture : CUgraph_st {
  cuuint64_t id;
  CUstream origin;
  std::thread::id thread;
  CUstreamCaptureMode mode;
  bool ended;
};

struct CUstream_st {
  CUcontext context;
  // An empty item ends the stream's thread.
  std::deque<Work> queue;
  std::condition_variable filled;
  std::shared_ptr<Capture> capture;
};

struct CUevent_st {
  CUcontext context;
  bool timed;
  Mark mark;
  // Set if it was last recorded within a capture.
  std::shared_ptr<Capture> capture;
};

namespace {

auto& streams = *new std::set<CUstream>;
auto& events = *new std::set<CUevent>;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void serve(CUstream stream) {
  running = stream->context;
  for (;;) {
    Lock lock(mutex);
    stream->filled.wait(lock, [&] { return !stream->queue.empty(); });
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    if (!work) return delete stream;
    work();
  }
}

CUstream new_stream() {
  const auto stream = new CUstream_st{current()};
  streams.insert(stream);
  std::thread(serve, stream).detach();
  return stream;
}

// The stream that a handle stands for, or null if it stands for none.
CUstream resolve(CUstream handle) {
  if (handle && handle != CU_STREAM_LEGACY) return streams.count(handle) ? handle : nullptr;
  CUstream& own = current()->default_stream;
  return own ? own : own = new_stream();
}

void enqueue(CUstream stream, Work work) {
  stream->queue.push_back(std::move(work));
  stream->filled.notify_one();
}

CUresult take_step(CUstream stream, Step step) {
  stream->capture ? stream->capture->captured.push_back(std::move(step)) : step(stream);
  return CUDA_SUCCESS;
}

CUresult submit(CUstream stream, Work work) {
  return take_step(stream, [work](CUstream it) { enqueue(it, work); });
}

CUevent still_live(CUevent event) {
  if (!events.count(event)) fail("a graph was launched after one of its events was destroyed");
  return event;
}

Step wait_for(CUevent event) {
  return [event](CUstream it) {
    if (const Mark mark = still_live(event)->mark; mark.valid()) enqueue(it, [mark] { mark.wait(); });
  };
}

bool is_reached(const Mark& mark) { return mark.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

Mark mark(CUstream stream) {
  const auto reached = std::make_shared<std::promise<std::chrono::steady_clock::time_point>>();
  enqueue(stream, [reached] { reached->set_value(std::chrono::steady_clock::now()); });
  return reached->get_future();
}

CUresult await(Lock& lock, Mark mark) {
  lock.unlock();
  if (mark.valid()) mark.wait();
  return CUDA_SUCCESS;
}

}  // namespace

// Takes the lock, and turns the handle into a live stream.
#define LOCK_STREAM(stream) \
  REQUIRE_CONTEXT();        \
  Lock lock(mutex);         \
  REQUIRE((stream = resolve(stream)), INVALID_HANDLE)

thread_local CUcontext stand_in::running;

bool stand_in::capture_forbids() {
  const Lock lock(mutex);
  for (CUstream stream : streams) {
    const Capture* it = stream->capture.get();
    if (!it || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED || it->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    const bool both_global = it->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == it->mode;
    if (it->thread == std::this_thread::get_id() || both_global) return true;
  }
  return false;
}

void stand_in::synchronize(CUcontext context) {
  std::vector<Mark> marks;
  Lock lock(mutex);
  for (CUstream stream : streams)
    if (stream->context == context) marks.push_back(mark(stream));
  lock.unlock();
  for (const Mark& it : marks) it.wait();
}

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  REQUIRE_CONTEXT();
  if (flags != CU_STREAM_NON_BLOCKING) fail("it has no streams that wait for the default stream");
  const Lock lock(mutex);
  return give(out, new_stream());
}
CUresult cuStreamDestroy(CUstream stream) {
  const Lock lock(mutex);
  REQUIRE(streams.erase(stream), INVALID_HANDLE);
  enqueue(stream, {});
  return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) {
  REQUIRE_NO_CAPTURE();
  LOCK_STREAM(stream);
  REQUIRE(!stream->capture, STREAM_CAPTURE_UNSUPPORTED);
  return await(lock, mark(stream));
}

CUresult cuEventCreate(CUevent* out, unsigned flags) {
  REQUIRE_CONTEXT();
  const Lock lock(mutex);
  return give(out, *events.insert(new CUevent_st{current(), !(flags & CU_EVENT_DISABLE_TIMING)}).first);
}
CUresult cuEventDestroy(CUevent event) {
  const Lock lock(mutex);
  REQUIRE(events.erase(event), INVALID_HANDLE);
  delete event;
  return CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  LOCK_STREAM(stream);
  REQUIRE(events.count(event) && event->context == stream->context, INVALID_HANDLE);
  event->capture = stream->capture;
  event->mark = stream->capture ? Mark() : mark(stream);
  return CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  LOCK_STREAM(stream);
  REQUIRE(events.count(event), INVALID_HANDLE);
  if (flags == CU_EVENT_WAIT_EXTERNAL) {
    REQUIRE(stream->capture, ILLEGAL_STATE);
    return take_step(stream, wait_for(event));
  }
  if (event->capture) {
    // The stream joins the event's capture.
    REQUIRE(!event->capture->ended, INVALID_VALUE);
    REQUIRE(!stream->capture || stream->capture == event->capture, STREAM_CAPTURE_MERGE);
    return give(&stream->capture, event->capture);
  }
  if (!event->mark.valid()) return CUDA_SUCCESS;
  REQUIRE(!stream->capture, STREAM_CAPTURE_ISOLATION);
  return take_step(stream, wait_for(event));
}
CUresult cuEventQuery(CUevent event) {
  REQUIRE_NO_CAPTURE();
  const Lock lock(mutex);
  REQUIRE(events.count(event), INVALID_HANDLE);
  REQUIRE(!event->capture, CAPTURED_EVENT);
  REQUIRE(!event->mark.valid() || is_reached(event->mark), NOT_READY);
  return CUDA_SUCCESS;
}
CUresult cuEventSynchronize(CUevent event) {
  REQUIRE_NO_CAPTURE();
  Lock lock(mutex);
  REQUIRE(events.count(event), INVALID_HANDLE);
  REQUIRE(!event->capture, CAPTURED_EVENT);
  return await(lock, event->mark);
}
CUresult cuEventElapsedTime(float* out, CUevent start, CUevent end) {
  const Lock lock(mutex);
  for (CUevent it : {start, end}) {
    REQUIRE(events.count(it) && it->timed && it->mark.valid(), INVALID_HANDLE);
    REQUIRE(is_reached(it->mark), NOT_READY);
  }
  return give(out, std::chrono::duration<float, std::milli>(end->mark.get() - start->mark.get()).count());
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  static cuuint64_t captures;
  LOCK_STREAM(stream);
  REQUIRE(stream != stream->context->default_stream, STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(!stream->capture, ILLEGAL_STATE);
  return give(&stream->capture, new Capture{{}, ++captures, stream, std::this_thread::get_id(), mode});
}
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** ends, const CUgraphEdgeData**, size_t* end_count) {
  static thread_local CUgraphNode last;
  LOCK_STREAM(stream);
  if (Capture* it = stream->capture.get()) {
    last = CUgraphNode(it->captured.size());
    if (id) *id = it->id;
    if (graph) *graph = it;
    if (ends) *ends = &last;
    if (end_count) *end_count = last != nullptr;
  }
  return give(status, stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* out) {
  LOCK_STREAM(stream);
  const auto capture = stream->capture;
  REQUIRE(capture, ILLEGAL_STATE);
  REQUIRE(capture->origin == stream, STREAM_CAPTURE_UNMATCHED);
  REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
          STREAM_CAPTURE_WRONG_THREAD);
  capture->ended = true;
  for (CUstream it : streams)
    if (it->capture == capture) it->capture.reset();
  return give(out, new CUgraph_st(std::move(*capture)));
}
CUresult cuGraphAddEventRecordNode(CUgraphNode* out, CUgraph graph, const CUgraphNode*, size_t count, CUevent event) {
  if (count > 0) fail("it gives a new node its dependencies only through cuGraphAddDependencies");
  const Step record = [event](CUstream it) {
    still_live(event)->capture.reset();
    event->mark = mark(it);
  };
  return give(out, &graph->added.emplace_back(CUgraphNode_st{record, 0}));
}
CUresult cuGraphAddHostNode(CUgraphNode* out, CUgraph graph, const CUgraphNode*, size_t count,
                            const CUDA_HOST_NODE_PARAMS* params) {
  if (count > 0) fail("it gives a new node its dependencies only through cuGraphAddDependencies");
  const Step call = [params = *params](CUstream it) { enqueue(it, [params] { params.fn(params.userData); }); };
  return give(out, &graph->added.emplace_back(CUgraphNode_st{call, 0}));
}
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData*,
                                size_t count) {
  for (size_t k = 0; k < count; k++) to[k]->after = std::max(to[k]->after, size_t(from[k]));
  return CUDA_SUCCESS;
}
CUresult cuGraphRemoveDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData*,
                                   size_t count) {
  for (size_t k = 0; k < count; k++) {
    REQUIRE(to[k]->after == size_t(from[k]), INVALID_VALUE);
    to[k]->after = 0;
  }
  return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long) {
  REQUIRE_CONTEXT();
  *out = new CUgraphExec_st{current(), graph->owned};
  for (size_t done = 0; done <= graph->captured.size(); done++) {
    for (const CUgraphNode_st& node : graph->added)
      if (node.after == done) (*out)->steps.push_back(node.step);
    if (done < graph->captured.size()) (*out)->steps.push_back(graph->captured[done]);
  }
  return CUDA_SUCCESS;
}
CUresult cuGraphUpload(CUgraphExec, CUstream stream) {
  LOCK_STREAM(stream);
  return CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  LOCK_STREAM(stream);
  if (graph->context != stream->context) fail("it runs a graph only in a stream of the graph's own context");
  for (const Step& step : graph->steps) take_step(stream, step);
  return submit(stream, [owned = graph->owned] {});
}
CUresult cuUserObjectCreate(CUuserObject* out, void* value, CUhostFn destroy, unsigned references, unsigned flags) {
  REQUIRE(references == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, INVALID_VALUE);
  return give(out, new CUuserObject_st{value, destroy});
}
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned references, unsigned flags) {
  if (references != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) fail("it only moves an object's one reference to a graph");
  const Lock lock(mutex);
  graph->owned.emplace_back(object);
  return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete graph, CUDA_SUCCESS; }

// As with pageable memory on a real GPU, a source is read before the call returns, and a copy to the
// host has ended by then.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  REQUIRE(bytes == 0 || is_allocated(to, bytes), INVALID_VALUE);
  const auto data = std::make_shared<std::string>((const char*)from, bytes);
  LOCK_STREAM(stream);
  return submit(stream, [=] { memcpy((void*)to, data->data(), bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  REQUIRE(bytes == 0 || is_allocated(from, bytes), INVALID_VALUE);
  LOCK_STREAM(stream);
  submit(stream, [=] { memcpy(to, (void*)from, bytes); });
  return await(lock, stream->capture ? Mark() : mark(stream));
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  REQUIRE(is_allocated(to, bytes) && is_allocated(from, bytes), INVALID_VALUE);
  LOCK_STREAM(stream);
  return submit(stream, [=] {
    for (const CUdeviceptr address : {to, from}) stand_in_check_access(address, bytes);
    // A copy that is late shows a flag that does not wait for it.
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    memcpy((void*)to, (void*)from, bytes);
  });
}
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void* value, unsigned) {
  LOCK_STREAM(stream);
  return submit(stream, [=] { callback(stream, CUDA_SUCCESS, value); });
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  if (bytes == 0) return CUDA_SUCCESS;
  REQUIRE(is_allocated(to, bytes), INVALID_VALUE);
  LOCK_STREAM(stream);
  return submit(stream, [=] {
    stand_in_check_access(to, bytes);
    fill(to, value, bytes);
  });
}

// NCCL never takes more than 32 multiprocessors unless it is told to, and keeps within its limits.
static unsigned most_blocks() {
  const char* const raised = getenv("STAND_IN_MOST_BLOCKS");
  unsigned most = raised ? atoi(raised) : 32;
  for (const char* name : {"MSCCL_MAX_BLOCKS", "NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"}) {
    if (const char* limit = getenv(name)) most = std::min<unsigned>(most, atoi(limit));
  }
  return most;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  const unsigned blocks = config->gridDimX, threads = config->blockDimX;
  REQUIRE(blocks > 0 && threads > 0 && threads <= 1024 && !extra, INVALID_VALUE);
  if (blocks > most_blocks()) fail("a launch has %u blocks, and the limit is %u", blocks, most_blocks());
  CUevent started = nullptr;
  for (const CUlaunchAttribute& it : std::span(config->attrs, config->numAttrs)) {
    if (it.id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT) started = it.value.launchCompletionEvent.event;
    if (it.id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) continue;
    const auto [x, y, z] = it.value.clusterDim;
    // A larger cluster needs an attribute of the function.
    REQUIRE(x > 0 && x <= 8 && blocks % x == 0 && y == 1 && z == 1, INVALID_CLUSTER_SIZE);
  }
  // The stream comes to the event just before it runs the kernel.
  if (started) REQUIRE(!started->timed && cuEventRecord(started, config->hStream) == CUDA_SUCCESS, INVALID_VALUE);
  CUstream stream = config->hStream;
  LOCK_STREAM(stream);
  REQUIRE(function->context == stream->context, INVALID_HANDLE);
  // A real stream's queue holds about a thousand launches, and the next one waits for room.
  while (!stream->capture && stream->queue.size() >= 1024) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
  // On an H100 such kernels may get different splits of a multiprocessor, and so keep each other out.
  const size_t shared_bytes = function->shared_bytes + config->sharedMemBytes;
  static const size_t first_shared_bytes = shared_bytes;
  if (shared_bytes != first_shared_bytes)
    fail("launches ask for %zu and for %zu bytes of shared memory", first_shared_bytes, shared_bytes);
  std::vector<std::max_align_t> arguments(function->argument_bytes / sizeof(std::max_align_t) + 1);
  memcpy(arguments.data(), parameters[0], function->argument_bytes);
  return submit(stream, [=] { function->run(arguments.data(), blocks, threads); });
}
