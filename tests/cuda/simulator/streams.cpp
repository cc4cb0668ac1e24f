// Streams and events, and their capture into graphs.
//
// The rules of capture are from the Guide's "Creating a Graph Using Stream Capture": a prohibited call returns an
// error, and invalidates the capture. A graph replays its work in one stream, in the order of its capture.
#include <pthread.h>

#include <algorithm>

#include "card.h"

using namespace sim;

struct CUgraph_st {
    std::vector<Recipe> recipes;
};

struct sim::Capture {
    cudaStreamCaptureMode mode;
    pthread_t thread;
    unsigned long long id;
    cudaGraph_t graph;
    std::vector<cudaStream_t> streams;  // It began in the first.
    bool is_invalid = false;
};

struct CUevent_st {
    // Runtime API, cudaEventRecord: each record replaces the last, and leaves earlier waits as they were.
    std::shared_ptr<std::optional<Seconds>> passed;
    std::weak_ptr<Capture> capture;
};

namespace {

auto& captures = *new std::vector<std::shared_ptr<Capture>>;
thread_local cudaStreamCaptureMode own_mode = cudaStreamCaptureModeGlobal;

cudaError_t invalidate(Capture& capture, cudaError_t error) {
    capture.is_invalid = true;
    return error;
}

// torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp: its watchdog changes its mode because a query is unsafe.
cudaError_t refuse_query(cudaEvent_t event) {
    auto capture = event->capture.lock();
    return capture ? invalidate(*capture, cudaErrorCapturedEvent) : refuse_if_unsafe();
}

cudaError_t refuse_query(cudaStream_t stream) {
    cudaError_t error = refuse_if_captured(stream);
    return error ? error : refuse_if_unsafe();
}

// Runtime API, cudaEventQuery: an event that was never recorded counts as passed.
bool has_passed(cudaEvent_t event) { return !event->passed || *event->passed; }

}  // namespace

cudaError_t sim::capture(Capture& into, Recipe recipe) {
    into.graph->recipes.push_back(std::move(recipe));
    return into.is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t sim::refuse_if_captured(cudaStream_t stream) {
    auto capture = resolve(stream)->capture;
    return capture ? invalidate(*capture, cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

// Runtime API, cudaThreadExchangeStreamCaptureMode: who is "prohibited from potentially unsafe API calls".
cudaError_t sim::refuse_if_unsafe() {
    for (auto& capture : captures) {
        bool is_own = pthread_equal(capture->thread, pthread_self());
        bool forbids = is_own ? capture->mode != cudaStreamCaptureModeRelaxed && own_mode != cudaStreamCaptureModeRelaxed
                              : capture->mode == cudaStreamCaptureModeGlobal && own_mode == cudaStreamCaptureModeGlobal;
        if (forbids) return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
    }
    return cudaSuccess;
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    ENTER(call);
    *stream = new_stream(current_device());
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    ENTER(call);
    TRY(call, refuse_query(stream));
    return resolve(stream)->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ENTER(call);
    TRY(call, refuse_query(stream));
    return call.synchronize(stream);
}

// Guide: it is invalid to synchronise a device while any of its streams is being captured.
cudaError_t cudaDeviceSynchronize() {
    ENTER(call);
    for (cudaStream_t stream : cards().at(current_device()).streams) TRY(call, refuse_if_captured(stream));
    return call.synchronize_device();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    ENTER(call);
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    ENTER(call);
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ENTER(call);
    event->capture = resolve(stream)->capture;
    if (event->capture.lock()) return cudaSuccess;
    auto passed = event->passed = std::make_shared<std::optional<Seconds>>();
    return call.launch(stream, [=] { return Work{0, [=] { *passed = last_end(); }}; });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

// Guide, "Cross-stream Dependencies and Events": a stream that waits for a captured event joins its capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t given, cudaEvent_t event, unsigned) {
    ENTER(call);
    cudaStream_t stream = resolve(given);
    if (auto capture = event->capture.lock()) {
        if (!stream->capture) (stream->capture = capture)->streams.push_back(stream);
        return call.result(stream->capture == capture ? cudaSuccess : invalidate(*capture, cudaErrorStreamCaptureMerge));
    }
    if (!event->passed) return cudaSuccess;
    if (stream->capture) return call.result(invalidate(*stream->capture, cudaErrorStreamCaptureIsolation));
    return call.launch(stream, [passed = event->passed] { return Work{0, {}, [passed](Seconds) { return *passed; }}; });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    ENTER(call);
    TRY(call, refuse_query(event));
    return has_passed(event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ENTER(call);
    TRY(call, refuse_query(event));
    return call.synchronize([passed = event->passed] { return !passed || *passed; });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    ENTER(call);
    for (cudaEvent_t event : {start, end}) {
        TRY(call, refuse_query(event));
        if (!event->passed) return call.result(cudaErrorInvalidResourceHandle);
        if (!*event->passed) return cudaErrorNotReady;
    }
    *milliseconds = (**end->passed - **start->passed) * 1000;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    Call call(__func__);
    std::swap(*mode, own_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t given, cudaStreamCaptureMode mode) {
    ENTER(call);
    static unsigned long long begun = 0;
    cudaStream_t stream = resolve(given);
    if (stream != given) return call.result(cudaErrorStreamCaptureUnsupported);  // Not on the default stream.
    if (stream->capture) return call.result(cudaErrorIllegalState);
    stream->capture = std::make_shared<Capture>(Capture{mode, pthread_self(), ++begun, new CUgraph_st, {stream}});
    captures.push_back(stream->capture);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    ENTER(call);
    auto capture = resolve(stream)->capture;
    if (!capture) return call.result(cudaErrorIllegalState);
    if (capture->streams.front() != stream) return call.result(cudaErrorStreamCaptureUnmatched);
    for (cudaStream_t each : capture->streams) each->capture = nullptr;
    captures.erase(std::find(captures.begin(), captures.end(), capture));
    *graph = capture->is_invalid ? nullptr : capture->graph;
    return call.result(*graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* dependencies) {
    ENTER(call);
    auto capture = resolve(stream)->capture;
    *status = !capture              ? cudaStreamCaptureStatusNone
              : capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                    : cudaStreamCaptureStatusActive;
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = capture ? capture->graph : nullptr;
    if (dependencies) *dependencies = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    ENTER(call);
    *count = graph->recipes.size();
    return cudaSuccess;
}

// Graphs are never freed, so the graph itself serves as its executable.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    ENTER(call);
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    ENTER(call);
    for (const Recipe& recipe : cudaGraph_t(executable)->recipes) TRY(call, call.launch(stream, recipe));
    return cudaSuccess;
}

}
