#include "gpu.cuh"

#include <cstdlib>
#include <cstring>
#include <new>

namespace {

gpu *gpus; /* never destroyed, since a tensor may be released as the process exits */

/* Holds a GPU's lock, with that GPU current. */
struct held {
    explicit held(int index) : self(gpu_at(index)), lock(self), current(index) {
    }
    gpu &self;
    gpu_lock lock;
    current_gpu current;
};

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        if (const char *failure = failure_of(call))                                                          \
            return failure;                                                                                  \
    } while (0)

const char TOO_OLD[] = "the kernels need a GPU of compute capability 7.5 or higher";

bool is_too_old(const cudaDeviceProp &properties) {
    return 10 * properties.major + properties.minor < 75;
}

/* A test can have the work divided as for fewer, so that small tensors cross the ends of chunks. */
int multiprocessors_of(const cudaDeviceProp &properties) {
    const char *setting = getenv("MOTH_CUDA_PROCESSORS");
    long asked = setting ? strtol(setting, nullptr, 10) : 0;
    return asked > 0 && asked < properties.multiProcessorCount ? (int)asked : properties.multiProcessorCount;
}

/* After a failure, the next try goes on from where this one stopped. */
const char *open(int index) {
    held on(index);
    gpu &self = on.self;
    if (self.is_open)
        return nullptr;
    TRY(cudaSetDevice(index)); /* which fails if another process has the GPU to itself */
    cudaDeviceProp properties;
    TRY(cudaGetDeviceProperties(&properties, index));
    if (is_too_old(properties))
        return TOO_OLD;
    self.index = index;
    self.multiprocessors = multiprocessors_of(properties);
    self.has_tensor_cores = properties.major >= 8;
    strncpy(self.name, properties.name, sizeof self.name);
    if (!self.mail)
        TRY(cudaHostAlloc((void **)&self.mail, sizeof(mailbox), cudaHostAllocMapped | cudaHostAllocPortable));
    *self.mail = mailbox{};
    TRY(self.memory.open(index, (int64_t)properties.totalGlobalMem));
    TRY(self.faults.open(&self.mail->found));
    self.is_open = true;
    return nullptr;
}

const char *describe(int index) {
    return gpu_at(index).name;
}

void *allocate(int index, int64_t bytes) {
    gpu &self = gpu_at(index);
    gpu_lock lock(self);
    return self.memory.take(bytes, self.work);
}

void release(int index, void *data, int64_t bytes) {
    gpu &self = gpu_at(index);
    gpu_lock lock(self);
    self.memory.give(data, bytes, self.work);
}

moth_device_memory memory_used(int index) {
    return held(index).self.memory.used();
}

void empty_cache(int index) {
    held on(index);
    on.self.memory.empty(on.self.work);
}

const char *synchronize(int index) {
    held on(index);
    TRY(cudaStreamSynchronize(on.self.work.stream()));
    return on.self.faults.take(nullptr);
}

const char *event_record(int index, void **event) {
    held on(index);
    cudaEvent_t made;
    TRY(cudaEventCreate(&made));
    const char *failure = failure_of(cudaEventRecord(made, on.self.work.stream()));
    if (failure)
        cudaEventDestroy(made);
    else
        *event = made;
    return failure;
}

const char *event_measure(int index, void *first, void *last, double *seconds) {
    current_gpu current(index);
    float milliseconds;
    TRY(cudaEventSynchronize((cudaEvent_t)first));
    TRY(cudaEventSynchronize((cudaEvent_t)last));
    TRY(cudaEventElapsedTime(&milliseconds, (cudaEvent_t)first, (cudaEvent_t)last));
    *seconds = milliseconds / 1e3;
    return nullptr;
}

void event_free(int index, void *event) {
    current_gpu current(index);
    failure_of(cudaEventDestroy((cudaEvent_t)event));
}

/* cudaStreamPerThread would be another stream for each thread that calls an op. The default stream keeps its
 * order with all of those. */
const char *set_stream(int index, void *stream) {
    held on(index);
    cudaStream_t next = stream == cudaStreamPerThread ? nullptr : (cudaStream_t)stream;
    void *so_far = nullptr;
    const char *failure = event_record(index, &so_far);
    if (failure)
        return failure;
    failure = failure_of(cudaStreamWaitEvent(next, (cudaEvent_t)so_far, 0));
    event_free(index, so_far);
    if (!failure)
        on.self.work.move_to(next);
    return failure;
}

} // namespace

gpu &gpu_at(int index) {
    return gpus[index];
}

moth_status gpu_add_driver(moth_context *context, moth_backend *backend) {
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    const char *failure = failure_of(error);
    if (error == cudaErrorInsufficientDriver)
        return moth_context_fail(
            context, "there is no NVIDIA driver, or it is older than the toolkit that built Moth");
    if (error == cudaErrorNoDevice || (!failure && count == 0))
        return moth_context_fail(context, "the NVIDIA driver finds no GPU");
    if (failure)
        return moth_context_fail(context, "the NVIDIA driver failed to start: %s", failure);
    int too_old = 0;
    for (cudaDeviceProp properties; too_old < count; too_old++) {
        if (failure_of(cudaGetDeviceProperties(&properties, too_old)) || !is_too_old(properties))
            break;
    }
    if (too_old == count)
        return moth_context_fail(context, "%s", TOO_OLD);
    if (!gpus && !(gpus = new (std::nothrow) gpu[count]))
        return moth_context_fail(context, "out of memory");
    moth_driver driver = {count,       open,       describe,     allocate,      release,    memory_used,
                          synchronize, set_stream, event_record, event_measure, event_free, empty_cache};
    return moth_backend_set_driver(context, backend, &driver);
}
