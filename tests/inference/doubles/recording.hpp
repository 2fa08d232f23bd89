// A stand-in for an engine or a loadable: its tensors, and the packed bytes of a few frames. recording.py writes it.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

struct RecordedTensor {
    std::string name, dtype, format;
    bool is_input;
    std::size_t size;
    int vector_axis, vector;
    std::vector<std::int64_t> shape, strides;
};

struct Recording {
    std::vector<RecordedTensor> tensors;
    std::vector<std::vector<std::string>> frames;

    Recording(const void* content, std::size_t size) {
        std::istringstream text(std::string(static_cast<const char*>(content), size));
        std::size_t count = 0, number = 0, rank = 0;
        text >> count >> number;
        tensors.resize(count);
        for (RecordedTensor& each : tensors) {
            each.name = bytes(text);
            text >> each.dtype >> each.format >> each.is_input >> each.size >> each.vector_axis >> each.vector >> rank;
            each.shape.resize(rank), each.strides.resize(rank);
            for (auto& value : each.shape) text >> value;
            for (auto& value : each.strides) text >> value;
        }
        frames.resize(number);
        for (auto& frame : frames) {
            for (std::size_t index = 0; index < count; ++index) frame.push_back(bytes(text));
        }
    }

    // Writes the outputs of the frame whose inputs are in memory, byte for byte. Returns whether there is one.
    bool replay(const std::vector<void*>& memory) const {
        for (const auto& frame : frames) {
            bool same = true;
            for (std::size_t index = 0; index < tensors.size(); ++index) {
                same &= !tensors[index].is_input || !std::memcmp(memory[index], frame[index].data(), frame[index].size());
            }
            for (std::size_t index = 0; same && index < tensors.size(); ++index) {
                if (!tensors[index].is_input) std::memcpy(memory[index], frame[index].data(), frame[index].size());
            }
            if (same) return true;
        }
        return false;
    }

    static std::string bytes(std::istream& text) {
        std::size_t size = 0;
        text >> size;
        std::string content(size, '\0');
        text.ignore().read(content.data(), size);
        return content;
    }
};

// Work happens only when its stream is waited for. False means that it failed.
void enqueue(void* stream, std::function<bool()> work);
void count(const char* what, int change);
int dla_cores();
