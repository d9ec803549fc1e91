// NCCL at its least forgiving. Calls return at once and pair by order alone. Calls that differ,
// or whose peer has died, wait for good without an error. A device runs its collectives one at
// a time in launch order, whichever communicator they belong to.

constexpr size_t kChunk = 1 << 18;

// A collective that is launched on a cut link never ends. NCCL notices only some such faults.
std::atomic<bool> link_is_cut{false}, cut_is_noticed{false};

// As between two cards whose driver wrongly offers peer-to-peer.
bool uses_broken_p2p() { return setting("SOFTGPU_BROKEN_P2P", 0) && setting("NCCL_P2P_DISABLE", 0) != 1; }

struct Mailbox {
  std::atomic<bool> full;
  char data[kChunk];
};

struct Seat {
  std::atomic<uint64_t> arrivals, signature;
  std::atomic<int> pid;
  std::atomic<bool> has_left;
  alignas(64) char data[kChunk];
  Mailbox from[kMostDevices];
};

using Fill = std::function<void(char*, size_t, size_t)>;  // (seat's data, offset, bytes)
using Take = std::function<void(size_t, size_t)>;         // (offset, bytes)

struct ncclComm {
  std::string name;
  int rank, size, device, splits = 0;
  Seat* seats;
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};

  ncclComm(std::string name_, int rank_, int size_) : name(name_), rank(rank_), size(size_), device(current) {
    int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
    if (file < 0 || ftruncate(file, sizeof(Seat) * size)) abort();
    seats = static_cast<Seat*>(mmap(nullptr, sizeof(Seat) * size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    seats[rank].pid = getpid();
    meet();
    shm_unlink(name.c_str());
  }
  void meet() {
    uint64_t mine = ++seats[rank].arrivals;
    for (int peer = 0; peer < size; peer++) spin([&] { return aborted || seats[peer].arrivals >= mine; });
  }
  void exchange(uint64_t signature, size_t bytes, const Fill& fill, const Take& take) {
    static const char* link = getenv("SOFTGPU_LINK_MB_S");
    size_t offset = 0;
    do {
      size_t part = std::min(kChunk, bytes - offset);
      seats[rank].signature = signature * 1000003 + bytes;
      fill(seats[rank].data, offset, part);
      meet();
      for (int peer = 0; peer < size; peer++)
        if (seats[peer].signature != seats[rank].signature) spin([&] { return aborted.load(); });
      if (aborted) return;
      take(offset, part);
      if (link) usleep(part / atof(link));
      meet();
    } while ((offset += kChunk) < bytes);
  }
};

namespace {

size_t width(ncclDataType_t type) {
  static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[type];
}

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) { uint32_t all; memcpy(&all, &value, 4); bits = (all + 0x7fff + (all >> 16 & 1)) >> 16; }
  operator float() const { uint32_t all = bits << 16; float value; memcpy(&value, &all, 4); return value; }
};

template <class T>
void combine(ncclComm* comm, char* to, size_t bytes, ncclRedOp_t op) {
  for (size_t i = 0; i < bytes / sizeof(T); i++) {
    T total = reinterpret_cast<T*>(comm->seats[0].data)[i];
    for (int peer = 1; peer < comm->size; peer++) {
      T x = reinterpret_cast<T*>(comm->seats[peer].data)[i];
      total = op == ncclProd ? T(total * x) : op == ncclMax ? std::max(total, x)
            : op == ncclMin ? std::min(total, x) : T(total + x);
    }
    reinterpret_cast<T*>(to)[i] = op == ncclAvg ? T(total / comm->size) : total;
  }
}

void reduce_into(ncclComm* comm, char* to, size_t bytes, ncclDataType_t type, ncclRedOp_t op) {
  static const decltype(&combine<float>) by_type[] = {
      combine<int8_t>,   combine<uint8_t>,  combine<int32_t>, combine<uint32_t>, combine<int64_t>,
      combine<uint64_t>, combine<_Float16>, combine<float>,   combine<double>,   combine<BFloat16>};
  by_type[type](comm, to, bytes, op);
}

Fill from(const void* source) {
  return [=](char* seat, size_t at, size_t bytes) { memcpy(seat, static_cast<const char*>(source) + at, bytes); };
}

ncclResult_t launch(ncclComm* comm, cudaStream_t stream, std::function<void()> run) {
  if (comm->aborted) return ncclInvalidUsage;
  if (capture.includes(resolve(stream))) return capture.push(run), ncclSuccess;
  Device* device = &devices[comm->device];
  uint64_t turn = device->collectives_launched++;
  bool is_cut = comm->size > 1 && (link_is_cut || uses_broken_p2p());
  resolve(stream)->push([=] {
    spin([&] { return device->collectives_finished == turn; });
    if (is_cut && cut_is_noticed) comm->error = ncclRemoteError;
    // After an abort the stream goes on, with whatever the buffers hold.
    is_cut ? spin([&] { return comm->aborted.load(); }) : run();
    device->collectives_finished++;
  });
  return ncclSuccess;
}

