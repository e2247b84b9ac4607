#include "format.h"

#include <string.h>

void crc_start(crc_table *table) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
        table->of[0][byte] = crc;
    }
    for (int later = 1; later < 8; later++) {
        for (int byte = 0; byte < 256; byte++)
            table->of[later][byte] =
                table->of[later - 1][byte] >> 8 ^ table->of[0][table->of[later - 1][byte] & 255];
    }
}

/* Eight bytes at a time: row n of the table is for a byte that n others follow. */
uint32_t crc_of(const crc_table *table, const void *bytes, int64_t count) {
    const unsigned char *next = bytes;
    uint32_t crc = UINT32_MAX;
    for (; count >= 8; count -= 8, next += 8) {
        uint64_t word;
        memcpy(&word, next, sizeof word);
        word ^= crc;
        crc = 0;
        for (int i = 0; i < 8; i++)
            crc ^= table->of[7 - i][word >> 8 * i & 255];
    }
    for (; count > 0; count--)
        crc = crc >> 8 ^ table->of[0][(crc ^ *next++) & 255];
    return ~crc;
}

moth_status buffer_view(moth_context *context, const moth_tensor *buffer, moth_dtype dtype,
                        const layout *where, moth_tensor **view) {
    if (!(*view = tensor_view(context->pool, buffer, where)))
        return context_no_memory(context);
    (*view)->dtype = dtype;
    return MOTH_OK;
}

moth_status copy_elements(moth_context *context, moth_tensor *target, moth_tensor *source) {
    moth_value args[] = {value_of_tensor(target), value_of_tensor(source)}, written;
    MOTH_TRY(moth_op_call(context, op_copy, args, 2, &written));
    moth_value_release(&written);
    return MOTH_OK;
}
