// The calls that describe the cards, choose one, and report errors.
#include <dlfcn.h>

#include <cstring>

#include "card.h"

using namespace sim;

extern "C" {
int nvmlDeviceGetHandleByUUID(const char* uuid, void** card);
int nvmlDeviceGetName(void* card, char* name, unsigned size);
int nvmlDeviceGetMemoryInfo(void* card, unsigned long long* total_free_used);
}

namespace {

bool is_visible(int device) { return device >= 0 && device < int(cards().size()); }

std::pair<const char*, const char*> describe(cudaError_t error) {
    switch (error) {  // The texts are the ones that CUDA gives, as torch's bug reports show them.
        case cudaSuccess: return {"cudaSuccess", "no error"};
        case cudaErrorMemoryAllocation: return {"cudaErrorMemoryAllocation", "out of memory"};
        case cudaErrorInitializationError: return {"cudaErrorInitializationError", "initialization error"};
        case cudaErrorNoDevice: return {"cudaErrorNoDevice", "no CUDA-capable device is detected"};
        case cudaErrorInvalidDevice: return {"cudaErrorInvalidDevice", "invalid device ordinal"};
        case cudaErrorNotReady: return {"cudaErrorNotReady", "device not ready"};
        case cudaErrorIllegalAddress: return {"cudaErrorIllegalAddress", "an illegal memory access was encountered"};
        case cudaErrorStreamCaptureUnsupported:
            return {"cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing"};
        case cudaErrorStreamCaptureInvalidated:
            return {"cudaErrorStreamCaptureInvalidated", "operation failed due to a previous error during capture"};
        case cudaErrorStreamCaptureIsolation:
            return {"cudaErrorStreamCaptureIsolation", "dependency created on uncaptured work in another stream"};
        case cudaErrorCapturedEvent:
            return {"cudaErrorCapturedEvent", "operation not permitted on an event last recorded in a capturing stream"};
        default: return {"cudaErrorUnknown", "unknown error"};
    }
}

}  // namespace

extern "C" {

const char* cudaGetErrorName(cudaError_t error) { return describe(error).first; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error).second; }

int cuGetErrorString(cudaError_t error, const char** text) {
    *text = describe(error).second;
    return 0;
}

// Runtime API, cudaGetLastError: it resets the calling thread's error.
cudaError_t cudaGetLastError() {
    Call call(__func__);
    return std::exchange(last_error(), cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
    Call call(__func__);
    return last_error();
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* found) {
    Dl_info self;
    dladdr((void*)&is_visible, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (!*function) *function = (void*)+[] { return 0; };
    if (found) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
    Call call(__func__);
    *count = cards().size();
    return call.result(*count ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
    Call call(__func__);
    *device = current_device();
    return call.result(call.error() == cudaErrorInitializationError ? call.error() : cudaSuccess);
}

// Runtime API, cudaSetDevice: it initialises the card's primary context at once.
cudaError_t cudaSetDevice(int device) {
    Call call(__func__);
    if (!is_visible(device)) return call.result(cudaErrorInvalidDevice);
    cards()[current_device() = device].has_context = true;
    return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
    Call call(__func__);
    *flags = 0;
    *is_active = is_visible(device) && cards()[device].has_context;
    return 0;
}

int cuCtxGetCurrent(void** context) {
    Call call(__func__);
    *context = &cards().at(current_device());
    return 0;
}

// The limits are those of compute capability 9.0, from the Guide's "Compute Capabilities".
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
    Call call(__func__);
    if (!is_visible(device)) return call.result(cudaErrorInvalidDevice);
    *card = {};
    void* handle;
    unsigned long long memory[3];
    nvmlDeviceGetHandleByUUID(cards()[device].uuid.c_str(), &handle);
    nvmlDeviceGetName(handle, card->name, sizeof card->name);
    nvmlDeviceGetMemoryInfo(handle, memory);
    const char* digits = cards()[device].uuid.c_str() + strlen("GPU");
    for (char& byte : card->uuid.bytes) {
        digits += *digits == '-';
        byte = std::stoi(std::string(digits, 2), nullptr, 16);
        digits += 2;
    }
    card->totalGlobalMem = memory[0];
    card->major = 9;
    card->multiProcessorCount = 132;
    card->warpSize = 32;
    card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
    card->maxThreadsDim[2] = 64;
    card->maxGridSize[0] = INT32_MAX;
    card->maxGridSize[1] = card->maxGridSize[2] = 65535;
    card->maxThreadsPerMultiProcessor = 2048;
    card->maxBlocksPerMultiProcessor = 32;
    card->regsPerMultiprocessor = card->regsPerBlock = 64 << 10;
    card->sharedMemPerBlock = 48 << 10;
    card->sharedMemPerBlockOptin = 227 << 10;
    card->sharedMemPerMultiprocessor = 228 << 10;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0, *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = 1;
    return cudaSuccess;
}

}
