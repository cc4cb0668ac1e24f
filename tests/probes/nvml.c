/* A stand-in for libnvidia-ml.so.1, which the real pynvml module loads in tests.
 *
 * It has four cards, and one MIG slice on card 0. Tests steer it through the environment, read at each call:
 *   NVML_CARDS=n          it has that many cards, up to 16
 *   NVML_<NAME>=a,b,c,d   that reading for each card in turn; the last entry serves for the rest
 *   NVML_FAIL_<NAME>=n    that reading fails with NVML's error n
 * Counters grow at fixed rates. As the real library does, it refuses a struct of the wrong version, and two activity
 * samples that are too close. `misuses` counts both, since a caller's fallback could hide them.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, VERSION_MISMATCH = 25, SLICE = 16 };
#define GIB 1073741824ULL
typedef unsigned long long u64;
typedef const int *device;

static const int numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, SLICE};
#define UUID(xx) "GPU-f" #xx "00000-0000-0000-0000-000000000000"
static const char *const uuids[] = {
    "GPU-aa000000-0000-0000-0000-000000000000", "GPU-ab111111-1111-1111-1111-111111111111",
    "GPU-c2222222-2222-2222-2222-222222222222", "GPU-d3333333-3333-3333-3333-333333333333",
    UUID(04), UUID(05), UUID(06), UUID(07), UUID(08), UUID(09), UUID(10), UUID(11), UUID(12), UUID(13), UUID(14), UUID(15),
    "MIG-e4444444-4444-4444-4444-444444444444",
};
int references, live_samples, misuses;

static double setting(const char *prefix, const char *name, int index, double usual) {
    char variable[64];
    snprintf(variable, sizeof variable, "NVML_%s%s", prefix, name);
    const char *text = getenv(variable), *comma;
    if (!text) return usual;
    while (index-- > 0 && (comma = strchr(text, ','))) text = comma + 1;
    return atof(text);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

#define CARDS setting("", "CARDS", 0, 4)
#define VALUE(name, usual) setting("", name, *card, usual)
#define MAY_FAIL(name) do { int code = setting("FAIL_", name, 0, OK); if (code) return code; } while (0)
#define REQUIRE(condition, code) do { if (!(condition)) { misuses++; return code; } } while (0)
#define VERSION(size, number) ((size) | (number) << 24)
#define WHOLE_CARD(name) do { if (*card == SLICE) return INVALID_ARGUMENT; MAY_FAIL(name); } while (0)

int nvmlInitWithFlags(unsigned flags) { MAY_FAIL("INIT"); references++; return OK; }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { references--; return OK; }
const char *nvmlErrorString(int code) { return "an injected error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = CARDS; return OK; }
int nvmlDeviceGetName(device card, char *name, unsigned size) { snprintf(name, size, "Stand-in"); return OK; }
int nvmlDeviceGetUUID(device card, char *uuid, unsigned size) { snprintf(uuid, size, "%s", uuids[*card]); return OK; }
int nvmlDeviceIsMigDeviceHandle(device card, unsigned *is) { *is = *card == SLICE; return OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device slice, device *card) { *card = numbers; return OK; }
int nvmlDeviceGetGpuInstanceId(device slice, unsigned *instance) { *instance = 7; return OK; }

/* torch looks these up when it runs out of memory. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, device *card) { *card = numbers; return OK; }
int nvmlDeviceGetComputeRunningProcesses(device card, unsigned *count, void *processes) { *count = 0; return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(device card, unsigned link, int *type) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(device card, unsigned link, void *pci) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 13000; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *card) {
    if (index >= CARDS) return INVALID_ARGUMENT;
    *card = numbers + index;
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, device *card) {
    for (int index = 0; index <= SLICE; index++)
        if ((index < CARDS || index == SLICE) && !strcmp(uuid, uuids[index])) { *card = numbers + index; return OK; }
    return NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(device card, unsigned *rates) {
    WHOLE_CARD("UTILIZATION");
    rates[0] = VALUE("UTILIZATION", 5 + 10 * *card);
    rates[1] = 12;
    return OK;
}

typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;

int nvmlDeviceGetMemoryInfo_v2(device card, memory_v2 *memory) {
    MAY_FAIL("MEMORY_V2");
    REQUIRE(memory->version == VERSION(sizeof *memory, 2), VERSION_MISMATCH);
    memory->total = 80 * GIB;
    memory->reserved = GIB / 2;
    memory->used = (*card == SLICE ? 1 : 3) * GIB;
    memory->free = memory->total - memory->reserved - memory->used;
    return OK;
}

int nvmlDeviceGetMemoryInfo(device card, u64 *memory) {
    memory[0] = 80 * GIB;
    memory[2] = 3 * GIB + GIB / 2;
    memory[1] = memory[0] - memory[2];
    return OK;
}

int nvmlDeviceGetPowerUsage(device card, unsigned *milliwatts) { WHOLE_CARD("POWER"); usleep(VALUE("POWER_DELAY", 0)); *milliwatts = 250500; return OK; }
int nvmlDeviceGetEnforcedPowerLimit(device card, unsigned *milliwatts) { WHOLE_CARD("LIMIT"); *milliwatts = 700000; return OK; }
int nvmlDeviceGetTemperature(device card, int sensor, unsigned *celsius) { WHOLE_CARD("TEMPERATURE"); *celsius = 61; return OK; }
int nvmlDeviceGetTotalEnergyConsumption(device card, u64 *millijoules) { WHOLE_CARD("ENERGY"); *millijoules = seconds() * 250000; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(device card, u64 *bits) { WHOLE_CARD("REASONS"); *bits = VALUE("REASONS", 0); return OK; }

int nvmlDeviceGetTemperatureV(device card, unsigned *temperature) {
    MAY_FAIL("NEW_NAMES");
    REQUIRE(temperature[0] == VERSION(3 * sizeof *temperature, 1), VERSION_MISMATCH);
    return nvmlDeviceGetTemperature(card, temperature[1], temperature + 2);
}

int nvmlDeviceGetCurrentClocksEventReasons(device card, u64 *bits) {
    MAY_FAIL("NEW_NAMES");
    return nvmlDeviceGetCurrentClocksThrottleReasons(card, bits);
}

int nvmlDeviceGetClockInfo(device card, int kind, unsigned *megahertz) {
    WHOLE_CARD("CLOCK");
    *megahertz = kind == 1 ? VALUE("CLOCK", 1980) : kind == 2 ? 2619 : 0;
    return OK;
}

typedef struct { uint32_t id, scope; int64_t time, latency; int type, code; u64 value; } field;

int nvmlDeviceGetFieldValues(device card, int count, field *fields) {
    WHOLE_CARD("FIELDS");
    for (field *f = fields; f < fields + count; f++) {
        double links = f->scope == UINT32_MAX ? 4 : 1;
        f->type = 3;
        switch (f->id) {
        case 3: case 4: f->code = setting("FAIL_", "ECC", 0, OK); f->value = f->code ? 0 : f->id == 3 ? 9 : 2; break;
        case 138: f->value = seconds() * 1024 * 100 * links; break;
        case 139: f->value = seconds() * 1024 * 1000 * links; break;
        case 197: f->value = seconds() * 1048576 * 3; break;
        case 198: f->value = seconds() * 1048576 * 30; break;
        default: f->code = NOT_SUPPORTED;
        }
    }
    return OK;
}

typedef struct { unsigned id; int code; double value; char *names[3]; } metric;
typedef struct { unsigned version, count; double *older, *newer; metric metrics[]; } request;

int nvmlGpmQueryDeviceSupport(device card, unsigned *support) {
    WHOLE_CARD("GPM");
    REQUIRE(support[0] == 1, VERSION_MISMATCH);
    support[1] = VALUE("HOPPER", 0);
    return OK;
}

int nvmlGpmSampleAlloc(double **sample) { *sample = calloc(1, sizeof **sample); live_samples++; return OK; }
int nvmlGpmSampleFree(double *sample) { free(sample); live_samples--; return OK; }
int nvmlGpmSampleGet(device card, double *sample) { *sample = seconds(); return OK; }

int nvmlGpmMigSampleGet(device card, unsigned instance, double *sample) {
    return instance == 7 ? nvmlGpmSampleGet(card, sample) : INVALID_ARGUMENT;
}

/* Each metric reads ten times its number. */
int nvmlGpmMetricsGet(request *asked) {
    REQUIRE(asked->version == 1, VERSION_MISMATCH);
    REQUIRE(*asked->older && *asked->newer - *asked->older > 0.1, INVALID_ARGUMENT);
    for (metric *m = asked->metrics; m < asked->metrics + asked->count; m++) {
        m->code = m->id == 5 ? setting("FAIL_", "TENSOR", 0, OK) : OK;
        m->value = m->code ? 0 : 10.0 * m->id;
    }
    return OK;
}
