// Simulated cards under torch's real CUDA build: streams, and the time that their work takes.
//
// A card's memory is ordinary memory of the process. Each piece of work is given an exact start and end on the
// machine's monotonic clock, however busy the machine is, and has its effect only once that end has passed.
//
// Each rule names its source. "Runtime API" is NVIDIA's CUDA Runtime API reference, which cuda_runtime_api.h and
// driver_types.h repeat. "Guide" is the CUDA C++ Programming Guide. Paths are in torch's source. The durations and
// the length of the launch queue are our own choices, since NVIDIA states none.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace sim {

using Seconds = double;
using Effect = std::function<void()>;
constexpr Seconds KERNEL_TIME = 2e-6;
constexpr size_t MOST_BYTES_MOVED = 16 << 20;  // Larger work only takes time, so that it touches no memory.

struct Work {
    Seconds cost = 0;
    Effect effect;
    // For work that waits for something: given its start, says when that happened, or nothing if it has not yet.
    std::function<std::optional<Seconds>(Seconds)> gate;
    bool is_watched = false;  // The host or another rank can see it happen without making a CUDA call.
    Seconds queued = 0;
    std::optional<Seconds> end;
};

// Makes the work afresh for each launch, which for a captured graph is each replay.
using Recipe = std::function<Work()>;
struct Capture;

struct Card {
    std::string uuid;
    double slowdown = 1;
    bool has_context = false;
    size_t allocated = 0;
    std::vector<cudaStream_t> streams;  // The first is the default stream.
};

Seconds now();
std::vector<Card>& cards();  // Those that this process can see.
int& current_device();       // Runtime API, cudaSetDevice: it belongs to the calling thread.
cudaStream_t new_stream(int device);
cudaStream_t resolve(cudaStream_t stream);
Seconds last_end();  // For an effect: when its work ended.
void fail(cudaError_t error);
void block_driver(const std::string& until);
bool exists(const std::string& path);  // A file ends a fault, since the process may be unable to run Python.

// One call from torch. It holds the simulator's lock, counts itself, and brings the cards up to the present.
class Call {
public:
    explicit Call(const char* name);
    cudaError_t error() const;           // What every call that needs a context has to return.
    cudaError_t result(cudaError_t code);  // Also keeps it for cudaGetLastError.
    cudaError_t launch(cudaStream_t stream, Recipe recipe);
    cudaError_t synchronize(const std::function<bool()>& is_done);
    cudaError_t synchronize(cudaStream_t stream);
    cudaError_t synchronize_device();
    void wait(const std::function<bool()>& is_done);  // Lets other threads call meanwhile.

private:
    std::unique_lock<std::mutex> lock_;
};

cudaError_t& last_error();

// From streams.cpp.
cudaError_t capture(Capture& into, Recipe recipe);
cudaError_t refuse_if_captured(cudaStream_t stream);
cudaError_t refuse_if_unsafe();

// From values.cpp. A reader takes a launch's arguments, which are gone after the call, and gives what it will do.
using Reader = std::function<Effect(dim3 grid, void** arguments)>;
Reader reader_for(const std::string& kernel);

}  // namespace sim

struct CUstream_st {
    int device = 0;
    std::deque<sim::Work> queue;
    sim::Seconds free_at = 0;
    uint64_t launched = 0, finished = 0;
    std::shared_ptr<sim::Capture> capture;
};

#define ENTER(call)           \
    sim::Call call(__func__); \
    if (cudaError_t failed = call.error()) return call.result(failed)
#define TRY(call, step) \
    if (cudaError_t failed = (step)) return call.result(failed)
