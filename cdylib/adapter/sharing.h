// Sharing memory with other processes (CUDA IPC) and with peer devices.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "pools.h"

namespace vramscope {

class Sharing : public Pools {
 public:
  native::ShareableHandle shareIpcHandle(void* address) override {
    native::ShareableHandle shared{};
    auto take = [](void* to, const char* bytes, size_t length) noexcept {
      static_cast<std::string*>(to)->assign(bytes, length);
    };
    call(vramscope_private_export, address, &shared.offset, +take, &shared.handle);
    return shared;
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    void* address = nullptr;
    call(vramscope_private_open_import, c10::cuda::current_device(), handle.data(), handle.size(), &address);
    // A deleter cannot throw. The library tries twice to close, and both tries fail only in a dead
    // context, whose next call reports the error.
    return {address, [handle](void*) {
              Message message;
              vramscope_private_close_import(handle.data(), handle.size(), &message);
            }};
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    c10::cuda::CUDAGuard guard(device);
    cudaError_t status = cudaDeviceEnablePeerAccess(owner, 0);
    if (status == cudaErrorPeerAccessAlreadyEnabled) (void)cudaGetLastError();
    else C10_CUDA_CHECK(status);
    call(vramscope_private_add_peer, owner, device);
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool are_peers) override {
    // Between devices that are not peers, only this form reaches mapped memory.
    if (!are_peers && to_device != from_device &&
        (vramscope_private_has_pages(to_device) || vramscope_private_has_pages(from_device))) {
      return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice));
  }
};

}  // namespace vramscope
