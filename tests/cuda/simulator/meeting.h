// Where the members of one operation meet, in memory that their processes share.
#pragma once

#include <atomic>

#include "card.h"

namespace sim {

constexpr size_t MOST_BYTES_SHARED = 1 << 20;

// What one member brings to one operation.
struct Seat {
    std::atomic<uint64_t> number;
    Seconds arrival;
    uint64_t signature;
    char data[MOST_BYTES_SHARED];
};

// A series of operations among fixed members, who take them in order. A member cannot begin the next but one before
// all have ended the present one, so two seats for each are enough, and no lock is needed.
class Meeting {
public:
    Meeting(Seat* seats, int size, int own) : size(size), own(own), seats_(seats) {}

    const int size, own;
    uint64_t begun = 0, ended = 0;
    Seconds last_end = 0;

    Seat& seat(uint64_t number, int member) const { return seats_[2 * member + number % 2]; }

    // Takes this member's seat if it is its turn, and says when the last member came, once all have.
    std::optional<Seconds> attend(uint64_t number, Seconds time, uint64_t signature, const std::function<void(char*)>& bring) {
        if (number != ended + 1) return {};
        if (Seat& mine = seat(number, own); mine.number != number) {
            bring(mine.data);
            mine.arrival = std::max(time, last_end), mine.signature = signature;
            mine.number = number;
        }
        Seconds latest = 0;
        for (int member = 0; member < size; member++) {
            const Seat& theirs = seat(number, member);
            // NCCL's manual, "Collective Operations": calls that do not match are undefined, and may hang. Here they do.
            if (theirs.number != number || theirs.signature != signature) return {};
            latest = std::max(latest, theirs.arrival);
        }
        ended = number;
        return last_end = latest;
    }

private:
    Seat* seats_;
};

}  // namespace sim
