// The pool's statistics in PyTorch's types.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "support.h"

namespace vramscope {

inline c10::CachingAllocator::Stat convert(const Stat& stat) {
  return {.current = stat.current, .peak = stat.peak, .allocated = stat.allocated,
          .freed = stat.freed};
}

inline c10::CachingAllocator::StatArray convert(const BySize& stats) {
  return {convert(stats.all), convert(stats.small), convert(stats.large)};
}

inline c10::CachingDeviceAllocator::DeviceStats device_stats(int32_t device) {
  c10::CachingDeviceAllocator::DeviceStats theirs;
  EachPool each_pool = []([[maybe_unused]] void* context, [[maybe_unused]] PoolId pool,
                          [[maybe_unused]] const BySize* reserved) noexcept {
#if HAS_PRIVATE_POOL_STATS
    auto& by_pool = static_cast<decltype(theirs)*>(context)->reserved_bytes_by_private_pools;
    by_pool[{pool._0, pool._1}] = convert(*reserved);
#endif
  };
  Stats ours{};
  uint64_t max_split_size = 0;
  call(vramscope_private_stats, device, &ours, &max_split_size, each_pool, &theirs);
  theirs.allocation = convert(ours.allocation);
  theirs.segment = convert(ours.segment);
  theirs.active = convert(ours.active);
  theirs.inactive_split = convert(ours.inactive_split);
  theirs.allocated_bytes = convert(ours.allocated_bytes);
  theirs.reserved_bytes = convert(ours.reserved_bytes);
  theirs.active_bytes = convert(ours.active_bytes);
  theirs.inactive_split_bytes = convert(ours.inactive_split_bytes);
  theirs.requested_bytes = convert(ours.requested_bytes);
  theirs.oversize_allocations = convert(ours.oversize_allocations);
  theirs.oversize_segments = convert(ours.oversize_segments);
  theirs.num_alloc_retries = ours.num_alloc_retries;
  theirs.num_ooms = ours.num_ooms;
  theirs.num_sync_all_streams = ours.num_sync_all_streams;
  theirs.num_device_alloc = ours.num_device_alloc;
  theirs.num_device_free = ours.num_device_free;
#if HAS_OOM_REJECTION
  theirs.num_oom_rejections = ours.num_oom_rejections;
#endif
  theirs.max_split_size = static_cast<int64_t>(max_split_size);
  return theirs;
}

}  // namespace vramscope
