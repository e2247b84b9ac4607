/* Protocol Buffers' wire format, by nanopb, one field at a time. lua/onnx/protobuf.lua knows the messages,
 * and leaves large fields in the file, so that weights are read once, straight into their tensors. */
#include <moth.h>
#include <pb_decode.h>
#include <pb_encode.h>

/* `value` is an integer, the bits of a float, or the length of the bytes that follow. */
typedef struct {
    uint64_t value;
    uint32_t number, wire_type;
} field;

MOTH_EXPORT int moth_protobuf_read_field(const uint8_t *bytes, int size, field *read);
MOTH_EXPORT int moth_protobuf_read_varints(const uint8_t *bytes, int size, uint64_t *values, int *count);
MOTH_EXPORT int moth_protobuf_write_field(uint8_t *bytes, int size, const field *written);

/* Returns how many bytes the field's key and value take, or 0 if they are incomplete or malformed. */
int moth_protobuf_read_field(const uint8_t *bytes, int size, field *read) {
    pb_istream_t stream = pb_istream_from_buffer(bytes, (size_t)size);
    pb_wire_type_t type;
    uint32_t bits = 0;
    bool is_end, is_read = pb_decode_tag(&stream, &type, &read->number, &is_end) && read->number;
    if (is_read && type == PB_WT_32BIT) {
        is_read = pb_decode_fixed32(&stream, &bits);
        read->value = bits;
    } else if (is_read && type == PB_WT_64BIT) {
        is_read = pb_decode_fixed64(&stream, &read->value);
    } else {
        is_read = is_read && (type == PB_WT_VARINT || type == PB_WT_STRING) &&
                  pb_decode_varint(&stream, &read->value);
    }
    read->wire_type = type;
    return is_read ? size - (int)stream.bytes_left : 0;
}

/* Reads the whole varints at the start of `bytes`; `values` has room for `size`. Returns how many bytes they
 * take. */
int moth_protobuf_read_varints(const uint8_t *bytes, int size, uint64_t *values, int *count) {
    pb_istream_t stream = pb_istream_from_buffer(bytes, (size_t)size);
    int used = 0;
    for (*count = 0; stream.bytes_left && pb_decode_varint(&stream, &values[*count]); ++*count)
        used = size - (int)stream.bytes_left;
    return used;
}

/* Returns how many bytes it has written, which are at most 15, or 0 if they do not fit. */
int moth_protobuf_write_field(uint8_t *bytes, int size, const field *written) {
    pb_ostream_t stream = pb_ostream_from_buffer(bytes, (size_t)size);
    pb_wire_type_t type = (pb_wire_type_t)written->wire_type;
    uint32_t bits = (uint32_t)written->value;
    bool fits =
        pb_encode_tag(&stream, type, written->number) &&
        (type == PB_WT_32BIT ? pb_encode_fixed32(&stream, &bits) : pb_encode_varint(&stream, written->value));
    return fits ? (int)stream.bytes_written : 0;
}
