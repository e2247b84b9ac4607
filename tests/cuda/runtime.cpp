/* Devices, errors, streams and events. Work runs as late as CUDA allows, so a missing wait shows. */
#include "emulator.h"

#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <set>

using Clock = std::chrono::steady_clock;

struct CUevent_st {
    int device;
    bool timed;
    cudaStream_t stream; /* null until it is recorded */
    uint64_t position;   /* it has happened once the stream has started this much work */
    std::shared_ptr<Clock::time_point> time;
};

namespace emulator {
namespace {

constexpr size_t MAX_WAITING = 1024;

long long setting(const char *name, long long otherwise) {
    const char *text = getenv(name);
    return text ? strtoll(text, nullptr, 10) : otherwise;
}

struct Machine {
    int devices = (int)std::min<long long>(setting("MOTH_EMULATED_GPUS", MAX_DEVICES), MAX_DEVICES);
    size_t bytes = setting("MOTH_EMULATED_BYTES", 2LL << 30);
    int capability = (int)setting("MOTH_EMULATED_SM", 80),
        processors = (int)setting("MOTH_EMULATED_PROCESSORS", 2);
    cudaError_t sticky = cudaSuccess;
    std::mutex mutex;
    std::deque<CUstream_st> streams; /* first, the null stream of each device */
    std::set<cudaEvent_t> events;
};

Machine &machine() {
    return immortal<Machine>();
}

thread_local int chosen_device;
thread_local cudaError_t last_error;

uint64_t end_of(cudaStream_t stream) {
    return stream->started + stream->waiting.size();
}

void run_until(cudaStream_t stream, uint64_t position) {
    while (stream->started < position) {
        std::function<void()> work = std::move(stream->waiting.front());
        stream->waiting.pop_front();
        stream->started++;
        work();
    }
}

void wait_for(cudaStream_t stream, cudaStream_t other, uint64_t position) {
    if (other->started < position)
        stream->waiting.emplace_back([=] { run_until(other, position); });
}

/* The null stream waits for its device's blocking streams, and they wait for it. */
void take_turn(cudaStream_t stream) {
    cudaStream_t null_stream = &machine().streams[stream->device];
    if (stream->blocking)
        wait_for(stream, null_stream, end_of(null_stream));
    if (stream != null_stream)
        return;
    for (CUstream_st &other : machine().streams)
        if (other.blocking && other.device == stream->device)
            wait_for(stream, &other, end_of(&other));
}

bool is_event(cudaEvent_t event) {
    return machine().events.count(event) != 0;
}

} // namespace

UNCHECKED void fault(const char *format, ...) { /* NOLINT(cert-dcl50-cpp): checked as printf */
    va_list arguments;
    va_start(arguments, format);
    fputs("emulated GPU: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    IF_SANITIZED(__sanitizer_print_stack_trace());
    abort();
}

size_t device_bytes() {
    return machine().bytes;
}

int capability() {
    return machine().capability;
}

int current_device() {
    return chosen_device;
}

bool is_device(int device) {
    return device >= 0 && device < machine().devices;
}

cudaError_t enter(const std::function<cudaError_t()> &body) {
    if (machine().devices <= 0)
        return last_error = machine().devices < 0 ? cudaErrorInsufficientDriver : cudaErrorNoDevice;
    std::lock_guard<std::mutex> lock(machine().mutex);
    for (int device = (int)machine().streams.size(); device < machine().devices; device++)
        machine().streams.push_back({device, false, {}, 0});
    cudaError_t error = machine().sticky ? machine().sticky : body();
    close_memory();
    error = machine().sticky ? machine().sticky : error;
    if (error != cudaSuccess && error != cudaErrorNotReady)
        last_error = error;
    return error;
}

cudaStream_t find_stream(cudaStream_t stream) {
    if (!stream || stream == cudaStreamLegacy)
        return &machine().streams[chosen_device];
    if (stream == cudaStreamPerThread) {
        thread_local cudaStream_t own[MAX_DEVICES];
        cudaStream_t &known = own[chosen_device];
        return known ? known
                     : known = &machine().streams.emplace_back(CUstream_st{chosen_device, true, {}, 0});
    }
    for (CUstream_st &known : machine().streams)
        if (&known == stream && !known.destroyed)
            return stream;
    return nullptr;
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
    if (stream->waiting.size() >= MAX_WAITING)
        run_until(stream, end_of(stream));
    take_turn(stream);
    stream->waiting.push_back(std::move(work));
}

void finish_all_work() {
    for (CUstream_st &stream : machine().streams)
        run_until(&stream, end_of(&stream));
}

} // namespace emulator

using namespace emulator;

int emulated_waits, emulated_products;

void emulated_illegal_access() {
    enter([] {
        for (CUstream_st &stream : machine().streams)
            enqueue(&stream, [] { machine().sticky = cudaErrorIllegalAddress; });
        return cudaSuccess;
    });
}

cudaError_t cudaGetDeviceCount(int *count) {
    return enter([&] {
        *count = machine().devices;
        return cudaSuccess;
    });
}

cudaError_t cudaGetDevice(int *device) {
    return enter([&] {
        *device = chosen_device;
        return cudaSuccess;
    });
}

cudaError_t cudaSetDevice(int device) {
    return enter([&] {
        if (!is_device(device))
            return cudaErrorInvalidDevice;
        chosen_device = device;
        return cudaSuccess;
    });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    return enter([&] {
        if (!is_device(device))
            return cudaErrorInvalidDevice;
        *properties = {"emulated GPU, for tests only", machine().bytes, capability() / 10, capability() % 10,
                       machine().processors};
        return cudaSuccess;
    });
}

cudaError_t cudaGetLastError() {
    return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess:
        return "no error";
    case cudaErrorInvalidValue:
        return "invalid argument";
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInvalidConfiguration:
        return "invalid configuration argument";
    case cudaErrorInsufficientDriver:
        return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice:
        return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
        return "invalid resource handle";
    case cudaErrorNotReady:
        return "device not ready";
    case cudaErrorIllegalAddress:
        return "an illegal memory access was encountered";
    }
    return "unrecognized error code";
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return enter([&] {
        if (flags & ~cudaStreamNonBlocking)
            return cudaErrorInvalidValue;
        machine().streams.push_back({chosen_device, flags == cudaStreamDefault, {}, 0});
        *stream = &machine().streams.back();
        return cudaSuccess;
    });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return enter([&] {
        if (!stream || !find_stream(stream))
            return cudaErrorInvalidResourceHandle;
        stream->destroyed = true;
        return cudaSuccess;
    });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return enter([&] {
        stream = find_stream(stream);
        if (!stream)
            return cudaErrorInvalidResourceHandle;
        if (stream->stuck)
            fault("cudaStreamSynchronize would wait for ever");
        emulated_waits++;
        if (!stream->blocking)
            take_turn(stream);
        run_until(stream, end_of(stream));
        trim_pools();
        return cudaSuccess;
    });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return stream && stream->stuck ? cudaErrorNotReady : cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return enter([&] {
        stream = find_stream(stream);
        if (!stream || !is_event(event))
            return cudaErrorInvalidResourceHandle;
        if (flags)
            return cudaErrorInvalidValue;
        if (event->stream)
            wait_for(stream, event->stream, event->position);
        return cudaSuccess;
    });
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return enter([&] {
        if (flags & ~cudaEventDisableTiming)
            return cudaErrorInvalidValue;
        *event = new CUevent_st{chosen_device, flags == cudaEventDefault, nullptr, 0, nullptr};
        machine().events.insert(*event);
        return cudaSuccess;
    });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return enter([&] {
        stream = find_stream(stream);
        if (!stream || !is_event(event) || event->device != stream->device)
            return cudaErrorInvalidResourceHandle;
        event->time = std::make_shared<Clock::time_point>();
        enqueue(stream, [time = event->time] { *time = Clock::now(); });
        event->stream = stream;
        event->position = end_of(stream);
        return cudaSuccess;
    });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return enter([&] {
        if (!is_event(event))
            return cudaErrorInvalidResourceHandle;
        if (event->stream)
            run_until(event->stream, event->position);
        trim_pools();
        return cudaSuccess;
    });
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return enter([&] {
        for (cudaEvent_t event : {start, end})
            if (!is_event(event) || !event->timed || !event->stream || event->device != start->device)
                return cudaErrorInvalidResourceHandle;
        for (cudaEvent_t event : {start, end})
            if (event->stream->started < event->position)
                return cudaErrorNotReady;
        *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
        return cudaSuccess;
    });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return enter([&] {
        if (!machine().events.erase(event))
            return cudaErrorInvalidResourceHandle;
        delete event;
        return cudaSuccess;
    });
}
