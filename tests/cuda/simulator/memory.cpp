// Allocation, and copies that land in stream order.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "card.h"

using namespace sim;

namespace {

constexpr int HOST = -1;  // In place of a device, for pinned memory.

struct Block {
    size_t size;
    int device;
};

auto& blocks = *new std::map<const char*, Block>;

const Block* block_of(const void* address) {
    auto after = blocks.upper_bound((const char*)address);
    if (after == blocks.begin()) return nullptr;
    auto& [start, block] = *std::prev(after);
    return address < start + block.size ? &block : nullptr;
}

void* allocate(size_t size, int device) {
    void* start = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    blocks[(char*)start] = {size, device};
    return start;
}

size_t total_memory() {
    static size_t total = [] {
        cudaDeviceProp card;
        cudaGetDeviceProperties(&card, 0);
        return card.totalGlobalMem;
    }();
    return total;
}

// Runtime API, cudaFree: "may perform implicit synchronization".
cudaError_t release(Call& call, void* start) {
    TRY(call, refuse_if_unsafe());
    TRY(call, call.synchronize_device());
    if (auto entry = blocks.extract((char*)start)) {
        auto [size, device] = entry.mapped();
        if (device != HOST) cards()[device].allocated -= size;
        madvise(start, size, MADV_DONTNEED);  // The addresses stay, as another card may have a copy queued.
    }
    return cudaSuccess;
}

// Runtime API, "API synchronization behavior": an asynchronous copy from pageable memory is staged before the call
// returns, and one to pageable memory may wait for the stream. Here it always does.
cudaError_t copy(Call& call, void* to, const void* from, size_t size, cudaStream_t stream) {
    const Block *target = block_of(to), *source = block_of(from);
    if (!target) TRY(call, refuse_if_captured(stream));
    size = size <= MOST_BYTES_MOVED ? size : 0;
    auto staged = source ? nullptr : std::make_shared<std::string>((const char*)from, size);
    Effect land = [=] { memmove(to, staged ? staged->data() : from, size); };
    bool to_host = !target || target->device == HOST;
    TRY(call, call.launch(stream, [=] { return Work{KERNEL_TIME, land, {}, to_host}; }));
    return target ? cudaSuccess : call.synchronize(stream);
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** start, size_t size) {
    size_t total = total_memory();
    ENTER(call);
    TRY(call, refuse_if_unsafe());
    Card& card = cards().at(current_device());
    if (card.allocated + size > total) return call.result(cudaErrorMemoryAllocation);
    card.allocated += size;
    card.has_context = true;
    *start = allocate(size, current_device());
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
    ENTER(call);
    TRY(call, refuse_if_unsafe());
    *start = allocate(size, HOST);
    return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
    ENTER(call);
    return start ? release(call, start) : cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) {
    ENTER(call);
    return release(call, start);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *total = total_memory();
    ENTER(call);
    *free = *total - cards().at(current_device()).allocated;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
    ENTER(call);
    *found = {};
    if (const Block* block = block_of(address)) {
        found->type = block->device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        found->device = std::max(block->device, 0);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    ENTER(call);
    return copy(call, to, from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
    ENTER(call);
    return copy(call, to, from, size, stream);
}

cudaError_t cudaMemsetAsync(void* start, int byte, size_t size, cudaStream_t stream) {
    ENTER(call);
    Effect fill = [=] { memset(start, byte, size <= MOST_BYTES_MOVED ? size : 0); };
    return call.launch(stream, [=] { return Work{KERNEL_TIME, fill}; });
}

}
