// A double of libcuda, libcudart and libcudla. It is strict where a board would be silently wrong: fresh memory holds
// garbage, nothing happens before a stream is waited for, and the DLA takes only registered pointers.
#include <cuda_runtime_api.h>
#include <cudla.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "recording.hpp"

struct cudlaDevHandle_t {
    std::uint64_t core;
    int modules = 0, registered = 0;
    cudlaStatus error = cudlaSuccess;
};
struct cudlaModule_t {
    cudlaDevHandle device;
    Recording recording;
};
struct CUstream_st {
    std::vector<std::function<bool()>> queue;
    bool polled = false;
};

namespace {

struct Counts : std::map<std::string, int> {
    ~Counts() {  // a C++ program's test reads this
        if (std::getenv("DOUBLE_REPORTS")) {
            for (const auto& each : *this) std::fprintf(stderr, "%s=%d\n", each.first.c_str(), each.second);
        }
    }
} counts;
std::mutex lock;
thread_local bool has_context = false;
constexpr std::uintptr_t kRegistered = 1ull << 62;
constexpr int kNoContext = 201, kNotReady = 600, kLaunchFailed = 719;

int allocate(void** address, std::size_t size) {
    *address = std::memset(std::aligned_alloc(256, (size + 255) / 256 * 256), 0xFF, size);
    return count("allocations", 1), count("live", 1), 0;
}
int release(void* address) { return std::free(address), count("live", -1), 0; }
int create(cudaStream_t* stream) { return *stream = new CUstream_st, count("live", 1), 0; }
int destroy(cudaStream_t stream) { return delete stream, count("live", -1), 0; }

int copy(void* to, const void* from, std::size_t size, cudaStream_t stream) {
    return enqueue(stream, [=] { return std::memcpy(to, from, size), true; }), 0;
}

int synchronize(cudaStream_t stream) {
    bool done = true;
    for (const auto& work : stream->queue) done &= work();
    stream->queue.clear(), stream->polled = false;
    return done ? 0 : kLaunchFailed;
}

template <typename... Arguments, typename Function>
void* pointer(Function function) {
    return reinterpret_cast<void*>(static_cast<int (*)(Arguments...)>(function));
}

}  // namespace

void enqueue(void* stream, std::function<bool()> work) { static_cast<cudaStream_t>(stream)->queue.push_back(work); }

void count(const char* what, int change) {
    const std::lock_guard<std::mutex> held(lock);
    counts[what] += change;
}

int dla_cores() { return std::getenv("DOUBLE_CORES") ? std::atoi(std::getenv("DOUBLE_CORES")) : 2; }

