// What a test can do to the current card. cards.py documents each function.
#include "card.h"

using namespace sim;

extern "C" {

void sim_slow(double factor) {
    Call call(__func__);
    cards().at(current_device()).slowdown = factor;
}

void sim_stop(cudaStream_t stream, const char* until) {
    Call call(__func__);
    auto gate = [path = std::string(until)](Seconds) { return exists(path) ? std::optional(now()) : std::nullopt; };
    call.launch(stream, [gate] { return Work{KERNEL_TIME, {}, gate}; });
}

void sim_fail(cudaStream_t stream) {
    Call call(__func__);
    call.launch(stream, [] { return Work{KERNEL_TIME, [] { fail(cudaErrorIllegalAddress); }}; });
}

void sim_block_driver(const char* until) {
    Call call(__func__);
    block_driver(until);
}

}
