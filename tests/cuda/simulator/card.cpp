// Runs the streams, and counts the calls of each thread.
#include "card.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <map>
#include <set>
#include <sstream>
#include <thread>

extern "C" {  // The stand-in for NVML says which cards there are.
int nvmlDeviceGetCount_v2(unsigned* count);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** card);
int nvmlDeviceGetUUID(void* card, char* uuid, unsigned size);
}

namespace sim {
namespace {

constexpr size_t LAUNCH_QUEUE = 1024;
constexpr Seconds SHORTEST_POLL = 1e-4, LONGEST_POLL = 5e-3;

struct Process {
    std::mutex mutex;
    std::condition_variable has_watched_work;
    std::set<cudaStream_t> busy;
    std::map<std::pair<long, const char*>, uint64_t> counts;  // By thread and name.
    size_t watched = 0;
    Seconds last_end = 0, last_change = 0;
    cudaError_t failure = cudaSuccess;
    bool is_running = false;
    std::optional<std::string> blocked_until;
};

// Never destroyed, since torch's threads make calls while the process exits.
Process* process = new Process;

void after_fork() {
    // torch/cuda/__init__.py, _lazy_init: a forked child cannot use CUDA once its parent has.
    bool was_used = process->is_running;
    process = new Process;
    process->failure = was_used ? cudaErrorInitializationError : cudaSuccess;
}
const int registered = pthread_atfork(nullptr, nullptr, after_fork);

void count(const char* name) { process->counts[{syscall(SYS_gettid), name}]++; }

// Guide, "Streams": a stream runs its work in order, and different streams run side by side.
bool finish_first(CUstream_st& stream, Seconds present) {
    Work& work = stream.queue.front();
    if (!work.end) {
        Seconds start = std::max(stream.free_at, work.queued);
        std::optional<Seconds> opened = work.gate ? work.gate(start) : start;
        if (!opened) return false;
        work.end = std::max(start, *opened) + work.cost;
    }
    if (*work.end > present) return false;
    stream.free_at = process->last_end = *work.end;
    if (work.effect) work.effect();
    process->watched -= work.is_watched;
    stream.queue.pop_front();
    stream.finished++;
    return true;
}

void advance() {
    for (bool moved = true; moved && !process->busy.empty();) {
        moved = false;
        Seconds present = now();
        for (auto each = process->busy.begin(); each != process->busy.end();) {
            auto& stream = **each;
            while (!process->failure && !stream.queue.empty() && finish_first(stream, present)) moved = true;
            each = stream.queue.empty() ? process->busy.erase(each) : std::next(each);
        }
        if (moved) process->last_change = present;
    }
}

// Other ranks are polled, and less often the longer nothing has happened.
void pause(std::unique_lock<std::mutex>& lock) {
    Seconds present = now();
    Seconds poll = std::clamp((present - process->last_change) / 8, SHORTEST_POLL, LONGEST_POLL), length = LONGEST_POLL;
    for (cudaStream_t stream : process->busy) {
        auto end = stream->queue.front().end;
        length = std::min(length, end && !process->failure ? *end - present : poll);
    }
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::duration<double>(std::max(length, SHORTEST_POLL / 4)));
    lock.lock();
    advance();
}

void run_cards() {
    pthread_setname_np(pthread_self(), "simulated cards");
    std::unique_lock lock(process->mutex);
    while (true) {
        process->has_watched_work.wait(lock, [] { return process->watched > 0; });
        pause(lock);
    }
}

std::vector<std::string> split(const char* text) {
    std::vector<std::string> parts;
    std::stringstream stream(text ? text : "");
    for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
    return parts;
}

std::vector<Card> find_cards() {
    unsigned count = 0;
    nvmlDeviceGetCount_v2(&count);
    std::vector<Card> all(count), visible;
    auto slowdowns = split(getenv("SIMULATED_SLOWDOWNS"));
    for (unsigned index = 0; index < count; index++) {
        void* handle;
        char uuid[96];
        nvmlDeviceGetHandleByIndex_v2(index, &handle);
        nvmlDeviceGetUUID(handle, uuid, sizeof uuid);
        all[index].uuid = uuid;
        all[index].slowdown = index < slowdowns.size() ? std::stod(slowdowns[index]) : 1;
    }
    // Guide, "CUDA Environment Variables": indices or the starts of UUIDs, up to the first that is not valid.
    const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
    for (const std::string& name : split(chosen)) {
        auto card = std::find_if(all.begin(), all.end(), [&](const Card& each) {
            return name == std::to_string(&each - all.data()) || (name.size() > 4 && each.uuid.rfind(name, 0) == 0);
        });
        if (card == all.end()) break;
        visible.push_back(*card);
    }
    return chosen ? visible : all;
}

}  // namespace