extern "C" {

int double_count(const char* what) {
    const std::lock_guard<std::mutex> held(lock);
    return counts[what];
}
int double_flush(cudaStream_t stream) { return synchronize(stream); }

int cuGetProcAddress_v2(const char* name, void** function, int, std::uint64_t, int*) {
    using Size = std::size_t;
    using Stream = cudaStream_t;
    static const std::map<std::string, void*> functions{
        {"cuInit", pointer<unsigned>([](unsigned) { return 0; })},
        {"cuDeviceGet", pointer<int*, int>([](int* device, int) { return *device = 0; })},
        {"cuDevicePrimaryCtxRetain", pointer<void**, int>([](void** own, int) { return *own = &lock, count("live", 1), 0; })},
        {"cuDevicePrimaryCtxRelease", pointer<int>([](int) { return count("live", -1), 0; })},
        {"cuCtxSetCurrent", pointer<void*>([](void* own) { return has_context = own == &lock, 0; })},
        {"cuStreamCreate", pointer<Stream*, unsigned>([](Stream* own, unsigned) { return has_context ? create(own) : kNoContext; })},
        {"cuStreamDestroy", pointer<Stream>(destroy)},
        {"cuStreamQuery", pointer<Stream>([](Stream own) { return own->polled ? 0 : (own->polled = true, kNotReady); })},
        {"cuStreamSynchronize", pointer<Stream>([](Stream own) { return has_context ? synchronize(own) : kNoContext; })},
        {"cuMemAlloc", pointer<void**, Size>(allocate)},
        {"cuMemAllocHost", pointer<void**, Size>(allocate)},
        {"cuMemFree", pointer<void*>(release)},
        {"cuMemFreeHost", pointer<void*>(release)},
        {"cuMemsetD8Async", pointer<void*, unsigned char, Size, Stream>([](void* to, unsigned char byte, Size size, Stream own) {
             return enqueue(own, [=] { return std::memset(to, byte, size), true; }), 0;
         })},
        {"cuMemcpyHtoDAsync", pointer<void*, const void*, Size, Stream>([](void* to, const void* from, Size size, Stream own) {
             return count("uploads", 1), copy(to, from, size, own);
         })},
        {"cuMemcpyDtoHAsync", pointer<void*, const void*, Size, Stream>([](void* to, const void* from, Size size, Stream own) {
             return count("downloads", 1), copy(to, from, size, own);
         })},
        {"cuMemcpyDtoDAsync", pointer<void*, const void*, Size, Stream>(copy)},
    };
    *function = functions.count(name) ? functions.at(name) : nullptr;
    return 0;
}

cudaError_t cudaMalloc(void** address, std::size_t size) { return cudaError_t(allocate(address, size)); }
cudaError_t cudaMallocHost(void** address, std::size_t size) { return cudaError_t(allocate(address, size)); }
cudaError_t cudaFree(void* address) { return cudaError_t(release(address)); }
cudaError_t cudaFreeHost(void* address) { return cudaError_t(release(address)); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaError_t(create(stream)); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaError_t(destroy(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaError_t(synchronize(stream)); }
const char* cudaGetErrorString(cudaError_t) { return "the inputs are those of no recorded frame"; }
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size, cudaMemcpyKind, cudaStream_t stream) {
    return cudaError_t(copy(to, from, size, stream));
}

cudlaStatus cudlaDeviceGetCount(std::uint64_t* const cores) {
    return (*cores = dla_cores()) ? cudlaSuccess : cudlaErrorOs;
}

cudlaStatus cudlaCreateDevice(std::uint64_t const core, cudlaDevHandle* const device, std::uint32_t const flags) {
    if (core >= std::uint64_t(dla_cores()) || flags != CUDLA_CUDA_DLA) return cudlaErrorInvalidParam;
    return *device = new cudlaDevHandle_t{core}, count("live", 1), cudlaSuccess;
}

cudlaStatus cudlaDestroyDevice(cudlaDevHandle const device) {
    if (device->modules || device->registered) return cudlaErrorInvalidParam;
    return delete device, count("live", -1), cudlaSuccess;
}

cudlaStatus cudlaModuleLoadFromMemory(cudlaDevHandle const device, const std::uint8_t* const content, size_t const size,
                                      cudlaModule* const module, std::uint32_t const) {
    const Recording recording(content, size);
    if (recording.tensors.empty()) return cudlaErrorUmd;
    return *module = new cudlaModule_t{device, recording}, ++device->modules, cudlaSuccess;
}

cudlaStatus cudlaModuleUnload(cudlaModule const module, std::uint32_t const) {
    return --module->device->modules, delete module, cudlaSuccess;
}

cudlaStatus cudlaModuleGetAttributes(cudlaModule const module, cudlaModuleAttributeType const kind,
                                     cudlaModuleAttribute* const attribute) {
    const bool of_inputs = kind == CUDLA_NUM_INPUT_TENSORS || kind == CUDLA_INPUT_TENSOR_DESCRIPTORS;
    const bool lists = kind == CUDLA_INPUT_TENSOR_DESCRIPTORS || kind == CUDLA_OUTPUT_TENSOR_DESCRIPTORS;
    std::uint32_t found = 0;
    for (const RecordedTensor& each : module->recording.tensors) {
        if (each.is_input != of_inputs) continue;
        if (lists) {
            cudlaModuleTensorDescriptor& own = attribute->inputTensorDesc[found] = {};
            each.name.copy(own.name, CUDLA_RUNTIME_TENSOR_DESC_NAME_MAX_LEN);
            own.size = each.size, own.n = each.shape[0], own.c = each.shape[1], own.h = each.shape[2], own.w = each.shape[3];
            own.dataType = each.dtype == "int8" ? CUDLA_DATA_TYPE_INT8 : CUDLA_DATA_TYPE_HALF;
        }
        ++found;
    }
    if (!lists) attribute->numInputTensors = found;
    return cudlaSuccess;
}

cudlaStatus cudlaMemRegister(cudlaDevHandle const device, const std::uint64_t* const address, size_t const,
                             std::uint64_t** const registered, std::uint32_t const) {
    *registered = reinterpret_cast<std::uint64_t*>(reinterpret_cast<std::uintptr_t>(address) | kRegistered);
    return ++device->registered, cudlaSuccess;
}

cudlaStatus cudlaMemUnregister(cudlaDevHandle const device, const std::uint64_t* const registered) {
    if (!(reinterpret_cast<std::uintptr_t>(registered) & kRegistered)) return cudlaErrorInvalidAddress;
    return --device->registered, cudlaSuccess;
}

cudlaStatus cudlaSubmitTask(cudlaDevHandle const device, const cudlaTask* const task, std::uint32_t const tasks,
                            void* const stream, std::uint32_t const) {
    const Recording& recording = task->moduleHandle->recording;
    std::vector<void*> memory;
    std::uint32_t inputs = 0, outputs = 0;
    for (const RecordedTensor& each : recording.tensors) {
        const void* given = each.is_input ? task->inputTensor[inputs++] : task->outputTensor[outputs++];
        if (!(reinterpret_cast<std::uintptr_t>(given) & kRegistered)) return cudlaErrorInvalidAddress;
        memory.push_back(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(given) & ~kRegistered));
    }
    if (tasks != 1 || inputs != task->numInputTensors || outputs != task->numOutputTensors || task->waitEvents ||
        task->signalEvents) {
        return cudlaErrorInvalidParam;
    }
    count(device->core ? "core 1" : "core 0", 1);
    enqueue(stream, [&recording, memory, device] {  // only cudlaGetLastError tells of the DLA's failure
        return device->error = recording.replay(memory) ? cudlaSuccess : cudlaErrorDlaErrDataMismatch, true;
    });
    return cudlaSuccess;
}

cudlaStatus cudlaGetLastError(cudlaDevHandle const device) { return device->error; }

}  // extern "C"
