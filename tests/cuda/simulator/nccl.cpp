// NCCL among processes on one machine. The rules are from nccl.h, which also gives the numbers of types and reductions.
//
// An operation is work in a stream. It ends a fixed time after its last member's stream has reached it, and its
// result lands then. A member that has died or failed never comes, so the others wait until they are aborted.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "meeting.h"
#include "numbers.h"

using namespace sim;

namespace {

enum { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INVALID_USAGE = 5 };
enum Reduction { SUM, PRODUCT, MAX, MIN, AVERAGE };
enum class Kind { AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, Gather, AllToAll, Exchange };
constexpr Type TYPES[] = {Type::Char, Type::Byte,  Type::Int,    Type::Int,      Type::Long, Type::Long,
                          Type::Half, Type::Float, Type::Double, Type::BFloat16, Type::Byte, Type::Byte};

struct UniqueId {
    char path[128];  // Of a file in memory that the first member holds open, so nothing is left behind.
};

struct Communicator {
    int size, rank;
    Seat* seats;
    std::map<int, Meeting> meetings;
    bool is_aborted = false;
    int unfinished = 0;

    Meeting& on_hosts() { return meetings.try_emplace(-1, seats, size, rank).first->second; }
    Meeting& on_cards() { return meetings.try_emplace(-2, seats + 2 * size, size, rank).first->second; }

    Meeting& between(int sender, int receiver, bool is_sender) {
        int pair = sender * size + receiver;
        return meetings.try_emplace(2 * pair + is_sender, seats + 4 * (size + pair), 2, !is_sender).first->second;
    }
};

struct Operation {
    Kind kind;
    const void* input;
    void* output;
    size_t count;  // Of the elements that go from one member to one other.
    int type, reduction, root;
    Communicator* group;
    Meeting* meeting;
    cudaStream_t stream;
    uint64_t number = 0;
    std::optional<Seconds> met;
    std::string result;

    size_t piece() const { return count * size_of(TYPES[type]); }
    size_t pieces_brought() const { return kind == Kind::ReduceScatter || kind == Kind::AllToAll ? meeting->size : 1; }
    bool moves_data() const { return piece() * pieces_brought() <= MOST_BYTES_SHARED; }

    const char* piece_from(int member) const {
        return meeting->seat(number, member).data + (pieces_brought() > 1 ? meeting->own * piece() : 0);
    }

    std::string reduced() const {
        std::string values(piece(), 0);
        for (size_t index = 0; index < count; index++) {
            Number total = load(TYPES[type], piece_from(0), index);
            for (int member = 1; member < meeting->size; member++) {
                Number value = load(TYPES[type], piece_from(member), index);
                total = reduction == MAX       ? std::max(total, value)
                        : reduction == MIN     ? std::min(total, value)
                        : reduction == PRODUCT ? total * value
                                               : total + value;
            }
            store(TYPES[type], values.data(), index, reduction == AVERAGE ? total / meeting->size : total);
        }
        return values;
    }

    std::string received() const {
        if (kind == Kind::AllReduce || kind == Kind::Reduce || kind == Kind::ReduceScatter) return reduced();
        if (kind == Kind::Broadcast || kind == Kind::Exchange) return {piece_from(root), piece()};
        std::string pieces;
        for (int member = 0; member < meeting->size; member++) pieces.append(piece_from(member), piece());
        return pieces;
    }

