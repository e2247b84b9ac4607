/* cuDNN's convolutions as one plain loop. Its first engine uses TF32, and so must be passed over. */
#include "emulator.h"

#include <cudnn.h>

#include <map>
#include <memory>
#include <vector>

using namespace emulator;

struct cudnnObject {
    std::map<cudnnName, std::vector<int64_t>> words;
    std::map<cudnnName, std::shared_ptr<const cudnnObject>> parts;
    bool uses_tf32 = false;
};

int emulated_convolutions;

namespace {

constexpr int64_t WORKSPACE = 1000;

struct Tensor {
    std::vector<int64_t> sizes;
    float *data;

    int64_t count() const {
        return sizes[0] * sizes[1] * sizes[2] * sizes[3];
    }

    float *at(int64_t n, int64_t c, int64_t h, int64_t w) const {
        return &data[((n * sizes[1] + c) * sizes[2] + h) * sizes[3] + w];
    }
};

/* Of y, x and w, it adds to the one numbered `written`. */
void add_products(const std::vector<Tensor> &all, int written, const cudnnObject &windows) {
    const auto &y = all[0].sizes, &x = all[1].sizes, &w = all[2].sizes;
    auto position = [&](int d, int64_t window, int64_t tap) {
        return window * windows.words.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES)[d] -
               windows.words.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS)[d] +
               tap * windows.words.at(CUDNN_ATTR_CONVOLUTION_DILATIONS)[d];
    };
    for (int64_t i = 0; i < all[0].count(); i++) {
        int64_t out = i / y[3] / y[2] % y[1], image = i / y[3] / y[2] / y[1],
                group = out / (y[1] * w[1] / x[1]);
        for (int64_t tap = 0; tap < w[1] * w[2] * w[3]; tap++) {
            int64_t b = tap % w[3], a = tap / w[3] % w[2], in = tap / w[3] / w[2];
            int64_t row = position(0, i / y[3] % y[2], a), column = position(1, i % y[3], b);
            if (row < 0 || row >= x[2] || column < 0 || column >= x[3])
                continue;
            float *terms[] = {all[0].data + i, all[1].at(image, group * w[1] + in, row, column),
                              all[2].at(out, in, a, b)};
            *terms[written] += *terms[(written + 1) % 3] * *terms[(written + 2) % 3];
        }
    }
}

} // namespace

size_t cudnnGetCudartVersion() {
    return CUDART_VERSION;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    *handle = &immortal<std::deque<cudaStream_t>>().emplace_back();
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    *handle = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnName /* kind */, cudnnObject **made) {
    *made = new cudnnObject();
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnObject *object) {
    delete object;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnObject *of, cudnnName name, cudnnName type, int64_t count,
                                       const void *values) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR)
        of->parts[name] = std::make_shared<cudnnObject>(**(cudnnObject *const *)values);
    else if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR)
        of->words[name].assign((const int64_t *)values, (const int64_t *)values + count);
    else if (type == CUDNN_TYPE_FLOAT)
        of->words[name] = {(int64_t) * (const float *)values};
    bool is_lacking = type == CUDNN_TYPE_DATA_TYPE && *(const cudnnName *)values != CUDNN_DATA_FLOAT;
    return is_lacking ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnObject *object) {
    bool is_whole = true;
    for (const auto &[name, part] : object->parts)
        is_whole &= name < CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y || !part->words.empty();
    return is_whole ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnObject *of, cudnnName name, cudnnName /* type */,
                                       int64_t /* most */, int64_t *count, void *values) {
    auto *objects = (cudnnObject **)values;
    *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS ? 2 : 1;
    if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE)
        *(cudnnName *)values =
            of->uses_tf32 ? CUDNN_NUMERICAL_NOTE_TENSOR_CORE : CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP;
    else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)
        *(int64_t *)values = WORKSPACE;
    else if (name == CUDNN_ATTR_ENGINECFG_ENGINE)
        *objects[0] = *of;
    else
        *objects[0] = *objects[1] = *of, objects[0]->uses_tf32 = true;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnObject *plan, cudnnObject *data) {
    const cudnnObject &config = *plan->parts.at(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    auto operation =
        config.parts.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)->parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    if (config.uses_tf32)
        fault("cuDNN was allowed to use TF32");
    /* An operation's six attributes are y, x, w, the windows, alpha and beta. */
    int first = operation->parts.begin()->first,
        written = (first - CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y) / 6;
    std::vector<Tensor> all;
    for (int i = 0; i < 3; i++) {
        const auto &words = operation->parts.at(cudnnName(first + i))->words;
        int64_t address = data->words.at(
            CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)[words.at(CUDNN_ATTR_TENSOR_UNIQUE_ID)[0] - 1];
        all.push_back({words.at(CUDNN_ATTR_TENSOR_DIMENSIONS),
                       (float *)address}); /* NOLINT(performance-no-int-to-ptr) */
    }
    auto work = [=] {
        if (!operation->words.at(cudnnName(first + 5))[0])
            memset(all[written].data, 0, all[written].count() * sizeof(float));
        add_products(all, written, *operation->parts.at(cudnnName(first + 3)));
    };
    emulated_convolutions++;
    auto extent = [&](int i) { return span(all[i].data, all[i].count()); };
    auto *workspace =
        (char *)data->words.at(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)[0]; /* NOLINT(performance-no-int-to-ptr) */
    return call_library("cuDNN", *handle, {extent(0), extent(1), extent(2), span(workspace, WORKSPACE)}, work)
               ? CUDNN_STATUS_EXECUTION_FAILED
               : CUDNN_STATUS_SUCCESS;
}
