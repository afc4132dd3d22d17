// Preloaded, this counts the successful calls by which PyTorch's allocator makes, releases, maps,
// unmaps or grants access to memory. `Counted`, in src/driver/counted.rs, does the same for
// vramscope's.
#include <dlfcn.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

std::atomic<uint64_t> calls;

int count(int status) {
  calls += status == 0;
  return status;
}

// The definition that this library hides. CUDA's runtime need not be in the global scope.
template <typename Function>
Function* hidden(Function*, const char* name) {
  void* found = dlsym(RTLD_NEXT, name);
  if (!found) found = dlsym(dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD), name);
  return reinterpret_cast<Function*>(found);
}

// If `name` is `wanted`, puts a counting function in the place of `*entry`. `Id` tells apart
// functions of one type.
template <int Id, typename... Arguments>
void wrap(const char* name, const char* wanted, void** entry) {
  static int (*real)(Arguments...);
  if (std::strcmp(name, wanted) != 0) return;
  real = reinterpret_cast<decltype(real)>(*entry);
  *entry = reinterpret_cast<void*>(+[](Arguments... arguments) { return count(real(arguments...)); });
}

// PyTorch asks the runtime for the driver's virtual memory functions by name.
int wrap_entry(int status, const char* name, void** entry) {
  using Word = unsigned long long;
  if (status != 0 || !*entry) return status;
  wrap<0, Word*, size_t, const void*, Word>(name, "cuMemCreate", entry);
  wrap<1, Word>(name, "cuMemRelease", entry);
  wrap<2, Word, size_t, size_t, Word, Word>(name, "cuMemMap", entry);
  wrap<3, Word, size_t>(name, "cuMemUnmap", entry);
  wrap<4, Word, size_t, const void*, size_t>(name, "cuMemSetAccess", entry);
  return status;
}

}  // namespace

EXPORT uint64_t vramscope_counted_calls() { return calls; }

EXPORT int cudaMalloc(void** address, size_t size) {
  static auto* real = hidden(cudaMalloc, __func__);
  return count(real(address, size));
}

// With no address, it only starts CUDA.
EXPORT int cudaFree(void* address) {
  static auto* real = hidden(cudaFree, __func__);
  return address ? count(real(address)) : real(address);
}

EXPORT int cudaGetDriverEntryPoint(const char* name, void** entry, unsigned long long flags, void* outcome) {
  static auto* real = hidden(cudaGetDriverEntryPoint, __func__);
  return wrap_entry(real(name, entry, flags, outcome), name, entry);
}

EXPORT int cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned version,
                                            unsigned long long flags, void* outcome) {
  static auto* real = hidden(cudaGetDriverEntryPointByVersion, __func__);
  return wrap_entry(real(name, entry, version, flags, outcome), name, entry);
}
