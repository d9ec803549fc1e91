// The CUDA runtime and NCCL in software, preloaded under an unmodified CUDA build of torch.
// Device memory is host memory. A stream is a thread that runs its queue in order.
#include <cuda_runtime_api.h>
#include <execinfo.h>
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "devices.h"

namespace {

constexpr int kMostDevices = 16;
using Lock = std::unique_lock<std::mutex>;

// Once set, every call returns it and no queued kernel runs: after a device-side assert, and in a forked child.
std::atomic<cudaError_t> sticky_error{cudaSuccess};

// CUDA waits by spinning, so a waiting host must not look idle. This spins gently.
template <class Done>
void spin(Done done) {
  for (int turn = 0; !done(); turn++) {
    usleep(100);
    if (turn > 2000)  // a fast machine would stay under 2% of a core
      for (auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(10); std::chrono::steady_clock::now() < end;) {}
  }
}

void timed(std::atomic<long>& nanoseconds, const std::function<void()>& job) {
  auto start = std::chrono::steady_clock::now();
  job();
  nanoseconds += (std::chrono::steady_clock::now() - start) / std::chrono::nanoseconds(1);
}

thread_local cudaError_t last_error = cudaSuccess;
using Jobs = std::vector<std::function<void()>>;

// The one CUDA graph that is being captured. Its jobs are replayed in launch order, on one stream.
struct Capture {
  std::mutex mutex;
  std::set<const void*> streams;
  Jobs jobs;
  std::atomic<unsigned long long> id{0};
  std::atomic<bool> is_on{false}, is_spoilt{false};

  bool includes(const void* stream) {
    if (!is_on) return false;
    Lock lock(mutex);
    return streams.count(stream);
  }
  void add(const void* stream) { Lock lock(mutex); streams.insert(stream); }
  void push(std::function<void()> job) { Lock lock(mutex); jobs.push_back(std::move(job)); }
  cudaError_t refuse() { return is_spoilt = true, last_error = cudaErrorStreamCaptureUnsupported; }
};
Capture& capture = *new Capture;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

struct Stream {
  const int device;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  std::atomic<uint64_t> submitted{0}, finished{0};
  std::atomic<long> busy{0}, computing{0}, occupied{0};  // nanoseconds

  explicit Stream(int device_) : device(device_) {}
  void push(std::function<void()> job) {
    if (capture.includes(this)) return capture.push(std::move(job));
    Lock lock(mutex);
    if (submitted++ == 0) std::thread([this] { work(); }).detach();
    queue.push_back(std::move(job));
    changed.notify_all();
  }
  void work() {
    for (Lock lock(mutex);; finished++, changed.notify_all()) {
      changed.wait(lock, [this] { return !queue.empty(); });
      auto job = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      if (!sticky_error) timed(busy, job);
      job = nullptr;
      lock.lock();
    }
  }
  void sleep_until(uint64_t ticket) {
    Lock lock(mutex);
    changed.wait(lock, [&] { return finished >= ticket; });
  }
  void drain() {
    uint64_t ticket = submitted;
    spin([&] { return finished >= ticket; });
  }
};

struct Event {
  bool blocking;
  Stream* stream = nullptr;
  uint64_t ticket = 0;
  bool is_captured = false;
  bool done() const { return !stream || stream->finished >= ticket; }
};

struct Device {
  std::mutex mutex;
  // A driver holds this during a pageable copy, a kernel's first launch and cudaFree, however long they wait.
  std::recursive_mutex context_lock;
  std::vector<Stream*> streams;  // the first is the default stream
  std::atomic<uint64_t> collectives_launched{0}, collectives_finished{0};
};

struct Block {
  size_t size;
  int device;  // -1 for pinned host memory
};

// Never destroyed: the streams' threads outlive static destructors.
Device* const devices = [] {
  auto all = new Device[kMostDevices];
  for (int device = 0; device < kMostDevices; device++) all[device].streams.push_back(new Stream(device));
  return all;
}();
auto& blocks = *new std::map<const char*, Block>;
auto& blocks_mutex = *new std::mutex;
std::atomic<long> allocated{0}, contexts{0}, host_waits{0}, only_device{-1};
thread_local int current = 0;

long capacity() { return setting("SOFTGPU_MIB", 4096) << 20; }

void await_context(int device) {
  if (!sticky_error) std::lock_guard passed(devices[device].context_lock);
}

Device& use_current() {
  if (only_device >= 0 && current != only_device) {
    fprintf(stderr, "softgpu: a process that uses device %ld opened a context on device %d\n", only_device.load(), current);
    void* frames[16];
    backtrace_symbols_fd(frames, backtrace(frames, 16), STDERR_FILENO);
    abort();
  }
  contexts |= 1 << current;
  return devices[current];
}

Device& await_current() { return await_context(current), use_current(); }

Stream* find_stream(cudaStream_t stream) {
  if (reinterpret_cast<uintptr_t>(stream) > 2) return reinterpret_cast<Stream*>(stream);
  Device& device = use_current();
  Lock lock(device.mutex);
  return device.streams[0];
}

Stream* resolve(cudaStream_t handle) {
  Stream* stream = find_stream(handle);
  return await_context(stream->device), stream;
}

Event& resolve(cudaEvent_t handle) {
  Event& event = *reinterpret_cast<Event*>(handle);
  return await_context(event.stream ? event.stream->device : current), event;
}

void drain_device() {
  Lock lock(await_current().mutex);
  auto streams = devices[current].streams;
  lock.unlock();
  for (Stream* stream : streams) stream->drain();
}

bool forbids_unsafe_calls() { return capture.is_on && capture_mode != cudaStreamCaptureModeRelaxed; }

bool find_block(const void* pointer, Block* found) {
  Lock lock(blocks_mutex);
  auto after = blocks.upper_bound(static_cast<const char*>(pointer));
  if (after == blocks.begin()) return false;
  --after;
  *found = after->second;
  return pointer < after->first + found->size;
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  if (posix_memalign(pointer, 512, size + 1)) return cudaErrorMemoryAllocation;
  Lock lock(blocks_mutex);
  blocks[static_cast<char*>(*pointer)] = {size + 1, device};
  return cudaSuccess;
}

const int forks_are_watched = pthread_atfork(nullptr, nullptr, [] {
  if (contexts) sticky_error = cudaErrorInitializationError;
});

}  // namespace

