// Kernel launches. A kernel takes time, and only the few in values.cpp do anything else.
#include <cxxabi.h>

#include <cstring>
#include <unordered_map>

#include "card.h"

using namespace sim;

namespace {

struct Kernel {
    const char* symbol = "";
    bool is_known = false, is_sleep = false;
    Reader read;
};

struct Configuration {
    dim3 grid, block;
    size_t shared_memory;
    cudaStream_t stream;
};

auto& kernels = *new std::unordered_map<const void*, Kernel>;
thread_local std::vector<Configuration> configurations;

Kernel& recognise(const void* function) {
    Kernel& kernel = kernels[function];
    if (!std::exchange(kernel.is_known, true)) {
        std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(kernel.symbol, nullptr, nullptr, nullptr), free);
        kernel.is_sleep = strstr(kernel.symbol, "spin_kernel");  // aten/src/ATen/cuda/Sleep.cu
        kernel.read = reader_for(name ? name.get() : "");
    }
    return kernel;
}

cudaError_t run(Call& call, const void* function, dim3 grid, void** arguments, cudaStream_t stream) {
    Kernel& kernel = recognise(function);
    Seconds cost = kernel.is_sleep ? *(int64_t*)arguments[0] / 1e9 : KERNEL_TIME;
    Effect effect = kernel.read ? kernel.read(grid, arguments) : nullptr;
    Card* card = &cards().at(resolve(stream)->device);
    return call.launch(stream, [=] { return Work{cost * card->slowdown, effect}; });
}

}  // namespace

extern "C" {

// The code that nvcc generates makes these calls. crt/host_runtime.h and crt/device_functions.h declare them.
void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

void __cudaRegisterFunction(void**, const char* function, char*, const char* symbol, ...) {
    kernels[function].symbol = symbol;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, cudaStream_t stream) {
    configurations.push_back({grid, block, shared_memory, stream});
    return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, cudaStream_t* stream) {
    auto last = configurations.back();
    configurations.pop_back();
    *grid = last.grid, *block = last.block, *shared_memory = last.shared_memory, *stream = last.stream;
    return 0;
}

int __cudaGetKernel(const void** kernel, const void* function) {
    *kernel = function;
    return 0;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3, void** arguments, size_t, cudaStream_t stream) {
    ENTER(call);
    return run(call, function, grid, arguments, stream);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* function, void** arguments) {
    return cudaLaunchKernel(function, how->gridDim, how->blockDim, arguments, 0, how->stream);
}

// aten/src/ATen/cuda/CUDABlas.cpp warns if no algorithm is offered.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* offered) {
    *offered = 1;
    return 0;
}

// Inductor launches its kernels through the driver.
cudaError_t cuLaunchKernel(void*, int, int, int, int, int, int, int, cudaStream_t stream, void**, void**) {
    ENTER(call);
    return run(call, nullptr, {}, nullptr, stream);
}

}
