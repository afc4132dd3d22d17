/* Somebody's own allocator for CUDAPluggableAllocator, which passes requests on to vramscope. */
#include <vramscope.h>

void* shim_malloc(size_t size, int device, vramscope_stream stream) {
  return vramscope_malloc(size + 1, device, stream);
}

void shim_free(void* pointer, size_t size, int device, vramscope_stream stream) {
  vramscope_free(pointer, size, device, stream);
}