#define OK return sticky_error
#define UNLESS_BROKEN if (sticky_error) OK
extern "C" {

long softgpu_contexts() { return contexts; }
long softgpu_host_waits() { return host_waits; }
void softgpu_occupy(cudaStream_t stream, long microseconds) {
  Stream* own = resolve(stream);
  own->push([=] { timed(own->occupied, [=] { usleep(microseconds); }); });
}
void softgpu_stream_times(cudaStream_t stream, long* times) {
  Stream* own = resolve(stream);
  times[0] = own->busy, times[1] = own->computing, times[2] = own->occupied;
}

// Returns whether it could wait, which it cannot in a capture.
bool softgpu_drain_with_lock(cudaStream_t handle, bool is_counted) {
  Stream* stream = resolve(handle);
  if (capture.includes(stream)) return capture.refuse(), false;
  std::lock_guard lock(devices[stream->device].context_lock);
  return host_waits += is_counted, stream->drain(), true;
}
void softgpu_load_kernel() {
  std::lock_guard lock(use_current().context_lock);
  drain_device();
}

// Overwrites the start of a function with a jump, for a runtime that is linked in and cannot be preloaded over.
void softgpu_redirect(char* function, void* target) {
  unsigned char jump[14] = {0xff, 0x25};  // x86-64: jump to the address that follows
  memcpy(jump + 6, &target, 8);
  char* page = function - reinterpret_cast<uintptr_t>(function) % 4096;
  if (mprotect(page, 2 * 4096, PROT_READ | PROT_WRITE | PROT_EXEC)) abort();
  memcpy(function, jump, sizeof jump);
}

void softgpu_use_only(long device) { only_device = device; }
void softgpu_break_context() { sticky_error = cudaErrorAssert; }
void softgpu_device_assert(cudaStream_t stream) { resolve(stream)->push(softgpu_break_context); }

int cuInit(unsigned) { return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0, *active = contexts >> device & 1;
  return 0;
}
int cuCtxGetCurrent(void** context) {
  *context = contexts >> current & 1 ? &devices[current] : nullptr;
  return 0;
}

// torch asks for these when it runs out of memory. Each one that it gets says "not supported".
#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = reinterpret_cast<void*>(+[] { return 801; }), *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
#endif

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = !visible ? installed_devices() : *visible != 0;
  for (; visible && *visible; visible++) *count += *visible == ',';
  return *count ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) { *device = current; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  int count;
  cudaGetDeviceCount(&count);
  if (device < 0 || device >= count) return cudaErrorInvalidDevice;
  current = device;
  if (CUDART_VERSION >= 12000) use_current();  // earlier versions open the context at its first use
  return sticky_error == cudaErrorAssert ? cudaSuccess : sticky_error.load();
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, kDeviceName);
  properties->major = 8, properties->minor = 6, properties->warpSize = 32;
  properties->multiProcessorCount = 1, properties->maxThreadsPerBlock = 1024;
  properties->totalGlobalMem = capacity(), properties->pciBusID = properties->uuid.bytes[0] = device + 1;
  OK;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { *value = 0; OK; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { *can = 0; OK; }
cudaError_t cudaDriverGetVersion(int* version) { *version = CUDART_VERSION; OK; }
cudaError_t cudaRuntimeGetVersion(int* version) { *version = CUDART_VERSION; OK; }
cudaError_t cudaGetLastError() { return sticky_error ? sticky_error.load() : std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { OK; }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  fputs("softgpu: a compiled CUDA kernel was launched, and cannot run\n", stderr);
  abort();
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  UNLESS_BROKEN;
  await_current();
  if (allocated + static_cast<long>(size) > capacity()) return cudaErrorMemoryAllocation;
  allocated += size + 1;
  return allocate(pointer, size, current);
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  UNLESS_BROKEN;
  if (forbids_unsafe_calls()) return capture.refuse();
  await_current();
  return allocate(pointer, size, -1);
}
cudaError_t cudaDeviceSynchronize() {
  UNLESS_BROKEN;
  if (capture.is_on) return capture.refuse();
  host_waits++, drain_device();
  OK;
}
cudaError_t cudaFree(void* pointer) {
  if (!pointer) { use_current(); OK; }
  if (!sticky_error) {
    std::lock_guard held(use_current().context_lock);
    cudaDeviceSynchronize();  // as the real one does
  }
  Lock lock(blocks_mutex);
  auto block = blocks.extract(static_cast<char*>(pointer)).mapped();
  if (block.device >= 0) allocated -= block.size;
  free(pointer);
  OK;
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaMemGetInfo(size_t* left, size_t* total) {
  *total = capacity(), *left = *total - allocated;
  OK;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Block block;
  *attributes = {};
  if (!find_block(pointer, &block)) OK;
  attributes->type = block.device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = std::max(block.device, 0);
  OK;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  UNLESS_BROKEN;
  Block block;
  bool is_pageable = !find_block(to, &block) || !find_block(from, &block);
  resolve(stream)->push([=] { memmove(to, from, size); });
  if (is_pageable && !softgpu_drain_with_lock(stream, false)) return cudaErrorStreamCaptureUnsupported;
  OK;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  resolve(stream)->push([=] { memset(to, value, size); });
  OK;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0, *greatest = -3; OK; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { *priority = 0; OK; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  Lock lock(await_current().mutex);
  *stream = reinterpret_cast<cudaStream_t>(devices[current].streams.emplace_back(new Stream(current)));
  OK;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { OK; }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  UNLESS_BROKEN;
  if (capture.includes(resolve(stream))) return capture.refuse();
  if (resolve(stream)->finished != resolve(stream)->submitted) return cudaErrorNotReady;
  OK;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  UNLESS_BROKEN;
  if (capture.includes(resolve(stream))) return capture.refuse();
  host_waits++, resolve(stream)->drain();
  OK;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t run, void* data) {
  Stream* own = resolve(stream);
  own->push([=] { timed(own->computing, [=] { run(data); }); });
  OK;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  await_current();
  *event = reinterpret_cast<cudaEvent_t>(new Event{(flags & cudaEventBlockingSync) != 0});
  OK;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { delete &resolve(event); OK; }
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  auto event = reinterpret_cast<Event*>(handle);
  event->stream = resolve(stream), event->ticket = event->stream->submitted;
  event->is_captured = capture.includes(event->stream);
  OK;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  UNLESS_BROKEN;
  if (resolve(event).is_captured) return capture.refuse();
  if (!resolve(event).done()) return cudaErrorNotReady;
  OK;
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  UNLESS_BROKEN;
  Event event = resolve(handle);
  if (event.is_captured) return capture.refuse();
  host_waits++;
  if (event.blocking && event.stream) event.stream->sleep_until(event.ticket);
  spin([&] { return event.done(); });
  OK;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { *milliseconds = 0; OK; }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  Event event = resolve(handle);
  if (event.is_captured && capture.is_on) capture.add(resolve(stream));
  if (!event.is_captured && !event.done()) resolve(stream)->push([=] { event.stream->sleep_until(event.ticket); });
  OK;
}

#include "graphs.inc"

}  // extern "C"
#undef OK
#undef UNLESS_BROKEN

#include "nccl.inc"
