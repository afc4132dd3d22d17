// Carries the stack that called backward() to the threads that run it, in thread-local state that
// PyTorch copies there.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <memory>
#include <string_view>

#include "support.h"

namespace vramscope {

#if HAS_NAMED_DEBUG_INFO
inline constexpr std::string_view kOriginName = "vramscope";
inline constexpr c10::DebugInfoKind kOriginKind{&kOriginName};
#else
// Any value that PyTorch does not use will do.
inline constexpr c10::DebugInfoKind kOriginKind{0x76};
#endif

// How many origins exist. While there are none, allocations skip the look at thread-local state.
inline std::atomic<int> origins = 0;

struct OriginInfo final : c10::DebugInfoBase {
  explicit OriginInfo(Origin* owned) : origin(owned, vramscope_private_origin_drop) { ++origins; }
  ~OriginInfo() override { --origins; }
  std::unique_ptr<Origin, void (*)(Origin*)> origin;
};

inline const Origin* current_origin() {
  if (origins.load(std::memory_order_relaxed) == 0) return nullptr;
  auto* info = static_cast<OriginInfo*>(c10::ThreadLocalDebugInfo::get(kOriginKind));
  return info ? info->origin.get() : nullptr;
}

VRAMSCOPE_EXPORT c10::DebugInfoGuard* vramscope_enter_backward() noexcept {
  auto info = std::make_shared<OriginInfo>(vramscope_private_origin_new(current_origin()));
  return new c10::DebugInfoGuard(kOriginKind, std::move(info));
}

VRAMSCOPE_EXPORT void vramscope_leave_backward(c10::DebugInfoGuard* guard) noexcept {
  delete guard;
}

}  // namespace vramscope
