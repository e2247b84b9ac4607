#include "cudnn.cuh"

#if !__has_include(<cudnn.h>)

bool cudnn_is_available() {
    return false;
}

moth_status try_cudnn(const job &, const convolution_geometry &, const moth_tensor *const (&)[3],
                      convolution_part, bool, bool *) {
    return MOTH_OK;
}

#else

#include <climits>
#include <cstdlib>
#include <cudnn.h>
#include <dlfcn.h>
#include <initializer_list>
#include <utility>

namespace {

/* All that an execution plan depends on. It has no padding, so that it can be compared as bytes. */
struct problem {
    convolution_geometry shape;
    int64_t dtype, written, accumulates;
};

struct known_plan {
    problem solved;
    cudnnBackendDescriptor_t plan; /* NULL if cuDNN has none */
    int64_t workspace;             /* in bytes */
};

} // namespace

struct cudnn_state {
    enum { PLANS = 1024 };
    cudnnHandle_t handle;
    int64_t made; /* how many plans, of which it keeps the last */
    known_plan plans[PLANS];
};

namespace {

#ifndef CUDNN
void *find_in_cudnn(const char *function) {
    static void *const library = dlopen("libcudnn.so." MOTH_QUOTE(CUDNN_MAJOR), RTLD_NOW);
    return library ? dlsym(library, function) : nullptr;
}

/* A function of cuDNN, or NULL. */
#define CUDNN(function)                                                                                      \
    [] {                                                                                                     \
        static auto *const address = (decltype(&(function)))find_in_cudnn(#function);                        \
        return address;                                                                                      \
    }()
#endif

/* One of cuDNN's descriptors. After a failure it ignores further calls. */
class descriptor {
  public:
    cudnnBackendDescriptor_t own = nullptr;

    explicit descriptor(cudnnBackendDescriptorType_t type)
        : status(CUDNN(cudnnBackendCreateDescriptor)(type, &own)) {
    }
    ~descriptor() {
        if (own)
            CUDNN(cudnnBackendDestroyDescriptor)(own);
    }
    descriptor(const descriptor &) = delete;
    descriptor &operator=(const descriptor &) = delete;

    template <class T>
    descriptor &set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                    std::initializer_list<T> values) {
        status =
            status ? status
                   : CUDNN(cudnnBackendSetAttribute)(own, name, type, (int64_t)values.size(), values.begin());
        return *this;
    }

    descriptor &set(cudnnBackendAttributeName_t name, std::initializer_list<int64_t> values) {
        return set(name, CUDNN_TYPE_INT64, values);
    }

    descriptor &set(cudnnBackendAttributeName_t name, const descriptor &part) {
        return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, {part.own});
    }

    /* Whether it can be used. */
    bool finish() {
        return !(status = status ? status : CUDNN(cudnnBackendFinalize)(own));
    }

    /* Gives how many it has read, or -1. */
    int64_t get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t most,
                void *values) const {
        int64_t count = 0;
        return CUDNN(cudnnBackendGetAttribute)(own, name, type, most, &count, values) ? -1 : count;
    }

  private:
    cudnnStatus_t status;
};

/* The attributes of each part's operation: its tensors in the order of convolution_part, the windows, alpha
 * and beta. */
#define ATTRIBUTES(of, y, x, w)                                                                              \
    {                                                                                                        \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##of##_##y, CUDNN_ATTR_OPERATION_CONVOLUTION_##of##_##x,            \
            CUDNN_ATTR_OPERATION_CONVOLUTION_##of##_##w, CUDNN_ATTR_OPERATION_CONVOLUTION_##of##_CONV_DESC,  \
            CUDNN_ATTR_OPERATION_CONVOLUTION_##of##_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_##of##_BETA      \
    }
const cudnnBackendAttributeName_t OPERANDS[][6] = {
    ATTRIBUTES(FORWARD, Y, X, W), ATTRIBUTES(BWD_DATA, DY, DX, W), ATTRIBUTES(BWD_FILTER, DY, X, DW)};
const cudnnBackendDescriptorType_t OPERATIONS[] = {
    CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
    CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR};

bool describe_operation(const problem &given, descriptor &operation) {
    const convolution_geometry &shape = given.shape;
    const window_axis &down = shape.down, &across = shape.across;
    const cudnnBackendAttributeName_t *names = OPERANDS[given.written];
    cudnnDataType_t type = given.dtype == MOTH_FLOAT16    ? CUDNN_DATA_HALF
                           : given.dtype == MOTH_BFLOAT16 ? CUDNN_DATA_BFLOAT16
                           : given.dtype == MOTH_FLOAT32  ? CUDNN_DATA_FLOAT
                                                          : CUDNN_DATA_DOUBLE;
    auto add_tensor = [&](convolution_part part, int64_t n, int64_t c, int64_t h, int64_t w) {
        descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
        tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, {type});
        tensor.set(CUDNN_ATTR_TENSOR_DIMENSIONS, {n, c, h, w})
            .set(CUDNN_ATTR_TENSOR_STRIDES, {c * h * w, h * w, w, 1});
        tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, {part + 1})
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {16})
            .finish();
        operation.set(names[part], tensor);
    };
    add_tensor(OUTPUTS, shape.batch, shape.groups * shape.outputs, down.count, across.count);
    add_tensor(INPUTS, shape.batch, shape.groups * shape.inputs, down.size, across.size);
    add_tensor(WEIGHTS, shape.groups * shape.outputs, shape.inputs, down.kernel, across.kernel);
    descriptor windows(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    windows.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE,
                {type == CUDNN_DATA_DOUBLE ? type : CUDNN_DATA_FLOAT});
    windows.set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, {CUDNN_CROSS_CORRELATION});
    windows.set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {2});
    windows.set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {down.padding, across.padding});
    windows.set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {down.padding, across.padding});
    windows.set(CUDNN_ATTR_CONVOLUTION_DILATIONS, {down.dilation, across.dilation});
    windows.set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {down.stride, across.stride}).finish();
    operation.set(names[3], windows);
    if (type == CUDNN_DATA_DOUBLE)
        operation.set(names[4], CUDNN_TYPE_DOUBLE, {1.0})
            .set(names[5], CUDNN_TYPE_DOUBLE, {(double)given.accumulates});
    else
        operation.set(names[4], CUDNN_TYPE_FLOAT, {1.0F})
            .set(names[5], CUDNN_TYPE_FLOAT, {(float)given.accumulates});
    return operation.finish();
}

