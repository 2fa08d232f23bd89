// A double of libnvinfer behind TensorRT's real headers. native.py makes unused.hpp, which has the other methods.
#include <NvInferPlugin.h>
#include <NvInferRuntime.h>

#include <cstdlib>

#include "recording.hpp"
#include "unused.hpp"

using namespace nvinfer1;

namespace {

struct Live {
    Live() { count("live", 1); }
    ~Live() { count("live", -1); }
};

Dims dims_of(const std::vector<std::int64_t>& sizes) {
    Dims dims{};
    for (const std::int64_t size : sizes) dims.d[dims.nbDims++] = size;
    return dims;
}

std::size_t index_of(const Recording& recording, const char* name) {
    std::size_t index = 0;
    while (index < recording.tensors.size() && recording.tensors[index].name != name) ++index;
    return index;
}

struct Context : IExecutionContext, Live {
    struct Inner : apiv::UnusedVExecutionContext {
        const Recording* recording;
        int core;
        std::vector<void*> memory;

        Dims getTensorStrides(const char* name) const noexcept override {
            return dims_of(recording->tensors[index_of(*recording, name)].strides);
        }
        bool setTensorAddress(const char* name, void* address) noexcept override {
            return memory[index_of(*recording, name)] = address;
        }
        bool enqueueV3(cudaStream_t stream) noexcept override {
            count(core < 0 ? "gpu" : core ? "core 1" : "core 0", 1);
            return ::enqueue(stream, [this] { return recording->replay(memory); }), true;
        }
    } inner;

    Context(const Recording& recording, int core) {
        inner.recording = &recording, inner.core = core, inner.memory.resize(recording.tensors.size());
        mImpl = &inner;
    }
};

struct Engine : ICudaEngine, Live {
    struct Inner : apiv::UnusedVCudaEngine {
        Inner(const Recording& own, int chosen) : recording(own), core(chosen) {}
        Recording recording;
        int core;

        const RecordedTensor& at(const char* name) const { return recording.tensors.at(index_of(recording, name)); }
#if NV_TENSORRT_MAJOR >= 10
        IExecutionContext* createExecutionContext(ExecutionContextAllocationStrategy) noexcept override {
#else
        IExecutionContext* createExecutionContext() noexcept override {
#endif
            return new Context(recording, core);
        }
        int getNbIOTensors() const noexcept override { return recording.tensors.size(); }
        TensorIOMode getTensorIOMode(const char* name) const noexcept override {
            if (index_of(recording, name) == recording.tensors.size()) return TensorIOMode::kNONE;
            return at(name).is_input ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
        }
        Dims getTensorShape(const char* name) const noexcept override { return dims_of(at(name).shape); }
        TensorLocation getTensorLocation(const char*) const noexcept override { return TensorLocation::kDEVICE; }
        int getTensorVectorizedDim(const char* name) const noexcept override { return at(name).vector_axis; }
        int getTensorComponentsPerElement(const char* name) const noexcept override { return at(name).vector; }
        DataType getTensorDataType(const char* name) const noexcept override {
            const std::string& dtype = at(name).dtype;
            return dtype == "float32" ? DataType::kFLOAT : dtype == "float16" ? DataType::kHALF
                 : dtype == "int8" ? DataType::kINT8 : dtype == "uint8" ? DataType::kUINT8 : DataType::kINT32;
        }
        TensorFormat getTensorFormat(const char* name) const noexcept override {
            const std::string& word = at(name).format;
            return word == "chw16" ? TensorFormat::kCHW16 : word == "chw32" ? TensorFormat::kCHW32
                 : word == "dla_linear" ? TensorFormat::kDLA_LINEAR
                 : word == "dla_hwc4" ? TensorFormat::kDLA_HWC4 : TensorFormat::kLINEAR;
        }
    } inner;

    Engine(const Recording& recording, int core) : inner(recording, core) { mImpl = &inner; }
};

struct Runtime : IRuntime, Live {
    struct Inner : apiv::UnusedVRuntime {
        int core = -1;

        void setDLACore(int chosen) noexcept override { core = chosen; }
        int getNbDLACores() const noexcept override { return dla_cores(); }
#if NV_TENSORRT_MAJOR >= 10
        ICudaEngine* deserializeCudaEngine(const void* content, std::size_t size) noexcept override {
#else
        ICudaEngine* deserializeCudaEngine(const void* content, std::size_t size, IPluginFactory*) noexcept override {
#endif
            const Recording recording(content, size);
            return recording.tensors.empty() ? nullptr : new Engine(recording, core);
        }
    } inner;

    Runtime() { mImpl = &inner; }
};

}  // namespace

extern "C" void* createInferRuntime_INTERNAL(void*, std::int32_t) noexcept { return static_cast<IRuntime*>(new Runtime); }
extern "C" bool initLibNvInferPlugins(void*, const char*) { return true; }