    bool meet(Seconds start) {
        if (group->is_aborted && !met) met = now();
        if (met) return true;
        met = meeting->attend(number, start, piece() << 16 | root << 4 | int(kind), [&](char* data) {
            if (input && moves_data()) memcpy(data, input, piece() * pieces_brought());
        });
        if (met && output && moves_data()) result = received();
        return met.has_value();
    }
};

Seconds transfer_time = 2e-5;
thread_local int group_depth = 0;
thread_local std::vector<Operation> grouped;

// "Group semantics": the operations of one group make progress together.
Work work_for(const std::vector<Operation>& planned) {
    auto operations = std::make_shared<std::vector<Operation>>(planned);
    for (Operation& each : *operations) each.number = ++each.meeting->begun, each.group->unfinished++;
    auto gate = [operations](Seconds start) -> std::optional<Seconds> {
        Seconds latest = start;
        bool all_met = true;
        for (Operation& each : *operations) all_met &= each.meet(start), latest = std::max(latest, each.met.value_or(0));
        return all_met ? std::optional(latest) : std::nullopt;
    };
    auto land = [operations] {
        for (Operation& each : *operations) each.result.copy((char*)each.output, each.result.size()), each.group->unfinished--;
    };
    return Work{transfer_time, land, gate, true};
}

int launch_group(Call& call) {
    std::map<cudaStream_t, std::vector<Operation>> by_stream;
    for (Operation& each : std::exchange(grouped, {})) by_stream[each.stream].push_back(each);
    for (auto& [stream, operations] : by_stream)
        if (call.launch(stream, [planned = operations] { return work_for(planned); })) return CUDA_ERROR;
    return SUCCESS;
}

int submit(const char* name, Operation operation, int peer = -1) {
    Call call(name);
    Communicator& group = *operation.group;
    operation.meeting = peer < 0          ? &group.on_cards()
                        : operation.input ? &group.between(group.rank, peer, true)
                                          : &group.between(peer, group.rank, false);
    grouped.push_back(operation);
    return group_depth ? SUCCESS : launch_group(call);
}

UniqueId new_id() {
    UniqueId id{};
    snprintf(id.path, sizeof id.path, "/proc/%d/fd/%d", getpid(), memfd_create("simulated-nccl", MFD_CLOEXEC));
    return id;
}

// Blocks the calling thread until all members have come, and gives what each has brought.
template <typename Note>
std::vector<Note> exchange_on_hosts(Call& call, Communicator& group, Note own) {
    Meeting& meeting = group.on_hosts();
    uint64_t number = ++meeting.begun;
    call.wait([&] { return bool(meeting.attend(number, 0, 0, [&](char* data) { memcpy(data, &own, sizeof own); })); });
    std::vector<Note> notes(group.size);
    for (int member = 0; member < group.size; member++) memcpy(&notes[member], meeting.seat(number, member).data, sizeof own);
    return notes;
}

// ncclCommInitRank "implicitly syncronizes with other ranks". NCCL's manual forbids two ranks on one card.
int join(Call& call, Communicator** made, int size, const UniqueId& id, int rank) {
    size_t bytes = sizeof(Seat) * 4 * (size + size * size);
    int file = open(id.path, O_RDWR | O_CLOEXEC);
    if (file < 0 || ftruncate(file, bytes)) return SYSTEM_ERROR;
    auto* seats = (Seat*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    close(file);
    *made = new Communicator{size, rank, seats};
    auto used = exchange_on_hosts(call, **made, std::hash<std::string>()(cards().at(current_device()).uuid));
    std::sort(used.begin(), used.end());
    return call.error() ? CUDA_ERROR : std::unique(used.begin(), used.end()) == used.end() ? SUCCESS : INVALID_USAGE;
}

}  // namespace

extern "C" {

void sim_set_transfer_time(double seconds) { transfer_time = seconds; }

int ncclGetVersion(int* version) { return *version = 23007, SUCCESS; }
int ncclGetUniqueId(UniqueId* id) { return *id = new_id(), SUCCESS; }
int ncclCommCount(Communicator* group, int* size) { return *size = group->size, SUCCESS; }
int ncclCommUserRank(Communicator* group, int* rank) { return *rank = group->rank, SUCCESS; }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = SUCCESS; }
const char* ncclGetLastError(Communicator*) { return ""; }

const char* ncclGetErrorString(int error) {
    return error == CUDA_ERROR ? "unhandled cuda error" : error == SYSTEM_ERROR ? "unhandled system error" : "invalid usage";
}

int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, void*) {
    Call call(__func__);
    return join(call, made, size, id, rank);
}

int ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
    return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

// Ranks of one colour make a communicator, in the order of their keys. A negative colour joins none.
int ncclCommSplit(Communicator* parent, int colour, int key, Communicator** made, void*) {
    struct Note {
        int colour, key, rank;
        UniqueId id;
    };
    Call call(__func__);
    std::vector<Note> members;
    for (const Note& note : exchange_on_hosts(call, *parent, Note{colour, key, parent->rank, new_id()}))
        if (note.colour == colour) members.push_back(note);
    std::stable_sort(members.begin(), members.end(), [](auto& one, auto& other) { return one.key < other.key; });
    auto own = std::find_if(members.begin(), members.end(), [&](auto& note) { return note.rank == parent->rank; });
    *made = nullptr;
    return colour < 0 ? SUCCESS : join(call, made, members.size(), members.at(0).id, own - members.begin());
}

// It "flushes all issued communications".
int ncclCommFinalize(Communicator* group) {
    Call call(__func__);
    call.wait([=] { return !group->unfinished; });
    return call.error() ? CUDA_ERROR : SUCCESS;
}

int ncclCommDestroy(Communicator* group) { return ncclCommFinalize(group); }

// It "aborts any operations that might still be running on the device".
int ncclCommAbort(Communicator* group) {
    Call call(__func__);
    group->is_aborted = true;
    return SUCCESS;
}

int ncclGroupStart() { return group_depth++, SUCCESS; }

int ncclGroupEnd() {
    Call call(__func__);
    return --group_depth ? SUCCESS : launch_group(call);
}

#define ON group, nullptr, stream

int ncclAllReduce(void* in, void* out, size_t count, int type, int reduction, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::AllReduce, in, out, count, type, reduction, 0, ON});
}

int ncclReduce(void* in, void* out, size_t count, int type, int reduction, int root, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::Reduce, in, group->rank == root ? out : nullptr, count, type, reduction, root, ON});
}

int ncclReduceScatter(void* in, void* out, size_t count, int type, int reduction, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::ReduceScatter, in, out, count, type, reduction, 0, ON});
}

int ncclBroadcast(void* in, void* out, size_t count, int type, int root, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::Broadcast, group->rank == root ? in : nullptr, out, count, type, SUM, root, ON});
}

int ncclBcast(void* both, size_t count, int type, int root, Communicator* group, cudaStream_t stream) {
    return ncclBroadcast(both, both, count, type, root, group, stream);
}

int ncclAllGather(void* in, void* out, size_t count, int type, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::AllGather, in, out, count, type, SUM, 0, ON});
}

int ncclGather(void* in, void* out, size_t count, int type, int root, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::Gather, in, group->rank == root ? out : nullptr, count, type, SUM, root, ON});
}

int ncclAlltoAll(void* in, void* out, size_t count, int type, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::AllToAll, in, out, count, type, SUM, 0, ON});
}

// A send "is blocking for the GPU" until its peer receives.
int ncclSend(void* in, size_t count, int type, int peer, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::Exchange, in ? in : "", nullptr, count, type, SUM, 0, ON}, peer);
}

int ncclRecv(void* out, size_t count, int type, int peer, Communicator* group, cudaStream_t stream) {
    return submit(__func__, {Kind::Exchange, nullptr, out, count, type, SUM, 0, ON}, peer);
}

}
