// What a CPU build of torch lacks before a tensor may call itself a CUDA one. simulated_cuda.py does the rest.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

namespace {

const Device GPU(kCUDA, 0);

// One device with one stream, on which everything has always finished.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
    Device getDevice() const override { return GPU; }
    Device exchangeDevice(Device) const override { return GPU; }
    Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
    Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
    void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
    void block(void*, const Stream&) const override {}
    bool queryEvent(void*) const override { return true; }
};

struct Hooks : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return false; }
    at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
    at::Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};

const Guard guard;
const impl::DeviceGuardImplRegistrar guarded(kCUDA, &guard);
const Registerer<std::string, std::unique_ptr<at::CUDAHooksInterface>, at::CUDAHooksArgs> hooked(
    "CUDAHooks", at::CUDAHooksRegistry(), [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });

}  // namespace

extern "C" void relabel_storage(StorageImpl* storage, bool gpu) {
    storage->_mutable_data_ptr_no_checks().unsafe_set_device(gpu ? GPU : Device(kCPU));
}

// Change where a tensor says that it is. Its memory stays the host's.
extern "C" void relabel(TensorImpl* tensor, bool gpu) {
    relabel_storage(tensor->unsafe_storage().unsafeGetStorageImpl(), gpu);
    tensor->set_storage_keep_dtype(tensor->unsafe_storage());
    tensor->_change_backend_component_keys(gpu ? GPU : Device(kCPU));
}
