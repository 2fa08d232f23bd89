// Stands in for DeepStream's header where that is not installed. It has only what a parser uses.
#pragma once

#include <string>
#include <vector>

struct NvDsInferLayerInfo {
    struct {
        unsigned numElements;
    } inferDims;
    const char* layerName;
    void* buffer;
};
struct NvDsInferNetworkInfo {
    unsigned width, height, channels;
};
struct NvDsInferParseDetectionParams {
    unsigned numClassesConfigured;
    std::vector<float> perClassPreclusterThreshold;
};
struct NvDsInferObjectDetectionInfo {
    unsigned classId;
    float left, top, width, height, detectionConfidence;
};
struct NvDsInferAttribute {
    unsigned attributeIndex, attributeValue;
    float attributeConfidence;
    char* attributeLabel;
};

using NvDsInferParseCustomFunc = bool (*)(const std::vector<NvDsInferLayerInfo>&, const NvDsInferNetworkInfo&,
                                          const NvDsInferParseDetectionParams&,
                                          std::vector<NvDsInferObjectDetectionInfo>&);
using NvDsInferClassiferParseCustomFunc = bool (*)(const std::vector<NvDsInferLayerInfo>&, const NvDsInferNetworkInfo&,
                                                   float, std::vector<NvDsInferAttribute>&, std::string&);
