#include "context.h"

#include "base/array.h"
#include "base/build.h"
#include "base/os.h"
#include "host.h"

#include <stdarg.h>
#include <stdio.h>

moth_context *moth_context_new(void) {
    moth_context *self = moth_calloc(1, sizeof *self);
    if (!self)
        return NULL;
    blocks_init(&self->blocks);
    moth_set_threads(self, 0);
    self->deterministic = host_config()->deterministic;
    self->pool = pool_new();
    self->autograd = key_new(KEY_AUTOGRAD, "autograd", 0, NULL);
    if (host_enter(self) && self->pool && self->autograd) {
        moth_set_max_bytes(self, 0);
        return self;
    }
    moth_context_free(self);
    return NULL;
}

void moth_context_free(moth_context *self) {
    if (!self)
        return;
    if (HAS_GRAPHS && self->sliced)
        self->cancel_sliced(self);
    if (HAS_GRAPHS && self->recorder)
        self->release_recorder(self->recorder);
    blocks_destroy(&self->blocks);
    for (int i = 0; i < self->backend_key_capacity; i++)
        key_release(self->backend_keys[i]);
    moth_free(self->backend_keys);
    key_release(self->autograd);
    moth_free(self->composites.by_op);
    moth_free(self->observed.by_op);
    op_list_free(&self->ops);
    if (self->pool)
        pool_close(self->pool);
    moth_free(self);
    host_leave();
}

key *context_add_backend_key(moth_context *self, const moth_backend *backend) {
    if (!ARRAY_RESERVE(self->backend_keys, self->backend_key_capacity, backend->index + 1))
        return NULL;
    key *added = key_new(KEY_BACKEND, backend->options.name, backend->index, NULL);
    if (added)
        added->backend = backend;
    return self->backend_keys[backend->index] = added;
}

/* Limits a context's setting to the host's. For both, 0 means no limit. */
static int64_t capped(int64_t own, int64_t most) {
    return own > 0 && (!most || own < most) ? own : most;
}

void moth_set_threads(moth_context *self, int threads) {
    threads = (int)capped(threads, host_config()->threads);
    self->threads = threads ? threads : os_processors();
}

void moth_set_max_bytes(moth_context *self, int64_t bytes) {
    pool_set_limit(self->pool, capped(bytes, host_config()->max_bytes));
}

moth_status moth_set_deterministic(moth_context *self, bool deterministic) {
    if (deterministic == self->deterministic)
        return MOTH_OK;
    if (host_config()->deterministic)
        return context_fail(self,
                            "deterministic cannot be turned off, as the host has set it in moth_config");
    if (HAS_GRAPHS && (self->sliced || self->blocks.now.compiled))
        return context_fail(self, "deterministic cannot change while a graph or a compiled function runs");
    self->deterministic = deterministic;
    return MOTH_OK;
}

bool moth_is_deterministic(const moth_context *self) {
    return self->deterministic;
}

void moth_seed(moth_context *self, uint64_t seed) {
    self->generator = (moth_generator){seed};
}

moth_generator *moth_default_generator(moth_context *self) {
    return &self->generator;
}

moth_memory moth_memory_used(const moth_context *self) {
    return pool_used(self->pool);
}

const char *moth_error(const moth_context *self) {
    return self ? self->error : host_error();
}

void context_explain(moth_context *self, const char *format, ...) {
    va_list details;
    size_t used = strlen(self->error);
    va_start(details, format);
    vsnprintf(self->error + used, sizeof self->error - used, format, details);
    va_end(details);
}

/* Formats into a buffer first, as the arguments may include the previous message. */
static void replace(moth_context *self, const char *format, va_list details) {
    char message[sizeof self->error];
    vsnprintf(message, sizeof message, format, details);
    memcpy(self->error, message, strlen(message) + 1);
    self->failures++;
    self->out_of_memory = false;
}

void context_report(moth_context *self, const char *format, ...) {
    va_list details;
    va_start(details, format);
    replace(self, format, details);
    va_end(details);
}

moth_status moth_context_fail(moth_context *self, const char *format, ...) {
    va_list details;
    va_start(details, format);
    replace(self, format, details);
    va_end(details);
    return MOTH_ERROR;
}

void context_report_no_memory(moth_context *self) {
    context_report(self, "out of memory");
    self->out_of_memory = true;
}

moth_status context_check_failure(moth_context *self, moth_status status, unsigned failures,
                                  const char *caller) {
    if (status != MOTH_OK && self->failures == failures)
        context_report(self, "%s: native code failed without giving a reason", caller);
    return status;
}

__attribute__((cold)) moth_status moth_fail(const moth_call *call, const char *format, ...) {
    va_list details;
    va_start(details, format);
    replace(call->context, format, details);
    va_end(details);
    context_report(call->context, "%s: %s", call->op->name, call->context->error);
    return MOTH_ERROR;
}

__attribute__((cold)) moth_status moth_fail_memory(const moth_call *call, int64_t bytes) {
    pool *memory = call->context->pool;
    moth_fail(call, "out of memory: %lld bytes were asked for, with %lld in use", (long long)bytes,
              (long long)pool_used(memory).bytes);
    if (memory->max_bytes)
        context_explain(call->context, " and max_bytes at %lld", (long long)memory->max_bytes);
    call->context->out_of_memory = true;
    return MOTH_NO_MEMORY;
}
