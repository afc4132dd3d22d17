// Private pools: graph capture, graph trees and MemPool.
#pragma once

#include "blocks.h"

namespace vramscope {

using StreamFilter = std::function<bool(cudaStream_t)>;
using PoolAllocator = std::shared_ptr<native::CUDAAllocator>;

inline Filter convert(StreamFilter filter) {
  auto accepts = [](void* closure, void* stream) noexcept -> int32_t {
    try {
      return (*static_cast<StreamFilter*>(closure))(static_cast<cudaStream_t>(stream));
    } catch (...) {
      return -1;
    }
  };
  return {own(std::move(filter)), accepts};
}

inline OwnAllocator convert(PoolAllocator allocator) {
  auto allocate = [](void* from, uint64_t size, void** address) noexcept {
    return failure_of([&] {
      // It may be asked during a capture, which forbids cudaMalloc in any other mode.
      c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      try {
        *address = (*static_cast<PoolAllocator*>(from))->raw_alloc(size);
      } catch (const c10::OutOfMemoryError&) {
        *address = nullptr;
      }
      // Clears CUDA's error, or the failed allocation would be blamed on the next kernel.
      if (!*address) (void)cudaGetLastError();
    });
  };
  auto release = [](void* to, void* address) noexcept {
    return failure_of([&] { (*static_cast<PoolAllocator*>(to))->raw_delete(address); });
  };
  return {own(std::move(allocator)), allocate, release};
}

inline void append(void* list, void* address) noexcept {
  static_cast<std::vector<void*>*>(list)->push_back(address);
}

struct PoolState final : native::AllocatorState {
  PoolState(DeviceIndex device, MempoolId pool) {
    call(vramscope_private_checkpoint, device, convert(pool), &saved);
  }
  PoolState(const PoolState&) = delete;
  ~PoolState() override { vramscope_private_checkpoint_drop(saved); }
  std::vector<void*> live_blocks() const {
    std::vector<void*> addresses;
    vramscope_private_checkpoint_blocks(saved, append, &addresses);
    return addresses;
  }

  Checkpoint* saved = nullptr;
};

class Pools : public History {
 public:
  void beginAllocateToPool(DeviceIndex device, MempoolId pool, StreamFilter filter) override {
    call(vramscope_private_begin_capture, device, convert(pool), convert(std::move(filter)));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId pool) override {
    call(vramscope_private_end_capture, device, convert(pool));
  }
#if HAS_CAPTURE_MARKS
  void markCaptureBegin(DeviceIndex device) override {
    call(vramscope_private_mark_capture, device, true);
  }
  void markCaptureEnd(DeviceIndex device) override {
    call(vramscope_private_mark_capture, device, false);
  }
#endif
#if HAS_CAPTURE_QUERY
  bool isCaptureContext(DeviceIndex device) override {
    return vramscope_private_has_marked_capture(device) && CUDAAllocator::isCaptureContext(device);
  }
#endif

  void createOrIncrefPool(DeviceIndex device, MempoolId pool,
                          SINCE_2_11_OR(PoolAllocator, CUDAAllocator*) allocator) override {
    if (!allocator) return call(vramscope_private_retain_pool, device, convert(pool));
    PoolAllocator held = SINCE_2_11_OR(allocator, PoolAllocator(PoolAllocator(), allocator));
    call(vramscope_private_retain_supplied_pool, device, convert(pool), convert(held));
  }
  void releasePool(DeviceIndex device, MempoolId pool) override {
    call(vramscope_private_release_pool, device, convert(pool));
  }
  int getPoolUseCount(DeviceIndex device, MempoolId pool) override {
    uint32_t users = 0;
    call(vramscope_private_pool_users, device, convert(pool), &users);
    return static_cast<int>(users);
  }
  void setUseOnOOM(DeviceIndex device, MempoolId pool SINCE_2_11(bool on)) override {
    call(vramscope_private_lend_when_full, device, convert(pool), SINCE_2_11_OR(on, true), HAS_EARLY_BORROWING);
  }
#if HAS_UNSPLIT_POOLS
  void setNoSplit(DeviceIndex device, MempoolId pool) override {
    call(vramscope_private_never_split, device, convert(pool));
  }
#endif

  std::shared_ptr<native::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId pool) override {
    return std::make_shared<PoolState>(device, pool);
  }
  native::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                 std::shared_ptr<native::AllocatorState> any) override {
    auto* state = dynamic_cast<PoolState*>(any.get());
    TORCH_CHECK(state, "the checkpoint is not vramscope's");
    Gathered gathered(RecordContext::STATE);
    native::CheckpointDelta delta;
    call(vramscope_private_restore, device, state->saved, append, &delta.ptrs_freed);
    for (void* address : state->live_blocks()) delta.dataptrs_allocd.push_back(data_of(address, device));
    return delta;
  }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId pool,
                                const std::unordered_set<void*>& expected) override {
    auto live = PoolState(device, pool).live_blocks();
    return expected == std::unordered_set<void*>(live.begin(), live.end());
  }
};

}  // namespace vramscope