Seconds now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
Seconds last_end() { return process->last_end; }
void block_driver(const std::string& until) { process->blocked_until = until; }
bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

// Runtime API, cudaErrorIllegalAddress: "any further CUDA work will return the same error".
void fail(cudaError_t error) { process->failure = error; }

std::vector<Card>& cards() {
    static auto* found = new std::vector<Card>(find_cards());
    return *found;
}

int& current_device() {
    thread_local int device = 0;
    return device;
}

cudaError_t& last_error() {
    thread_local cudaError_t error = cudaSuccess;
    return error;
}

cudaStream_t new_stream(int device) {
    Card& card = cards().at(device);
    card.has_context = true;
    card.streams.push_back(new CUstream_st{device});
    return card.streams.size() == 1 ? new_stream(device) : card.streams.back();
}

// c10/cuda/CUDAStream.cpp makes only non-blocking streams, so the default stream never waits for another.
cudaStream_t resolve(cudaStream_t stream) {
    if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
    Card& card = cards().at(current_device());
    if (card.streams.empty()) new_stream(current_device());
    return card.streams.front();
}

Call::Call(const char* name) : lock_(process->mutex) {
    count(name);
    if (!std::exchange(process->is_running, true)) std::thread(run_cards).detach();
    // Runtime API, "API synchronization behavior": any call may block on the driver's internal resources.
    while (process->blocked_until && !exists(*process->blocked_until)) pause(lock_);
    process->blocked_until.reset();
    advance();
}

cudaError_t Call::error() const { return process->failure; }
cudaError_t Call::result(cudaError_t code) { return code ? last_error() = code : code; }

void Call::wait(const std::function<bool()>& is_done) {
    process->last_change = now();
    while (!is_done() && !process->failure) pause(lock_);
}

cudaError_t Call::launch(cudaStream_t given, Recipe recipe) {
    cudaStream_t stream = resolve(given);
    if (stream->capture) return result(capture(*stream->capture, std::move(recipe)));
    // Guide, CUDA_SCALE_LAUNCH_QUEUES: only so many launches can be pending. The next one blocks its thread.
    wait([&] { return stream->queue.size() < LAUNCH_QUEUE; });
    if (error()) return result(error());
    Work& work = stream->queue.emplace_back(recipe());
    work.queued = now();
    stream->launched++;
    process->busy.insert(stream);
    if (work.is_watched && !process->watched++) process->has_watched_work.notify_one();
    return cudaSuccess;
}

cudaError_t Call::synchronize(const std::function<bool()>& is_done) {
    count("synchronisation");
    wait(is_done);
    return result(error());
}

cudaError_t Call::synchronize(cudaStream_t given) {
    cudaStream_t stream = resolve(given);
    return synchronize([stream, launched = stream->launched] { return stream->finished >= launched; });
}

cudaError_t Call::synchronize_device() {
    resolve(nullptr);
    std::map<cudaStream_t, uint64_t> launched;
    for (cudaStream_t stream : cards()[current_device()].streams) launched[stream] = stream->launched;
    return synchronize([&] {
        return std::all_of(launched.begin(), launched.end(), [](auto each) { return each.first->finished >= each.second; });
    });
}

}  // namespace sim

// One line for each thread and name: the thread's id, the name and the count.
extern "C" const char* sim_counts() {
    thread_local std::string text;
    std::lock_guard lock(sim::process->mutex);
    text.clear();
    for (auto& [key, count] : sim::process->counts)
        text += std::to_string(key.first) + " " + key.second + " " + std::to_string(count) + "\n";
    return text.c_str();
}

// The body of each function that torch imports and that is not modelled.
extern "C" int sim_succeed(const char* name) {
    std::lock_guard lock(sim::process->mutex);
    sim::count(name);
    return 0;
}