/* An engine must add up products in full precision, and give the same bits in every run. The methods of
 * Winograd and Fourier round otherwise, and spread a NaN beyond its windows. For float32, the tensor cores
 * mean TF32. */
bool is_exact(const descriptor &config, int64_t dtype) {
    descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
    if (config.get(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine.own) < 1)
        return false;
    int64_t count = engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                               CUDNN_NUMERICAL_NOTE_TYPE_COUNT, notes);
    bool all = count >= 0;
    for (int i = 0; i < count; i++)
        all &= notes[i] == CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP ||
               (notes[i] == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && dtype != MOTH_FLOAT32);
    return all;
}

/* Takes the first engine that suits, in the order of cuDNN's own estimates. */
void make_plan(cudnnHandle_t handle, int64_t most_workspace, known_plan *made) {
    enum { CANDIDATES = 32 };
    struct candidate : descriptor {
        candidate() : descriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR) {
        }
    } configs[CANDIDATES];
    cudnnBackendDescriptor_t listed[CANDIDATES];
    for (int i = 0; i < CANDIDATES; i++)
        listed[i] = configs[i].own;
    descriptor operation(OPERATIONS[made->solved.written]), graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR),
        estimates(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    if (!describe_operation(made->solved, operation) ||
        !graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
             .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, {handle})
             .finish() ||
        !estimates.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
             .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, {CUDNN_HEUR_MODE_A})
             .finish())
        return;
    int64_t count =
        estimates.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, CANDIDATES, listed);
    for (int i = 0; i < smaller(count, CANDIDATES) && !made->plan; i++) {
        descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        if (is_exact(configs[i], made->solved.dtype) &&
            plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, {handle})
                .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configs[i])
                .finish() &&
            plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &made->workspace) == 1 &&
            made->workspace <= most_workspace)
            made->plan = std::exchange(plan.own, nullptr);
    }
}

const known_plan &plan_for(const job &on, const problem &given) {
    cudnn_state &self = *on.device.cudnn;
    for (int i = 0; i < smaller(self.made, cudnn_state::PLANS); i++) {
        if (memcmp(&self.plans[i].solved, &given, sizeof given) == 0)
            return self.plans[i];
    }
    known_plan &place = self.plans[self.made++ % cudnn_state::PLANS];
    if (place.plan) {
        failure_of(cudaStreamSynchronize(on.stream())); /* it may be queued */
        CUDNN(cudnnBackendDestroyDescriptor)(place.plan);
    }
    place = {given};
    make_plan(self.handle, on.device.memory.capacity() / 16, &place);
    return place;
}

/* cuDNN counts in 32 bits, and its kernels may assume that tensors are aligned. */
bool suits(const convolution_geometry &shape, const moth_tensor *const (&tensors)[3]) {
    bool all = true;
    for (const moth_tensor *each : tensors)
        all &= each->numel <= INT_MAX && is_aligned(each->data, 16);
    for (const window_axis &axis : {shape.down, shape.across})
        all &= (axis.stride | axis.padding | axis.dilation) <= SHRT_MAX;
    return all;
}

} // namespace

bool cudnn_is_available() {
    static const bool is_available = [] {
        const char *setting = getenv("MOTH_CUDNN");
        auto version = setting && setting[0] == '0' ? nullptr : CUDNN(cudnnGetCudartVersion);
        return version && version() / 1000 == CUDART_VERSION / 1000;
    }();
    return is_available;
}

moth_status try_cudnn(const job &on, const convolution_geometry &shape,
                      const moth_tensor *const (&tensors)[3], convolution_part written, bool accumulate,
                      bool *is_done) {
    if (!suits(shape, tensors))
        return MOTH_OK;
    MOTH_TRY(on.check(cudaSetDevice(on.device.index))); /* cuDNN needs a context, which a new thread lacks */
    cudnn_state *&self = on.device.cudnn;
    if (!self && !(self = (cudnn_state *)calloc(1, sizeof *self)))
        return moth_fail_memory(on.call, sizeof *self);
    const known_plan *found = nullptr;
    if ((self->handle || !CUDNN(cudnnCreate)(&self->handle)) &&
        !CUDNN(cudnnSetStream)(self->handle, on.stream()))
        found = &plan_for(on, {shape, tensors[0]->dtype, written, accumulate});
    if (found && found->plan) {
        char *workspace;
        MOTH_TRY(on.scratch(found->workspace, &workspace));
        descriptor data(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
        data.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                 {tensors[0]->data, tensors[1]->data, tensors[2]->data});
        data.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, {1, 2, 3})
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, {workspace});
        *is_done = data.finish() && !CUDNN(cudnnBackendExecute)(self->handle, found->plan, data.own);
    }
    if (!*is_done)
        cudaGetLastError(); /* a fault that lasts is reported by the kernels that run instead */
    return MOTH_OK;
}

#endif
