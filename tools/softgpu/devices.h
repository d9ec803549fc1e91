// What the runtime and NVML both say about the devices.
#include <cstdlib>

constexpr const char* kDeviceName = "Software GPU";

inline long setting(const char* name, long fallback) {
  const char* text = getenv(name);
  return text && *text ? atol(text) : fallback;
}

inline long installed_devices() { return setting("SOFTGPU_DEVICES", 4); }
