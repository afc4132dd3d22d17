// PyTorch's CPU allocator interface, translated to vramscope's. It needs no CUDA.
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>

#include <atomic>

#include "shapes.h"
#include "support.h"

namespace vramscope {
namespace {

constexpr int32_t kHostDriver = -1;
c10::Allocator* previous = nullptr;
std::atomic<bool> standing_aside = false;

void free_block(void* address) {
  if (!address) return;
  c10::profiledCPUMemoryReporter().Delete(address);
  Outcome block{};
  Message message;
  Status status = vramscope_private_free(address, &block, &message);
  // Raw allocations carry no deleter, so those of the previous allocator arrive here too.
  if (status == Status::UnknownPointer) return previous->raw_deallocate(address);
  check(status, message);
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (standing_aside) return previous->allocate(size);
    Outcome block{};
    if (size > 0) {
      call(vramscope_private_allocate, 0, size, nullptr, nullptr, nullptr,
           c10::GradMode::is_enabled(), &block);
      c10::profiledCPUMemoryReporter().New(block.address, size);
    }
    return {block.address, block.address, free_block, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_block; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

VRAMSCOPE_EXPORT const char* vramscope_install() noexcept {
  return failure_of([] {
    call(vramscope_private_start, kHostDriver, HAS_SEGMENT_AGE_ORDER);
    previous = c10::GetCPUAllocator();
    // Never deleted: tensors are freed until the process is gone.
    c10::SetCPUAllocator(new Allocator, UINT8_MAX);
  });
}

// Leaves this process's further tensors to the previous allocator.
VRAMSCOPE_EXPORT void vramscope_stand_aside() noexcept { standing_aside = true; }

}  // namespace vramscope
