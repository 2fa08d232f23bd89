// Calls a parser as nvinfer does. Usage: deepstream LIBRARY FUNCTION WIDTH HEIGHT CLASSES [NAME SIZE FILE]...
#include <dlfcn.h>
#include <nvdsinfer_custom_impl.h>

#include <cstdio>
#include <cstdlib>

int main(int argc, char** argv) {
    void* parser = dlsym(dlopen(argv[1], RTLD_NOW), argv[2]);
    const NvDsInferNetworkInfo network{unsigned(std::atoi(argv[3])), unsigned(std::atoi(argv[4])), 3};
    std::vector<NvDsInferLayerInfo> layers;
    for (int at = argc - 3; at >= 6; at -= 3) {
        NvDsInferLayerInfo& layer = layers.emplace_back();
        layer.layerName = argv[at], layer.inferDims.numElements = std::atoi(argv[at + 1]);
        layer.buffer = std::calloc(layer.inferDims.numElements, 8);
        if (!std::fread(layer.buffer, 1, 8 * layer.inferDims.numElements, std::fopen(argv[at + 2], "rb"))) return 2;
    }
    if (std::string(argv[2]) == "ParseClasses") {
        std::vector<NvDsInferAttribute> found;
        std::string text;
        const bool parsed = reinterpret_cast<NvDsInferClassiferParseCustomFunc>(parser)(layers, network, 0.2, found, text);
        for (const auto& each : found) std::printf("%u %f %s", each.attributeValue, each.attributeConfidence, text.c_str());
        return !parsed;
    }
    NvDsInferParseDetectionParams parameters;
    parameters.numClassesConfigured = std::atoi(argv[5]);
    parameters.perClassPreclusterThreshold.assign(parameters.numClassesConfigured, 0.25);
    std::vector<NvDsInferObjectDetectionInfo> found;
    const bool parsed = reinterpret_cast<NvDsInferParseCustomFunc>(parser)(layers, network, parameters, found);
    for (const auto& each : found) {
        std::printf("%u %f %f %f %f %f\n", each.classId, each.detectionConfidence, each.left, each.top,
                    each.left + each.width, each.top + each.height);
    }
    return !parsed;
}
