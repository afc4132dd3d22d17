// Reading a tensor's shape, for a thread that does not hold the GIL.
#pragma once

#include <c10/core/TensorImpl.h>

#include <algorithm>

#include "support.h"

namespace vramscope {

// Writes the size of an element and then up to `room` dimensions, and returns how many of those there
// are. A tensor whose shape only Python or a subclass can tell has none.
VRAMSCOPE_EXPORT size_t vramscope_shape_of(const c10::TensorImpl* tensor, uint64_t* item_size,
                                           uint64_t* dimensions, size_t room) noexcept {
  size_t count = 0;
  failure_of([&] {
    if (tensor->is_python_dispatch() || tensor->is_nested() || !tensor->has_storage()) return;
    if (tensor->has_symbolic_sizes_strides()) return;
    auto sizes = tensor->sizes();
    *item_size = tensor->itemsize();
    std::copy_n(sizes.begin(), std::min(room, sizes.size()), dimensions);
    count = std::min(room, sizes.size());
  });
  return count;
}

}  // namespace vramscope
