// Enough of NVML for torch to count the devices without starting CUDA, and for nvidia-ml-py to list them.
// A device's handle is its index plus one.
#include <cstdio>

#include "devices.h"

extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = installed_devices(), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) { return *handle = index + 1, 0; }
int nvmlDeviceGetName(long, char* name, unsigned size) { return snprintf(name, size, "%s", kDeviceName), 0; }
int nvmlDeviceGetUUID(long handle, char* uuid, unsigned size) { return snprintf(uuid, size, "GPU-%08lx", handle), 0; }
int nvmlDeviceGetCudaComputeCapability(long, int* major, int* minor) { return *major = 8, *minor = 6, 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, long* handle) { return *handle = 1, 0; }
int nvmlDeviceGetComputeRunningProcesses(long, unsigned* count, void*) { return *count = 0, 0; }

// torch requires these to exist. 3 is "not supported".
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 3; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 3; }
int nvmlSystemGetCudaDriverVersion_v2() { return 3; }

}  // extern "C"
