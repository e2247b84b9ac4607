/* Option structs from a moth.h that is older or newer than the library. */
#include "support.h"

#include <stdlib.h>

static moth_status nothing(moth_call *call) {
    (void)call;
    return MOTH_OK;
}

static moth_status start(moth_context *context) {
    (void)context;
    return MOTH_OK;
}

static void *allocate(int device, int64_t bytes) {
    (void)device;
    return malloc((size_t)bytes);
}

static void release(int device, void *data, int64_t bytes) {
    (void)device, (void)bytes;
    free(data);
}

typedef enum age { OLDER, NEWER, NEWER_WITH_AN_OPTION_SET } age;

typedef struct caller {
    age header;
    _Alignas(8) char bytes[256];
    size_t size;
} caller;

/* Lays out options as the caller's header would. An older one ends at `older_size`, and garbage follows. */
static const void *lay_out(caller *self, const void *options, size_t size, size_t older_size) {
    memset(self->bytes, 0xA5, sizeof self->bytes);
    self->size = self->header == OLDER ? older_size : size + sizeof(int64_t);
    memcpy(self->bytes, options, self->header == OLDER ? older_size : size);
    if (self->header != OLDER)
        memcpy(self->bytes + size, &(int64_t){self->header == NEWER_WITH_AN_OPTION_SET}, sizeof(int64_t));
    return self->bytes;
}

/* Expects the outcome of `call`, which passes GIVEN. An older header lacks the fields from `first_new` on. */
#define CHECK(call, type, first_new, ...)                                                                    \
    do {                                                                                                     \
        const type *options = lay_out(&from, &(type){__VA_ARGS__}, sizeof(type), offsetof(type, first_new)); \
        bool refused = from.header == NEWER_WITH_AN_OPTION_SET;                                              \
        assert_int_equal(call, refused ? MOTH_ERROR : MOTH_OK);                                              \
        if (refused)                                                                                         \
            assert_contains(moth_error(context),                                                             \
                            #type " has an option set that Moth " MOTH_VERSION " lacks");                    \
    } while (0)
#define GIVEN options, from.size

static void pass_every_struct(age header) {
    caller from = {header};
    moth_context *context = NULL;
    CHECK(moth_init_sized(GIVEN), moth_config, log, .threads = 1);
    context = moth_context_new();
    moth_backend *own, *packer, *added_backend;
    moth_key *wrapper, *packer_key, *added_key;
    moth_class *added_class;
    assert_int_equal(moth_backend_add(context, &(moth_backend_options){"own"}, &own), MOTH_OK);
    assert_int_equal(moth_backend_add(context, &(moth_backend_options){"packer"}, &packer), MOTH_OK);
    assert_int_equal(moth_backend_set_layout(context, packer, "packed"), MOTH_OK);
    assert_int_equal(moth_key_find(context, "packer", &packer_key), MOTH_OK);
    assert_int_equal(moth_key_add(context, &(moth_key_options){"wrapper", true}, &wrapper), MOTH_OK);

    CHECK(moth_library_add_sized(context, GIVEN), moth_library_options, source, "game", start);
    CHECK(moth_op_add_sized(context, GIVEN), moth_op_options, tags, "game::op() -> ()");
    CHECK(moth_kernel_add_sized(context, own, GIVEN), moth_kernel_options, release, "exp", nothing);
    CHECK(moth_handler_add_sized(context, wrapper, GIVEN), moth_kernel_options, release, "exp", nothing);
    CHECK(moth_key_add_sized(context, GIVEN, &added_key), moth_key_options, source, "mode");
    CHECK(moth_class_add_sized(context, GIVEN, &added_class), moth_class_options, source, "game::Class");
    CHECK(moth_backend_add_sized(context, GIVEN, &added_backend), moth_backend_options, source, "added");
    CHECK(moth_backend_set_driver_sized(context, own, GIVEN), moth_driver, event_measure,
          .allocate = allocate, .release = release);

    float number;
    moth_tensor *x = run_op(context, "ones", ARGS(INT(1))), *made[3] = {0};
    CHECK(moth_tensor_borrow_sized(context, &number, MOTH_FLOAT32, 1, x->shape, GIVEN, &made[0]),
          moth_borrow_options, release, NULL);
    CHECK(moth_tensor_wrap_sized(context, wrapper, x, GIVEN, &made[1]), moth_wrap_options, release, &number);
    CHECK(moth_tensor_pack_sized(context, packer_key, x, 1, x->shape, GIVEN, &made[2]), moth_wrap_options,
          release, &number);
    void *data;
    moth_tensor_unwrap(made[1], wrapper, &data);
    assert_ptr_equal(data, header == NEWER_WITH_AN_OPTION_SET ? NULL : &number);
    for (int i = 0; i < COUNT(made); i++)
        moth_tensor_release(made[i]);
    moth_tensor_release(x);
    moth_context_free(context);
    assert_int_equal(moth_shutdown(), MOTH_OK);
}

static void reads_nothing_past_an_older_struct(void **state) {
    (void)state;
    pass_every_struct(OLDER);
}

static void accepts_a_newer_struct_whose_new_options_are_zero(void **state) {
    (void)state;
    pass_every_struct(NEWER);
}

static void refuses_an_option_that_it_lacks(void **state) {
    (void)state;
    pass_every_struct(NEWER_WITH_AN_OPTION_SET);
}

static void takes_no_options_for_the_defaults(void **state) {
    assert_int_equal(moth_op_add(*state, NULL), MOTH_ERROR);
    assert_contains(moth_error(*state), "an op needs a schema");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_nothing_past_an_older_struct),
        cmocka_unit_test(accepts_a_newer_struct_whose_new_options_are_zero),
        cmocka_unit_test(refuses_an_option_that_it_lacks),
        CONTEXT_TEST(takes_no_options_for_the_defaults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
