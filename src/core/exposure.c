#include "exposure.h"

#include "snapshot.h"

#include <string.h>

uint64_t fingerprint_of_bytes(const void *bytes, int64_t size) {
    enum { LANES = 4 };
    uint64_t lanes[LANES] = {0}, all = 0;
    for (int64_t at = 0; at < size; at += (int64_t)sizeof lanes) {
        uint64_t words[LANES] = {0};
        if (size - at >= (int64_t)sizeof words)
            memcpy(words, (const char *)bytes + at, sizeof words);
        else
            memcpy(words, (const char *)bytes + at, (size_t)(size - at));
        for (int i = 0; i < LANES; i++) {
            uint64_t mixed = (lanes[i] + words[i] + 1) * UINT64_C(0x9e3779b97f4a7c15);
            lanes[i] = mixed ^ mixed >> 29;
        }
    }
    for (int i = 0; i < LANES; i++)
        all = (all ^ lanes[i]) * UINT64_C(0xbf58476d1ce4e5b9);
    return all ? all : 1;
}

static uint64_t fingerprint_of(const storage *self) {
    return fingerprint_of_bytes(self->data, self->bytes + self->borrowed_bytes);
}

/* A device's memory cannot be hashed here, so exposing it counts as the write. */
moth_status tensor_expose(moth_context *context, const moth_tensor *x) {
    storage *over = tensor_of(x)->storage;
    MOTH_TRY(snapshot_before_write(context, x));
    if (over->watched && !storage_is_exposed(over)) {
        if (over->device_bytes)
            storage_count_write(over);
        over->fingerprint = over->device_bytes ? 0 : fingerprint_of(over);
    }
    over->exposed = true;
    return MOTH_OK;
}

void storage_verify(storage *self, uint32_t pass) {
    if (self->verified_in != pass && fingerprint_of(self) != self->fingerprint)
        storage_count_write(self);
    self->verified_in = pass;
}