// The sends and receives of one group make progress together.
struct Transfers {
  ncclComm* comm;
  cudaStream_t stream;
  std::vector<std::function<void()>> each;
};
thread_local Transfers transfers;
thread_local int group_depth = 0;

ncclResult_t launch_transfers() {
  if (group_depth || transfers.each.empty()) return ncclSuccess;
  return launch(transfers.comm, transfers.stream, [each = std::exchange(transfers.each, {})] {
    for (auto& thread : std::vector<std::thread>(each.begin(), each.end())) thread.join();
  });
}

ncclResult_t transfer(ncclComm* comm, cudaStream_t stream, Mailbox* box, bool sends, char* buffer, size_t bytes) {
  transfers.comm = comm, transfers.stream = stream;
  transfers.each.push_back([=] {
    for (size_t at = 0; at < bytes; at += kChunk) {
      spin([&] { return comm->aborted || box->full != sends; });
      if (comm->aborted) return;
      memcpy(sends ? box->data : buffer + at, sends ? buffer + at : box->data, std::min(kChunk, bytes - at));
      box->full = sends;
    }
    if (sends) spin([&] { return comm->aborted || !box->full; });
  });
  return launch_transfers();
}

}  // namespace

#define OK return ncclSuccess
extern "C" {

void softgpu_cut_link(long is_noticed) { cut_is_noticed = is_noticed, link_is_cut = true; }

const char* ncclGetLastError(ncclComm_t) { return cut_is_noticed ? "socketProgress: Connection closed by remote peer" : ""; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "/softgpu-%d-%x", getpid(), std::random_device()());
  OK;
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm(id.internal, rank, size);
  OK;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* on) {  // for DataParallel
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < size; rank++)
    ranks.emplace_back([=] { current = on[rank], ncclCommInitRank(comms + rank, size, id, rank); });
  for (auto& rank : ranks) rank.join();
  OK;
}
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  int own[] = {color, key}, rank = 0, size = 0;
  parent->exchange(9, sizeof own, from(own), [&](size_t, size_t) {
    for (int peer = 0; peer < parent->size; peer++) {
      auto its = reinterpret_cast<int*>(parent->seats[peer].data);
      size += its[0] == color;
      rank += its[0] == color && (its[1] < key || (its[1] == key && peer < parent->rank));
    }
  });
  auto name = parent->name + "-" + std::to_string(parent->splits++) + "-" + std::to_string(color);
  *comm = color < 0 ? nullptr : new ncclComm(name, rank, size);
  OK;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->seats[comm->rank].has_left = comm->aborted = true;
  OK;
}
ncclResult_t ncclCommFinalize(ncclComm_t) { OK; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Device& device = devices[comm->device];
  spin([&] { return device.collectives_finished == device.collectives_launched; });
  comm->seats[comm->rank].has_left = true;
  for (Seat* seat = comm->seats; seat < comm->seats + comm->size; seat++)
    spin([&] { return seat->has_left || seat->pid == getpid() || kill(seat->pid, 0); });
  OK;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) { *error = comm->error; OK; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { *size = comm->size; OK; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { *rank = comm->rank; OK; }
ncclResult_t ncclGroupStart() { group_depth++; OK; }
ncclResult_t ncclGroupEnd() { group_depth--; return launch_transfers(); }
ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return transfer(comm, stream, &comm->seats[peer].from[comm->rank], true, (char*)in, count * width(type));
}
ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return transfer(comm, stream, &comm->seats[comm->rank].from[peer], false, (char*)out, count * width(type));
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  for (size_t peer = 0, each = count * width(type); peer < comm->size; peer++) {
    ncclSend(static_cast<const char*>(in) + peer * each, count, type, peer, comm, stream);
    ncclRecv(static_cast<char*>(out) + peer * each, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, [=] {
    comm->exchange(100 + root, count * width(type), from(in), [&](size_t at, size_t bytes) {
      if (root < 0 || root == comm->rank) reduce_into(comm, static_cast<char*>(out) + at, bytes, type, op);
    });
  });
}
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return ncclReduce(in, out, count, type, op, -1, comm, stream);
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  if (root < 0 || root >= comm->size) return ncclInvalidArgument;
  return launch(comm, stream, [=] {
    Fill fill = root == comm->rank ? from(in) : [](char*, size_t, size_t) {};
    comm->exchange(200 + root, count * width(type), fill, [&](size_t at, size_t bytes) {
      memcpy(static_cast<char*>(out) + at, comm->seats[root].data, bytes);
    });
  });
}
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}
ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return launch(comm, stream, [=] {
    size_t each = count * width(type);
    comm->exchange(1, each, from(in), [&](size_t at, size_t bytes) {
      for (int peer = 0; peer < comm->size; peer++)
        memcpy(static_cast<char*>(out) + peer * each + at, comm->seats[peer].data, bytes);
    });
  });
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, [=] {
    size_t each = count * width(type);
    for (int owner = 0; owner < comm->size; owner++)
      comm->exchange(2, each, from(static_cast<const char*>(in) + owner * each), [&](size_t at, size_t bytes) {
        if (owner == comm->rank) reduce_into(comm, static_cast<char*>(out) + at, bytes, type, op);
      });
  });
}

}  // extern "C"
