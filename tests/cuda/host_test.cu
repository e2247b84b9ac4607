/* Moth as a guest of a host that has CUDA code of its own. */
#include "moth.h"

#include <csetjmp>
#include <cstdarg>
#include <cstring>
#include <cuda_runtime.h>
#include <initializer_list>
#include <thread>
#include <vector>

extern "C" {
#include <cmocka.h>
}

namespace {

constexpr int64_t COUNT = 100000;

moth_value value_of(int64_t integer) {
    moth_value value = {MOTH_KIND_INT};
    value.integer = integer;
    return value;
}

moth_value value_of(const char *string) {
    moth_value value = {MOTH_KIND_STRING};
    value.string = string;
    return value;
}

/* Of no kind if the call fails. It asserts nothing, so any thread may use it. */
moth_value run(moth_context *context, const char *name, std::initializer_list<moth_value> args) {
    const moth_op *op;
    moth_value result = {};
    if (moth_op_find(context, name, &op) != MOTH_OK ||
        moth_op_call(context, op, args.begin(), (int)args.size(), &result) != MOTH_OK)
        return {};
    return result;
}

moth_value count_on(moth_context *context, const char *device) {
    return run(context, "range", {value_of(INT64_C(1)), value_of(COUNT), {}, {}, value_of(device)});
}

int64_t sum_of(moth_context *context, moth_value x) {
    moth_value sum = run(context, "sum", {x});
    int64_t number = run(context, "item", {sum}).integer;
    moth_tensor_release(sum.tensor);
    return number;
}

void devices_are_found_by_name(void **) {
    moth_context *context = moth_context_new();
    const moth_device *gpu, *same, *host;
    assert_int_equal(moth_device_find(context, "cuda", &gpu), MOTH_OK);
    assert_int_equal(moth_device_find(context, "cuda:0", &same), MOTH_OK);
    assert_int_equal(moth_device_find(context, "cpu", &host), MOTH_OK);
    assert_ptr_equal(gpu, same);
    assert_string_equal(moth_device_name(gpu), "cuda");
    assert_int_equal(moth_device_index(gpu), 0);
    assert_int_equal(moth_device_index(host), -1);
    assert_int_equal(moth_device_synchronize(context, host), MOTH_OK);
    assert_int_equal(moth_device_set_stream(context, host, nullptr), MOTH_ERROR);
    assert_non_null(strstr(moth_error(context), "it has no streams"));
    moth_context_free(context);
}

/* The copy waits for nothing but its stream, so it is right only if the ops came before it there. */
void expect_multiples(cudaStream_t stream, moth_value x, int64_t factor) {
    std::vector<int64_t> seen(COUNT);
    assert_int_equal(
        cudaMemcpyAsync(seen.data(), x.tensor->data, COUNT * sizeof(int64_t), cudaMemcpyDeviceToHost, stream),
        cudaSuccess);
    assert_int_equal(cudaStreamSynchronize(stream), cudaSuccess);
    for (int64_t i = 0; i < COUNT; i++)
        assert_int_equal(seen[i], factor * (i + 1));
}

void ops_run_on_the_hosts_stream(void **) {
    moth_context *context = moth_context_new();
    const moth_device *gpu;
    cudaStream_t stream;
    assert_int_equal(moth_device_find(context, "cuda", &gpu), MOTH_OK);
    assert_int_equal(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    moth_value x = count_on(context, "cuda");
    assert_int_equal(moth_device_set_stream(context, gpu, stream), MOTH_OK);
    moth_value y = run(context, "add", {x, x}), z = run(context, "add", {y, y});
    expect_multiples(stream, z, 4);
    assert_int_equal(moth_device_set_stream(context, gpu, nullptr), MOTH_OK);
    assert_int_equal(cudaStreamDestroy(stream), cudaSuccess);
    assert_int_equal(sum_of(context, z), 2 * COUNT * (COUNT + 1));
    for (moth_value each : {x, y, z})
        moth_tensor_release(each.tensor);
    assert_int_equal(moth_device_memory_used(gpu).bytes, 0);
    moth_context_free(context);
}

/* The ops come from another thread, which has another stream by the name cudaStreamPerThread. */
void ops_run_in_order_with_a_default_stream(void **) {
    moth_context *context = moth_context_new();
    const moth_device *gpu;
    assert_int_equal(moth_device_find(context, "cuda", &gpu), MOTH_OK);
    moth_value x = count_on(context, "cuda");
    expect_multiples(nullptr, x, 1);
    int64_t factor = 1;
    for (cudaStream_t stream : {cudaStreamPerThread, cudaStreamLegacy, (cudaStream_t) nullptr}) {
        assert_int_equal(moth_device_set_stream(context, gpu, stream), MOTH_OK);
        std::thread([&] { moth_tensor_release(run(context, "add_", {x, x}).tensor); }).join();
        expect_multiples(stream, x, factor *= 2);
    }
    moth_tensor_release(x.tensor);
    moth_context_free(context);
}

/* This test must run first: once two contexts have used a GPU, its checks wait. */
void a_bad_index_reaches_its_own_context_and_one_that_reads_the_result(void **) {
    moth_context *first = moth_context_new(), *second = moth_context_new();
    const char *cause = "index 100001 is out of range";
    moth_value x = count_on(first, "cuda"), ones = run(first, "ge", {x, x}),
               past = run(first, "add", {x, ones});
    moth_value taken = run(first, "index_select", {x, value_of(INT64_C(1)), past});
    assert_non_null(taken.tensor);
    for (moth_context *each : {second, first}) {
        assert_int_equal(sum_of(each, taken), 0);
        assert_non_null(strstr(moth_error(each), "an earlier op was wrong: index_select: "));
        assert_non_null(strstr(moth_error(each), cause));
        assert_int_equal(sum_of(each, ones), COUNT);
    }
    assert_null(run(second, "index_select", {x, value_of(INT64_C(1)), past}).tensor);
    assert_ptr_equal(strstr(moth_error(second), cause), moth_error(second) + strlen("index_select: "));
    assert_int_equal(sum_of(first, ones), COUNT);
    for (moth_value each : {x, ones, past, taken})
        moth_tensor_release(each.tensor);
    moth_context_free(first);
    moth_context_free(second);
}

void the_hosts_current_gpu_stays(void **) {
    int count, current;
    assert_int_equal(cudaGetDeviceCount(&count), cudaSuccess);
    if (count < 2)
        skip();
    moth_context *context = moth_context_new();
    moth_value x = count_on(context, "cuda:1");
    assert_int_equal(sum_of(context, x), COUNT * (COUNT + 1) / 2);
    assert_int_equal(cudaGetDevice(&current), cudaSuccess);
    assert_int_equal(current, 0);
    moth_tensor_release(x.tensor);
    moth_context_free(context);
}

void tensors_pass_between_threads_and_outlive_contexts(void **) {
    moth_value made[4];
    std::vector<std::thread> threads;
    for (moth_value &x : made) {
        threads.emplace_back([&x] {
            moth_context *context = moth_context_new();
            x = count_on(context, "cuda");
            for (int i = 0; i < 5; i++) {
                moth_value doubled = run(context, "add", {x, x});
                moth_tensor_release(x.tensor);
                x = doubled;
            }
            moth_context_free(context);
        });
    }
    for (std::thread &each : threads)
        each.join();
    moth_context *context = moth_context_new();
    for (moth_value x : made) {
        assert_int_equal(sum_of(context, x), 16 * COUNT * (COUNT + 1));
        moth_tensor_release(x.tensor);
    }
    moth_context_free(context);
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_index_reaches_its_own_context_and_one_that_reads_the_result),
        cmocka_unit_test(tensors_pass_between_threads_and_outlive_contexts),
        cmocka_unit_test(devices_are_found_by_name),
        cmocka_unit_test(ops_run_on_the_hosts_stream),
        cmocka_unit_test(ops_run_in_order_with_a_default_stream),
        cmocka_unit_test(the_hosts_current_gpu_stays),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
